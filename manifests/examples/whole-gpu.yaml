# One GPU, for this pod alone.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: whole-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.aliquot.dev
---
apiVersion: v1
kind: Pod
metadata:
  name: whole-gpu
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: whole-gpu
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/nvidia*; env | grep ^ALIQUOT_; exec sleep infinity"]
      resources:
        claims:
          - name: gpu
  terminationGracePeriodSeconds: 1
