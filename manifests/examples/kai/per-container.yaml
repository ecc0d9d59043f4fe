# A share for an init container, a sidecar and the server, and none for the logger.
# The server's limit is above its request, so it needs a node with `burst: true` in its config.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: per-container
spec:
  selector:
    matchLabels:
      app: per-container
  template:
    metadata:
      labels:
        app: per-container
      annotations:
        gpu-memory: "2000"
        gpu-fraction-container-name: warm-up
        nvidia.com/container.embedder.gpu-memory.limit: 3Gi
        nvidia.com/container.embedder.gpu-compute.mode: sm-sharing
        nvidia.com/container.server.gpu-memory.request: 8Gi
        nvidia.com/container.server.gpu-memory.limit: 12Gi
    spec:
      initContainers:
        - name: warm-up
          image: busybox:1.37
          command: [sh, -c, "env | grep ^ALIQUOT_"]
        - name: embedder
          image: busybox:1.37
          command: [sleep, infinity]
          restartPolicy: Always
      containers:
        - name: server
          image: busybox:1.37
          command: [sleep, infinity]
        - name: logger
          image: busybox:1.37
          command: [sleep, infinity]
      terminationGracePeriodSeconds: 1
