"""How busy a whole GPU is."""

from typing import Any, NamedTuple

from aliquot.hardware.nvml import Nvml, optional
from aliquot.model.gpu import Gpu


class Readings(NamedTuple):
    """None where the GPU doesn't say, as one in MIG mode does not of its activity."""

    utilization: float | None = None
    """The part of the time in which a kernel ran, from 0 to 1."""
    memory_activity: float | None = None
    """The part of the time in which memory was read or written."""
    watts: float | None = None


def read(nvml: Nvml, gpu: Gpu) -> Readings:
    def query(library: Any, handle: Any) -> Readings:
        rates: Any = optional(library, None, "nvmlDeviceGetUtilizationRates", handle)
        milliwatts: Any = optional(library, None, "nvmlDeviceGetPowerUsage", handle)
        return Readings(
            None if rates is None else rates.gpu / 100,
            None if rates is None else rates.memory / 100,
            None if milliwatts is None else milliwatts / 1000,
        )

    return nvml.on_gpu(gpu, query)
