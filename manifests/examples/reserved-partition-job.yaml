# Runs on the GPUs that reserved-partition.yaml keeps. Jobs that run at once all share those four.
apiVersion: batch/v1
kind: Job
metadata:
  name: on-reserved
spec:
  template:
    spec:
      restartPolicy: Never
      resourceClaims:
        - name: gpus
          resourceClaimName: reserved
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -c, "ls /dev/nvidia*"]
          resources:
            claims:
              - name: gpus
      terminationGracePeriodSeconds: 1
