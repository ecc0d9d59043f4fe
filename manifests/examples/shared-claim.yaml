# Two pods on one 8 GiB share. They land on the same GPU, and the share is reserved once.
# Each container is capped at 8 GiB; keeping their sum within it is up to them.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: shared
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: fraction.aliquot.dev
          capacity:
            requests:
              memory: 8Gi
          selectors:
            # Where the cluster drops `capacity`, this picks a fixed piece that is large enough.
            - cel:
                expression: device.capacity["gpu.aliquot.dev"].memory.compareTo(quantity("8Gi")) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-a
spec:
  resourceClaims:
    - name: gpu
      resourceClaimName: shared
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/nvidia*; env | grep ^ALIQUOT_; exec sleep infinity"]
      resources:
        claims:
          - name: gpu
  terminationGracePeriodSeconds: 1
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-b
spec:
  resourceClaims:
    - name: gpu
      resourceClaimName: shared
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/nvidia*; env | grep ^ALIQUOT_; exec sleep infinity"]
      resources:
        claims:
          - name: gpu
  terminationGracePeriodSeconds: 1
