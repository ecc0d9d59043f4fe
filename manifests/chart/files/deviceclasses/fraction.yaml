# Part of a GPU's memory, on a device that can enforce the limit. Tenants take turns on its cores.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: fraction.aliquot.dev
spec:
  selectors:
    - cel:
        expression: device.driver == "gpu.aliquot.dev" && device.attributes["gpu.aliquot.dev"].fractions
