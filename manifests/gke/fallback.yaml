# One A100 if GKE has one to give, or else two L4s. The ComputeClass ranks node pools for the autoscaler;
# the claim lets the pod run on whichever kind of node turns up.
apiVersion: cloud.google.com/v1
kind: ComputeClass
metadata:
  name: a100-or-l4
spec:
  priorities:
    - nodepools: [a100]
    - nodepools: [l4]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: a100-or-l4
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            # By architecture, which the autoscaler predicts for an empty pool. It gets memory wrong.
            - name: a100
              deviceClassName: gpu.aliquot.dev
              selectors:
                - cel:
                    expression: device.attributes[device.driver].architecture == "Ampere"
            - name: two-l4
              deviceClassName: gpu.aliquot.dev
              count: 2
              selectors:
                - cel:
                    expression: device.attributes[device.driver].architecture == "Ada Lovelace"
---
apiVersion: v1
kind: Pod
metadata:
  name: a100-or-l4
spec:
  nodeSelector:
    cloud.google.com/compute-class: a100-or-l4
  # GKE adds the first by itself only to pods that ask for nvidia.com/gpu.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: cloud.google.com/compute-class, value: a100-or-l4, effect: NoSchedule}
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: a100-or-l4
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/nvidia*; exec sleep infinity"]
      resources:
        claims:
          - name: gpu
  terminationGracePeriodSeconds: 1
