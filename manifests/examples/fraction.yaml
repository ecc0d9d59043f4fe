# 10 GiB of any GPU. An allocation past that fails with an out-of-memory error.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: fraction
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: fraction.aliquot.dev
            capacity:
              requests:
                memory: 10Gi
            selectors:
              # Where the cluster drops `capacity`, this picks a fixed piece that is large enough.
              - cel:
                  expression: device.capacity["gpu.aliquot.dev"].memory.compareTo(quantity("10Gi")) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: fraction
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: fraction
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/nvidia*; env | grep ^ALIQUOT_; exec sleep infinity"]
      resources:
        claims:
          - name: gpu
  terminationGracePeriodSeconds: 1
