# A fraction whose kernels run at the same time as its neighbours'. One tenant's fault can stop
# the others on that GPU, so this class is for tenants that trust each other.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: sm-sharing.aliquot.dev
spec:
  selectors:
    - cel:
        expression: device.driver == "gpu.aliquot.dev" && device.attributes["gpu.aliquot.dev"].smSharing
  config:
    - opaque:
        driver: gpu.aliquot.dev
        parameters:
          apiVersion: aliquot.dev/v1alpha1
          kind: GpuConfig
          computeMode: sm-sharing
