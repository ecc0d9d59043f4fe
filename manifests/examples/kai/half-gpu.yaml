# Half of whichever GPU is chosen. It needs the chart's webhook, and a namespace that has opted in:
#   kubectl label namespace NAME aliquot.dev/kai-annotations=enabled
apiVersion: v1
kind: Pod
metadata:
  name: half-gpu
  annotations:
    gpu-fraction: "0.5"
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep ^ALIQUOT_; exec sleep infinity"]
  terminationGracePeriodSeconds: 1
