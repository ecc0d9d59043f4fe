# One A100 if the node has a free one, or else two L4s. The order ranks the choices within a node.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: a100-or-two-l4
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            - name: a100
              deviceClassName: gpu.aliquot.dev
              selectors:
                - cel:
                    expression: device.attributes["gpu.aliquot.dev"].productName.matches(r"\bA100\b")
            - name: two-l4
              deviceClassName: gpu.aliquot.dev
              count: 2
              selectors:
                - cel:
                    expression: device.attributes["gpu.aliquot.dev"].productName.matches(r"\bL4\b")
---
apiVersion: v1
kind: Pod
metadata:
  name: a100-or-two-l4
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: a100-or-two-l4
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/nvidia*; env | grep ^ALIQUOT_; exec sleep infinity"]
      resources:
        claims:
          - name: gpu
  terminationGracePeriodSeconds: 1
