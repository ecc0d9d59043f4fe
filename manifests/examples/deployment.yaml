# Three replicas with 4 GiB each. The template gives every pod a claim of its own.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: replica
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: fraction.aliquot.dev
            capacity:
              requests:
                memory: 4Gi
            selectors:
              # Where the cluster drops `capacity`, this picks a fixed piece that is large enough.
              - cel:
                  expression: device.capacity["gpu.aliquot.dev"].memory.compareTo(quantity("4Gi")) >= 0
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: replicas
spec:
  replicas: 3
  selector:
    matchLabels:
      app: replicas
  template:
    metadata:
      labels:
        app: replicas
    spec:
      resourceClaims:
        - name: gpu
          resourceClaimTemplateName: replica
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -c, "ls /dev/nvidia*; env | grep ^ALIQUOT_; exec sleep infinity"]
          resources:
            claims:
              - name: gpu
      terminationGracePeriodSeconds: 1
