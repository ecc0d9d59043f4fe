# A pair of GPUs that are wired together. `aliquot claim --gpus 2` writes such a template.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: partition-2
spec:
  spec:
    devices:
      # One request for each place in the partition. With a `count`, the scheduler would try every order of the GPUs.
      requests:
        - name: gpu-0
          exactly:
            deviceClassName: gpu.aliquot.dev
            selectors: [cel: {expression: 'device.attributes["gpu.aliquot.dev"].rank % 2 == 0'}]
        - name: gpu-1
          exactly:
            deviceClassName: gpu.aliquot.dev
            selectors: [cel: {expression: 'device.attributes["gpu.aliquot.dev"].rank % 2 == 1'}]
      constraints:
        - matchAttribute: gpu.aliquot.dev/partition2
---
apiVersion: v1
kind: Pod
metadata:
  name: partition-2
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: partition-2
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/nvidia*; exec sleep infinity"]
      resources:
        claims:
          - name: gpus
  terminationGracePeriodSeconds: 1
