simulate: a100x8

nodeSelector:
  nvidia.com/gpu.present: "true"

image:
  # The image is loaded into the nodes, and is in no registry.
  pullPolicy: Never

deviceClasses:
  extendedResourceName: nvidia.com/gpu
