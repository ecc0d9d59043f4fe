# Keeps some nodes for large jobs. A pod with no toleration stays off them, so no share breaks their partitions:
#
#   kubectl label node NODE pool=large-jobs
#   kubectl taint node NODE pool=large-jobs:NoSchedule
#
# This pod uses the template in partition-8.yaml, or that of `aliquot claim --gpus 8 --name partition-8`.
apiVersion: v1
kind: Pod
metadata:
  name: large-job
spec:
  nodeSelector:
    pool: large-jobs
  tolerations:
    - {key: pool, value: large-jobs, effect: NoSchedule}
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: partition-8
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/nvidia*; exec sleep infinity"]
      resources:
        claims:
          - name: gpus
  terminationGracePeriodSeconds: 1
