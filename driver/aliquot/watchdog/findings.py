"""What a sample shows to be wrong. Where there is doubt, there is no finding."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from aliquot.kube.pods import Pod
from aliquot.model.gpu import Gpu
from aliquot.model.ledger import Holding
from aliquot.model.quantity import MIB
from aliquot.model.share import GrantKind
from aliquot.usage.sample import Consumer, GpuUsage, Sample

TOLERANCE_MIB = 64
"""NVML and the limits keep separate accounts, so a process at its limit may be listed a little above it."""
_NAMED_PIDS = 5


class Reason(StrEnum):
    OVER_LIMIT = "GpuMemoryOverLimit"
    UNCLAIMED = "GpuUseWithoutClaim"


@dataclass(frozen=True)
class Finding:
    reason: Reason
    pod: Pod
    gpu: Gpu
    key: str
    """The same in every sample while the fault lasts."""
    message: str
    evictable: bool
    """Whether this pod has to go for the fault to end."""


def find(sample: Sample) -> list[Finding]:
    return [
        finding
        for usage in sample.gpus
        for finding in (*_over_limit(usage), *_unclaimed(usage, sample.admin_pods))
    ]


def _unclaimed(usage: GpuUsage, admin_pods: frozenset[str]) -> Iterator[Finding]:
    by_pod: dict[str, list[Consumer]] = {}
    for consumer in usage.unclaimed:
        if consumer.pod.uid not in admin_pods and not consumer.pod.deleting:
            by_pod.setdefault(consumer.pod.uid, []).append(consumer)
    for uid, consumers in by_pod.items():
        pids = [str(pid) for consumer in consumers for pid in consumer.pids]
        named = ", ".join(pids[:_NAMED_PIDS]) + (", ..." if len(pids) > _NAMED_PIDS else "")
        used = sum(consumer.used_bytes or 0 for consumer in consumers)
        pod, gpu = consumers[0].pod, usage.gpu
        message = (
            f"pod {pod} uses {f'{used // MIB} MiB of ' if used else ''}{gpu.name} ({gpu.uuid}) from a "
            f"container with no claim on it (host PID {named}). Give that container a claim, and keep "
            "NVIDIA_VISIBLE_DEVICES and privileged mode from handing out GPUs"
        )
        evictable = not any(consumer.unknown_claims for consumer in consumers)
        yield Finding(Reason.UNCLAIMED, pod, gpu, f"{uid}/{gpu.name}", message, evictable)


def _over_limit(usage: GpuUsage) -> Iterator[Finding]:
    """A container with several grants may spread its use over them at will. So a set of grants is overrun
    only if those who have nothing else to draw on use more than its limits together."""
    limited = [
        (frozenset(grant.id for _, grant in consumer.holdings), consumer)
        for consumer in usage.consumers
        if consumer.holdings and all(grant.kind is GrantKind.FRACTION for _, grant in consumer.holdings)
    ]
    pools = {ids: consumer.holdings for ids, consumer in limited}
    overrun: set[str] = set()
    for pool in sorted(pools, key=len):
        users = [consumer for ids, consumer in limited if ids <= pool]
        # A smaller set that is overrun would put the blame on those who merely also draw on it.
        if not pool & overrun and (found := list(_judge(usage.gpu, pools[pool], users))):
            overrun |= pool
            yield from found


def _judge(gpu: Gpu, holdings: Sequence[Holding], users: Sequence[Consumer]) -> Iterator[Finding]:
    limit_mib = sum(grant.limit_mib for _, grant in holdings)
    allowed = (limit_mib + TOLERANCE_MIB) * MIB
    used = Counter[str]()
    for consumer in users:
        used[consumer.pod.uid] += consumer.used_bytes or 0
    if used.total() <= allowed:
        return
    pods = {consumer.pod.uid: consumer.pod for consumer in users}
    claims = list(dict.fromkeys(str(claim) for claim, _ in holdings))
    subject = f"claim {claims[0]} uses" if len(claims) == 1 else f"claims {' and '.join(claims)} use"
    grants = "+".join(grant.id for _, grant in holdings)
    staying = sum(amount for uid, amount in used.items() if not pods[uid].deleting)
    for uid in sorted(used, key=lambda uid: (-used[uid], pods[uid].name)):
        if used[uid] * len(used) <= limit_mib * MIB:
            return  # It keeps to an equal part of the claim, as do all after it.
        message = (
            f"{subject} {used.total() // MIB} MiB of {gpu.name} ({gpu.uuid}), over the limit of {limit_mib} "
            f"MiB; pod {pods[uid]} holds {used[uid] // MIB} MiB of that. Use less, or claim more"
        )
        evictable = staying > allowed and not pods[uid].deleting
        staying -= used[uid] if evictable else 0
        yield Finding(Reason.OVER_LIMIT, pods[uid], gpu, f"{uid}/{grants}", message, evictable)
