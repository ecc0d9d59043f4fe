# Four GPUs that are wired together. `aliquot claim --gpus 4` writes such a template.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: partition-4
spec:
  spec:
    devices:
      # One request for each place in the partition. With a `count`, the scheduler would try every order of the GPUs.
      requests:
        - name: gpu-0
          exactly:
            deviceClassName: gpu.aliquot.dev
            selectors: [cel: {expression: 'device.attributes["gpu.aliquot.dev"].rank % 4 == 0'}]
        - name: gpu-1
          exactly:
            deviceClassName: gpu.aliquot.dev
            selectors: [cel: {expression: 'device.attributes["gpu.aliquot.dev"].rank % 4 == 1'}]
        - name: gpu-2
          exactly:
            deviceClassName: gpu.aliquot.dev
            selectors: [cel: {expression: 'device.attributes["gpu.aliquot.dev"].rank % 4 == 2'}]
        - name: gpu-3
          exactly:
            deviceClassName: gpu.aliquot.dev
            selectors: [cel: {expression: 'device.attributes["gpu.aliquot.dev"].rank % 4 == 3'}]
      constraints:
        - matchAttribute: gpu.aliquot.dev/partition4
---
apiVersion: v1
kind: Pod
metadata:
  name: partition-4
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: partition-4
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/nvidia*; exec sleep infinity"]
      resources:
        claims:
          - name: gpus
  terminationGracePeriodSeconds: 1
