"""The node's own account of a GPU. The scheduler can allocate one twice, so it is not taken on trust."""

from collections.abc import Sequence
from typing import NamedTuple

from aliquot.model import quantity
from aliquot.model.allocation import ClaimRef
from aliquot.model.errors import Overlap
from aliquot.model.share import Grant, GrantKind

_NAMED_HOLDERS = 5


class Holding(NamedTuple):
    claim: ClaimRef
    grant: Grant


def admit(grant: Grant, held: Sequence[Holding], capacity_mib: int, max_shares: int) -> None:
    """Raises Overlap unless `grant` fits beside what is `held` on its GPU."""
    if grant.kind is GrantKind.ADMIN:
        return
    tenants = [holding for holding in held if holding.grant.kind is not GrantKind.ADMIN]
    if clashing := [holding for holding in tenants if _exclusive(grant, holding.grant)]:
        raise _overlap(f"{grant.asked.device} is already in use", clashing)
    if grant.kind is not GrantKind.FRACTION:
        return
    free = capacity_mib - sum(holding.grant.memory_mib for holding in tenants)
    if grant.memory_mib > free:
        room, wanted = quantity.format_mib(max(free, 0)), quantity.format_mib(grant.memory_mib)
        raise _overlap(f"{grant.gpu} has {room} free, not the {wanted} allocated", tenants)
    if grant.asked.share_id and len(tenants) >= max_shares:
        raise _overlap(f"{grant.gpu} already has its {max_shares} tenants", tenants)
    if exposed := [h for h in tenants if _exposes(grant, h.grant) or _exposes(h.grant, grant)]:
        raise _overlap(f"{grant.gpu} has tenants from before its `burst` setting changed", exposed)


def _exposes(one: Grant, other: Grant) -> bool:
    return one.bursts and not other.can_evict


def _exclusive(new: Grant, old: Grant) -> bool:
    if new.kind is GrantKind.WHOLE or new.kind is not old.kind:
        return True
    return new.asked.device == old.asked.device and not (new.asked.share_id and old.asked.share_id)


def _overlap(cause: str, holders: Sequence[Holding]) -> Overlap:
    names = [
        f"{holding.claim} ({quantity.format_mib(holding.grant.memory_mib)})"
        for holding in holders[:_NAMED_HOLDERS]
    ]
    more = f" and {len(holders) - len(names)} more" if len(holders) > len(names) else ""
    return Overlap(
        f"{cause}: held by claim {', '.join(names)}{more}. "
        "This pod starts once the holder is gone; delete the pod to have it scheduled again"
    )
