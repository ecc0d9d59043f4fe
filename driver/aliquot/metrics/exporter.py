"""The /metrics and /usage pages. Neither waits for the GPU driver."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.samples import Sample as Line

from aliquot.hardware.readings import Readings
from aliquot.metrics import counters, exposition, gpus, tenants
from aliquot.metrics.gpus import Activity
from aliquot.metrics.meter import Meter
from aliquot.metrics.operations import Operations
from aliquot.model.device import Catalog
from aliquot.model.quantity import MIB
from aliquot.system.precedence import Pause, Precedence, pause_for, pausing, with_breaks
from aliquot.usage.sample import Sample

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
USAGE_TYPE = "application/json"

_METER_PATIENCE_SECONDS = 0.05
_GIVE_WAY_SECONDS = 0.025  # On top of the HTTP server's.


class _PausingLines(list[Line]):
    def __init__(self, lines: list[Line], pause: Pause) -> None:
        super().__init__(lines)
        self._pause = pause

    def __iter__(self) -> Iterator[Line]:
        return pausing(super().__iter__(), self._pause)


class Exporter:
    def __init__(
        self,
        node: str,
        meter: Meter,
        activity: Activity,
        operations: Operations,
        *,
        catalog: Callable[[], Catalog],
        leading: Callable[[], bool],
        prepares: Precedence,
        discard_receipts: bool = True,
    ) -> None:
        """Discarding is slow. Where a loop calls the meter's `update`, leave it to that."""
        self._node = node
        self._meter = meter
        self._discard_receipts = discard_receipts
        self._activity = activity
        self._operations = operations
        self._catalog = catalog
        self._leading = leading
        self._prepares = prepares
        self._sample = Sample()
        self._sampled_at = time.monotonic()

    def note_sample(self, sample: Sample) -> None:
        self._sample, self._sampled_at = sample, time.monotonic()

    def metrics(self) -> bytes:
        return exposition.render(self.collect())

    def collect(self) -> Iterator[Metric]:
        """Each line is rendered as it is taken, so a Prepare can pass between any two."""
        pause = with_breaks(pause_for([self._prepares], _GIVE_WAY_SECONDS))
        pause()
        # Counting up to this instant lets a bill place the end of a month between two scrapes.
        # So it waits for its own save, however slow: an older count would move seconds to the next bill.
        with contextlib.suppress(OSError):  # The meter's own loop reports it, and tries again.
            if self._discard_receipts:
                self._meter.update(_METER_PATIENCE_SECONDS)
            else:
                self._meter.count(_METER_PATIENCE_SECONDS, pause)
        for family in pausing(self._families(), pause):
            family.samples = _PausingLines(family.samples, pause)
            yield family

    def _families(self) -> Iterator[Metric]:
        """Of two plugins in an upgrade only the leader describes the node, so that no sum doubles."""
        yield from self._operations.families()
        leading = self._leading()
        yield self._gauge("aliquot_leader", "1 if this plugin is the one that reports on its node.", leading)
        if not leading:
            return
        sample, catalog = self._sample, self._catalog()
        age = time.monotonic() - self._sampled_at
        yield self._gauge("aliquot_sample_age_seconds", "The time since usage was last sampled.", age)
        yield from gpus.families(self._node, catalog, sample, self._activity.latest)
        capacities = {each.gpu.uuid: each.capacity_mib * MIB for each in catalog.gpus.values()}
        yield from tenants.families(self._node, sample, capacities)
        yield from self._operations.finding_families()
        if statement := self._meter.statement:
            yield from counters.families(self._node, statement)

    def usage(self) -> bytes:
        """For `aliquot top`. A figure that is not known is null."""
        sample, activity = self._sample, self._activity.latest
        document = {
            "gpus": [
                {
                    "uuid": usage.gpu.uuid,
                    "totalBytes": usage.memory and usage.memory.total,
                    "usedBytes": usage.memory and usage.memory.pods + usage.memory.unattributed,
                    "utilization": activity.get(usage.gpu.uuid, Readings()).utilization,
                }
                for usage in sample.gpus
            ],
            "claims": [
                {
                    "uid": uid,
                    "namespace": namespace,
                    "name": name,
                    "gpuUuid": usage.gpu.uuid,
                    "usedBytes": figures.used,
                }
                for usage in sample.gpus
                for (namespace, name, uid), figures in tenants.by_claim(usage).items()
            ],
        }
        return json.dumps(document).encode()

    def _gauge(self, name: str, text: str, value: float) -> Metric:
        family = GaugeMetricFamily(name, text, labels=["node"])
        family.add_metric([self._node], value)
        return family
