# For kube-scheduler's --config. Pods opt in with `schedulerName: gpu-packing`.
#
# Add the profile to the cluster's one scheduler. Do not run a second scheduler for it: two of them
# can give the same GPU to different claims.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
  - schedulerName: default-scheduler
  - schedulerName: gpu-packing
    # By default a large cluster is only sampled, which can miss the fullest node.
    percentageOfNodesToScore: 100
    plugins:
      multiPoint:
        disabled:
          # It prefers an empty node to one whose CPU and memory are unevenly used.
          - name: NodeResourcesBalancedAllocation
    pluginConfig:
      # No plugin scores a claim's devices, so CPU and memory requests stand in for GPUs.
      - name: NodeResourcesFit
        args:
          scoringStrategy:
            type: MostAllocated
            resources:
              - {name: cpu, weight: 1}
              - {name: memory, weight: 1}
      # Otherwise a workload's replicas are spread over nodes. A pod's own constraints still apply.
      - name: PodTopologySpread
        args:
          defaultingType: List
          defaultConstraints: []
