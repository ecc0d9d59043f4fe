"""Tells a node that has left the cluster from one that is no longer scraped.

The counters end alike for both. So does `up`, since a target also vanishes with its pod or its scrape job.
Only the Node object says which it is, and Prometheus knows of that through kube-state-metrics.
"""

from collections import defaultdict
from collections.abc import Mapping

from aliquot.billing.counters import Meter
from aliquot.billing.prometheus import Prometheus
from aliquot.model.errors import AliquotError

NEAR = 600
"""How close to its last scrape a node must have left, in seconds. Its Node outlasts its machine a little."""

_STEP = 300
_WEEK = 7 * 86400  # One query's span, which keeps it within Prometheus's limits on points and samples.
_METRIC = "kube_node_info"
# Without these, what is left of a series names the exporter that it came from.
_OF_THE_NODE = (
    "node, kernel_version, os_image, container_runtime_version, kubelet_version, kubeproxy_version, "
    "pod_cidr, provider_id, system_uuid, internal_ip"
)


def find(prometheus: Prometheus, selector: str, ended: Mapping[Meter, float]) -> dict[Meter, float]:
    """Of meters and their last scrapes, those whose nodes left then, and when each Node was last seen."""
    left: defaultdict[str, list[float]] = defaultdict(list)
    for week in sorted({last // _WEEK for last in ended.values()}):
        first, count = week * _WEEK - NEAR, (_WEEK + 2 * NEAR) // _STEP + 1
        try:
            found = prometheus.steps(_query(selector), first + _STEP, _STEP, count)
        except AliquotError as error:
            # The gaps stand, so the bill is still true.
            prometheus.warnings.append(f"cannot tell which nodes have left the cluster: {error}")
            break
        for labels, steps in found:
            left[labels.get("node", "")] += [first + index * _STEP for index in steps]
    return {
        meter: min(near)
        for meter, last in ended.items()
        if (near := [time for time in left[meter.node] if abs(time - last) <= NEAR])
    }


def _query(selector: str) -> str:
    """Nodes that an exporter listed a step ago and not since, though it went on listing others."""
    earlier, now = (
        f"last_over_time({_METRIC}{selector}[{_STEP}s]{shift})" for shift in (f" offset {_STEP}s", "")
    )
    return f"max by (node) (({earlier} unless on (node) {now}) and ignoring ({_OF_THE_NODE}) {now})"
