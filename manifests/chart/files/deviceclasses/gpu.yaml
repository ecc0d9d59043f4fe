# A whole GPU. A request that names a size gets that fraction of one instead.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.aliquot.dev
spec:
  selectors:
    - cel:
        expression: device.driver == "gpu.aliquot.dev" && device.attributes["gpu.aliquot.dev"].type == "gpu"
