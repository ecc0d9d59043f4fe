# A whole A100 or H100 with more than 40 GiB. `aliquot inspect` shows what a node has to select on.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: select-model
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.aliquot.dev
            selectors:
              - cel:
                  expression: device.attributes["gpu.aliquot.dev"].productName.matches(r"\b(A100|H100)\b")
              - cel:
                  expression: device.attributes["gpu.aliquot.dev"].totalMemoryMiB > 40 * 1024
---
apiVersion: v1
kind: Pod
metadata:
  name: select-model
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: select-model
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/nvidia*; env | grep ^ALIQUOT_; exec sleep infinity"]
      resources:
        claims:
          - name: gpu
  terminationGracePeriodSeconds: 1
