# Keeps a partition of four for one team. The claim stays allocated while any pod uses it, so an idle
# holder keeps it between jobs. reserved-partition-job.yaml runs on it. To give it back, delete the Deployment.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: reserved
spec:
  devices:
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
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reserved-holder
spec:
  # With two, the claim outlasts the replacement of either.
  replicas: 2
  selector:
    matchLabels:
      app: reserved-holder
  template:
    metadata:
      labels:
        app: reserved-holder
        aliquot.dev/defrag: skip
    spec:
      resourceClaims:
        - name: gpus
          resourceClaimName: reserved
      containers:
        # It does not list the claim under `resources`, so it has no access to the GPUs.
        - name: hold
          image: busybox:1.37
          command: [sleep, infinity]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
      terminationGracePeriodSeconds: 1
