"""What a device can't serve whatever its state. Prepare refuses it, and the webhook does so earlier."""

from aliquot.model.claim_config import ComputeMode, GpuConfig
from aliquot.model.device import Enforcement
from aliquot.model.errors import AliquotError


def check_mig_config(config: GpuConfig, memory_mib: int) -> None:
    bursts = config.limit_mib(memory_mib) > memory_mib
    if bursts or config.compute_percent or config.compute_mode is ComputeMode.SM_SHARING:
        raise AliquotError(
            "a MIG instance has fixed memory and compute; leave out memoryLimit and computePercent, "
            "and use computeMode time-slicing"
        )


def check_one_pipe(count: int, mode: ComputeMode | None, enforcement: Enforcement | None = None) -> None:
    """The devices of one request always meet in one container. The tier is None until a GPU is chosen."""
    if count > 1 and (mode is ComputeMode.SM_SHARING or enforcement is Enforcement.MPS):
        raise AliquotError(
            f"it gives one container {count} shares under MPS, but a process can use only one MPS pipe; "
            "use count: 1 and a request for each container, or select GPUs whose `enforcement` is kernel "
            "and use time-slicing"
        )
