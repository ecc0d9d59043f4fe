# For node images of Kubernetes 1.34 and 1.35. From 1.36 these gates are on by default.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: aliquot
featureGates:
  DRAConsumableCapacity: true
  DRADeviceTaints: true
  DRAExtendedResource: true
nodes:
  - role: control-plane
  - role: worker
    labels:
      nvidia.com/gpu.present: "true"
