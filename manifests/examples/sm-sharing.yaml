# 6 GiB, with kernels that run beside the neighbours' on at most a quarter of the GPU's cores.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: sm-sharing
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: sm-sharing.aliquot.dev
            capacity:
              requests:
                memory: 6Gi
            selectors:
              # Where the cluster drops `capacity`, this picks a fixed piece that is large enough.
              - cel:
                  expression: device.capacity["gpu.aliquot.dev"].memory.compareTo(quantity("6Gi")) >= 0
      config:
        - opaque:
            driver: gpu.aliquot.dev
            parameters:
              apiVersion: aliquot.dev/v1alpha1
              kind: GpuConfig
              computePercent: 25
---
apiVersion: v1
kind: Pod
metadata:
  name: sm-sharing
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: sm-sharing
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/nvidia*; env | grep ^ALIQUOT_; exec sleep infinity"]
      resources:
        claims:
          - name: gpu
  terminationGracePeriodSeconds: 1
