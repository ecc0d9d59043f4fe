# An admin's own class: A100s with at least 80 GB. Users name it in `deviceClassName`.
# Begin every selector as this one does. The test of `driver` keeps it from failing on other drivers'
# devices, and the test of `type` keeps it from matching a placeholder.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: a100-80g.aliquot.dev
spec:
  selectors:
    - cel:
        expression: |-
          device.driver == "gpu.aliquot.dev" &&
          device.attributes["gpu.aliquot.dev"].type == "gpu" &&
          device.attributes["gpu.aliquot.dev"].productName.matches(r"\bA100\b") &&
          device.attributes["gpu.aliquot.dev"].totalMemoryMiB >= 80000
