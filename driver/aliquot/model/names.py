"""Public names that several programs share."""

DRIVER_NAME = "gpu.aliquot.dev"

GPU_CLASS = "gpu.aliquot.dev"
FRACTION_CLASS = "fraction.aliquot.dev"
SM_SHARING_CLASS = "sm-sharing.aliquot.dev"
MIG_CLASS = "mig.aliquot.dev"
CLASSES = (GPU_CLASS, FRACTION_CLASS, SM_SHARING_CLASS, MIG_CLASS)

UNHEALTHY_TAINT = "aliquot.dev/unhealthy"
PLACEHOLDER_TAINT = "aliquot.dev/placeholder"

FAULTS_ANNOTATION = "aliquot.dev/faults"
"""On a ResourceSlice: a JSON object from each sick GPU's name to the cause."""
