"""The node's one sampler, which feeds both the watchdog and the metrics."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import structlog

from aliquot.hardware import processes
from aliquot.hardware.nvml import Nvml, NvmlFailure
from aliquot.hardware.processes import Occupancy
from aliquot.kube.pods import Pod
from aliquot.model.device import Catalog
from aliquot.model.gpu import Gpu
from aliquot.model.share import PreparedClaim
from aliquot.system.loops import Loop
from aliquot.system.precedence import Precedence, pause_for, pausing
from aliquot.usage import attribution, origins
from aliquot.usage.sample import Sample
from aliquot.usage.tenants import Tenants

log = structlog.get_logger()

_PARALLEL_GPUS = 16
_TURN_SECONDS = 0.1
_GIVE_WAY_SECONDS = 0.5


class Sampler:
    def __init__(
        self,
        nvml: Nvml,
        *,
        catalog: Callable[[], Catalog],
        records: Callable[[], Iterable[PreparedClaim]],
        pods: Callable[[], Iterable[Pod]],
        interval: Callable[[], float],
        mps_root: Path,
        urgent: Sequence[Precedence] = (),
        proc: Path = Path("/proc"),
    ) -> None:
        """`mps_root` is the folder of the MPS supervisor, by which its servers are known."""
        self._nvml = nvml
        self._catalog = catalog
        self._records = records
        self._pods = pods
        self._interval = interval
        self._urgent = urgent
        self._origins = origins.Origins(proc, mps_root)
        self._subscribers: list[Callable[[Sample], object]] = []
        # Side by side, GPUs that hang cost one timeout between them, and that only once.
        self._readers = ThreadPoolExecutor(_PARALLEL_GPUS, "usage")
        self.latest = Sample()
        self.loop = Loop("usage", self.sample, interval)

    def subscribe(self, callback: Callable[[Sample], object]) -> None:
        """It is called with each sample, on the sampler's thread, so it must not block."""
        self._subscribers.append(callback)

    def sample(self) -> Sample:
        gpus = [managed.gpu for managed in self._catalog().gpus.values()]
        # A busy node's sample would slow a scrape or a Prepare that ran beside it.
        pause, listed_at = pause_for(self._urgent, _GIVE_WAY_SECONDS), origins.ticks_now()
        readings = self._read_all(pausing(gpus, pause))
        # In this order, a process that is still there at the end had its claim in the records.
        tenants = Tenants(self._records(), self._pods())
        pids = {each.pid for seen in readings if isinstance(seen, Occupancy) for each in seen.processes}
        found = self._origins.find(pausing(pids, pause), listed_at)
        usages = (
            attribution.attribute(gpu, seen, found, tenants)
            if isinstance(seen, Occupancy)
            else attribution.unreadable(gpu, seen, tenants)
            for gpu, seen in pausing(zip(gpus, readings, strict=True), pause)
        )
        sample = self.latest = Sample(tuple(usages), tenants.admin_pods())
        for callback in self._subscribers:
            try:
                callback(sample)
            except Exception:
                log.exception("a reader of usage samples failed")
        return sample

    def _read_all(self, gpus: Iterable[Gpu]) -> list[Occupancy | str]:
        """In turn, since many busy threads would crowd out a scrape or a Prepare. A slow GPU is passed."""
        pending = []
        for gpu in gpus:
            pending.append(self._readers.submit(self._read, gpu))
            wait(pending[-1:], _TURN_SECONDS)
        return [each.result() for each in pending]

    def _read(self, gpu: Gpu) -> Occupancy | str:
        since_us = int((time.time() - self._interval()) * 1e6)
        try:
            return processes.occupancy(self._nvml, gpu, since_us)
        except NvmlFailure as error:
            return str(error)
