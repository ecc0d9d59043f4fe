"""Turns "half a GPU" or "four GPUs" into the spec of a claim.

A refused Prepare strands its pod, so every request selects only devices that can serve it. Of what a
user typed, only numbers reach CEL: a model is matched against the published names, which are then quoted.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

from aliquot.model import claim_config, fields, names, partition, portion
from aliquot.model.claim_config import ComputeMode
from aliquot.model.device import DeviceType
from aliquot.model.errors import AliquotError
from aliquot.model.portion import Offer
from aliquot.model.quantity import format_mib

T = TypeVar("T")
Json = dict[str, Any]
Size = int | Fraction
"""MiB, or a portion of a GPU."""

REQUEST = "gpu"
_MAX_SUBREQUESTS = 8
# Older servers reject `capacity`, and have `firstAvailable` off or not at all.
_FULL_API = (1, 34)


class Paths(NamedTuple):
    """What the user calls each field of an Ask, for messages."""

    size: str = "--memory"
    limit: str = "--limit"
    mode: str = "--mode"
    gpus: str = "--gpus"
    model: str = "--model"


@dataclass(frozen=True)
class Ask:
    size: Size | None = None
    """None for whole GPUs."""
    limit: Size | None = None
    mode: ComputeMode = ComputeMode.TIME_SLICING
    gpus: int = 1
    model: str | None = None
    paths: Paths = field(default_factory=Paths)

    @property
    def whole(self) -> bool:
        return self.size is None or (isinstance(self.size, Fraction) and self.size == 1)


@dataclass(frozen=True)
class Cluster:
    driver_name: str = names.DRIVER_NAME
    server: tuple[int, ...] = _FULL_API
    offers: frozenset[Offer] = frozenset()
    """Empty when there are none, or when they are not known."""


class Claim(NamedTuple):
    spec: Json
    """In v1 form."""
    warnings: Sequence[str] = ()


class _Share(NamedTuple):
    """One way to meet an Ask."""

    total_mib: int | None
    """The size of card that it is meant for, or None for any."""
    memory_mib: int
    limit_mib: int | None


def check(ask: Ask) -> None:
    """Refuses what no cluster could serve."""
    paths = ask.paths
    if ask.gpus != 1 and ask.gpus not in partition.SIZES:
        raise fields.invalid(paths.gpus, ask.gpus, "the size of a partition: 1, 2, 4, 8 or 16")
    if ask.whole:
        for path, given in ((paths.limit, ask.limit), (paths.mode, ask.mode is ComputeMode.SM_SHARING)):
            if given:
                raise AliquotError(
                    f"{path}: this applies only to a share of a GPU; leave it out, "
                    "or ask for a size such as 10Gi or a portion such as 0.5"
                )
    elif ask.gpus != 1:
        raise AliquotError(f"{paths.gpus}: several GPUs are given whole; use 1, or leave out {paths.size}")
    elif ask.size and ask.limit and type(ask.limit) is type(ask.size) and ask.limit < ask.size:
        raise _limit_too_low(ask, ask.size)
    elif isinstance(ask.limit, Fraction) and not isinstance(ask.size, Fraction):
        raise AliquotError(f"{paths.limit}: a portion can limit only a portion; use a size such as 16Gi")


def build(ask: Ask, cluster: Cluster) -> Claim:
    check(ask)
    offers = [offer for offer in cluster.offers if offer.type is not DeviceType.MIG]
    conditions = []
    if ask.model is not None:
        products = _products(ask.model, offers, ask.paths.model)
        offers = [offer for offer in offers if offer.product in products]
        conditions = [f"{_attribute(cluster, 'productName')} in {json.dumps(products, ensure_ascii=False)}"]
    if ask.whole:
        return Claim(_whole(ask, cluster, offers, conditions))
    if warning := _beyond_published(ask, offers):
        return Claim(_fraction(ask, cluster, [_share(ask, None, 0, 0)], conditions), [warning])
    shares = _shares(ask, cluster, offers)
    return Claim(_fraction(ask, cluster, shares, conditions), _warnings(ask, shares, offers))


def size_condition(driver_name: str, mib: int, comparison: str = ">=") -> str:
    """CEL that compares a device's memory with a size."""
    return f'device.capacity["{driver_name}"].memory.compareTo(quantity("{format_mib(mib)}")) {comparison} 0'


def raised(path: str, mib: int, minimum_mib: int) -> str:
    """The warning for a request that the scheduler rounds up."""
    return (
        f"{path}: {format_mib(mib)} is below the smallest share, and is raised to {format_mib(minimum_mib)}"
    )


def _attribute(cluster: Cluster, name: str) -> str:
    return f'device.attributes["{cluster.driver_name}"].{name}'


def _request(device_class: str, conditions: Sequence[str]) -> Json:
    selectors = [{"cel": {"expression": condition}} for condition in conditions]
    return {"deviceClassName": device_class} | ({"selectors": selectors} if selectors else {})


def _products(model: str, offers: Sequence[Offer], path: str) -> list[str]:
    """The names that have every word of `model`, so that A10 is not taken for A100."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"[^\s_-]+", text.casefold()))

    known = sorted({offer.product for offer in offers})
    if not known:
        raise AliquotError(f"{path}: no GPU is published, so no model is known; leave it out")
    products = [product for product in known if words(model) and words(model) <= words(product)]
    if not products:
        raise fields.invalid(path, model, f"words from one of these names: {', '.join(known)}")
    return products


def _whole(ask: Ask, cluster: Cluster, offers: Sequence[Offer], conditions: list[str]) -> Json:
    largest = max(
        (max(offer.partitions, default=1) for offer in offers if offer.type is DeviceType.GPU), default=0
    )
    if cluster.offers and not largest:
        raise AliquotError("no such GPU is offered whole; ask for a size such as 10Gi")
    if cluster.offers and largest < ask.gpus:
        raise AliquotError(f"{ask.paths.gpus}: no node has a partition of {ask.gpus}; use {largest} or fewer")
    if ask.gpus == 1:
        return {
            "devices": {"requests": [{"name": REQUEST, "exactly": _request(names.GPU_CLASS, conditions)}]}
        }
    # One request for each rank: with a `count`, the scheduler tries every order of a node's free GPUs.
    requests = [
        {
            "name": f"{REQUEST}-{rank}",
            "exactly": _request(
                names.GPU_CLASS, [f"{_attribute(cluster, 'rank')} % {ask.gpus} == {rank}", *conditions]
            ),
        }
        for rank in range(ask.gpus)
    ]
    constraint = {"matchAttribute": f"{cluster.driver_name}/partition{ask.gpus}"}
    return {"devices": {"requests": requests, "constraints": [constraint]}}


def _beyond_published(ask: Ask, offers: Sequence[Offer]) -> str:
    """A warning and no refusal, since a node pool that is scaled to zero may have larger GPUs."""
    if not isinstance(ask.size, int) or ask.model is not None or not offers:
        return ""
    shared = [offer for offer in offers if offer.fractions]
    in_mode = [offer for offer in shared if offer.sm_sharing or ask.mode is not ComputeMode.SM_SHARING]
    largest = max(offer.memory_mib for offer in in_mode or shared or offers)
    if ask.size <= largest:
        return ""
    return (
        f"{ask.paths.size}: no such GPU or piece has {format_mib(ask.size)}, so pods stay Pending until "
        f"one is published; the largest has {format_mib(largest)}"
    )


def _shares(ask: Ask, cluster: Cluster, offers: Sequence[Offer]) -> list[_Share]:
    """The ways to meet `ask` that some device can serve. Says which field rules out the last of them."""
    paths = ask.paths
    if not cluster.offers:
        if isinstance(ask.size, Fraction):
            raise AliquotError(
                f"{paths.size}: a portion is worked out from the cluster's GPUs, and none is published; "
                "ask for an amount of memory, or run `aliquot doctor`"
            )
        return [_share(ask, None, 0, 0)]
    able = _narrow(
        offers,
        lambda offer: offer.fractions,
        f"{paths.size}: no such GPU is offered in shares; ask for a whole one, or run `aliquot doctor`",
    )
    if ask.mode is ComputeMode.SM_SHARING:
        able = _narrow(
            able,
            lambda offer: offer.sm_sharing,
            f"{paths.mode}: no such GPU has sm-sharing; use time-slicing",
        )
    minimum = max(offer.minimum_mib for offer in able)
    sizes = portion.usable_by_size(offers) if isinstance(ask.size, Fraction) else {None: 0}
    wanted = [_share(ask, total, usable, minimum) for total, usable in sizes.items()]
    pairs = [
        (share, offer) for share in wanted for offer in able if share.total_mib in (None, offer.total_mib)
    ]
    largest = max(offer.memory_mib for offer in able)
    pairs = _narrow(
        pairs,
        lambda pair: pair[0].memory_mib <= pair[1].memory_mib,
        f"{paths.size}: no such GPU or piece is that large; ask for {format_mib(largest)} or less",
    )
    pairs = _narrow(
        pairs,
        lambda pair: pair[0].limit_mib is None or _least_given(*pair) <= pair[0].limit_mib,
        str(_limit_too_low(ask, min(_least_given(*pair) for pair in pairs))),
    )
    pairs = _narrow(
        pairs,
        lambda pair: pair[0].limit_mib is None or pair[1].burst,
        f"{paths.limit}: a limit above the request needs a GPU with burst turned on, and none that fits "
        f"has it; use {_show(ask.size)}, the same as the request, or leave it out",
    )
    return list(dict.fromkeys(share for share, _ in pairs))


def _narrow(items: Sequence[T], keep: Callable[[T], bool], refusal: str) -> list[T]:
    if kept := [item for item in items if keep(item)]:
        return kept
    raise AliquotError(refusal)


def _share(ask: Ask, total_mib: int | None, usable_mib: int, minimum_mib: int) -> _Share:
    def resolve(size: Size | None) -> int:
        return portion.share_mib(size, usable_mib) if isinstance(size, Fraction) else size or 0

    memory, limit = resolve(ask.size), resolve(ask.limit)
    if memory < limit <= minimum_mib:
        memory = limit  # The scheduler would raise the share past the limit, which Prepare refuses.
    return _Share(total_mib, memory, None if limit in (0, memory) else limit)


def _least_given(share: _Share, offer: Offer) -> int:
    return share.memory_mib if offer.shareable else offer.memory_mib


def _limit_too_low(ask: Ask, share: Size) -> AliquotError:
    return AliquotError(
        f"{ask.paths.limit}: {_show(ask.limit)} is below the share of {_show(share)}; "
        f"use {_show(share)} or more, or leave it out"
    )


def _show(size: Size | None) -> str:
    return f"{float(size):g}" if isinstance(size, Fraction) else format_mib(size or 0)


def _fraction(ask: Ask, cluster: Cluster, shares: Sequence[_Share], conditions: list[str]) -> Json:
    device_class = names.SM_SHARING_CLASS if ask.mode is ComputeMode.SM_SHARING else names.FRACTION_CLASS

    def request(share: _Share) -> Json:
        capacity = {"capacity": {"requests": {"memory": format_mib(share.memory_mib)}}}
        return _request(device_class, [*conditions, *_conditions(share, cluster)]) | capacity

    if cluster.server < _FULL_API:
        # Such a server has only fixed pieces. The type keeps this from taking a whole GPU after an upgrade.
        either = " || ".join(f"({' && '.join(_conditions(share, cluster))})" for share in shares)
        piece = f'{_attribute(cluster, "type")} == "{DeviceType.FRACTION}"'
        entry: Json = {"exactly": _request(device_class, [*conditions, piece, either])}
        if len({share.limit_mib for share in shares}) > 1:
            raise AliquotError(f"{ask.paths.limit}: before Kubernetes 1.34, use a size such as 16Gi")
        limits = {REQUEST: shares[0].limit_mib}
    elif shares[0].total_mib is None:
        entry, limits = {"exactly": request(shares[0])}, {REQUEST: shares[0].limit_mib}
    elif len(shares) > _MAX_SUBREQUESTS:
        raise AliquotError(
            f"{ask.paths.size}: a portion can cover {_MAX_SUBREQUESTS} sizes of GPU, and the cluster has "
            f"{len(shares)}; ask for an amount of memory, or name a model with `aliquot claim --model`"
        )
    else:
        named = {f"of-{share.total_mib}mi": share for share in shares}
        entry = {"firstAvailable": [{"name": name, **request(share)} for name, share in named.items()]}
        limits = {f"{REQUEST}/{name}": share.limit_mib for name, share in named.items()}
    config = [_limit_config(cluster, scope, limit) for scope, limit in limits.items() if limit]
    return {"devices": {"requests": [{"name": REQUEST, **entry}]} | ({"config": config} if config else {})}


def _conditions(share: _Share, cluster: Cluster) -> list[str]:
    """Where the server drops `capacity`, these alone pick the piece."""
    conditions = [size_condition(cluster.driver_name, share.memory_mib)]
    if share.total_mib:
        conditions.insert(0, f"{_attribute(cluster, 'totalMemoryMiB')} == {share.total_mib}")
    if share.limit_mib:
        within = size_condition(cluster.driver_name, share.limit_mib, "<=")
        conditions += [
            _attribute(cluster, "burst"),
            f'({_attribute(cluster, "type")} != "{DeviceType.FRACTION}" || {within})',
        ]
    return conditions


def _limit_config(cluster: Cluster, scope: str, limit_mib: int) -> Json:
    parameters = {
        "apiVersion": claim_config.API_VERSION,
        "kind": claim_config.KIND,
        "memoryLimit": format_mib(limit_mib),
    }
    return {"requests": [scope], "opaque": {"driver": cluster.driver_name, "parameters": parameters}}


def _warnings(ask: Ask, shares: Sequence[_Share], offers: Sequence[Offer]) -> list[str]:
    pairs = [
        (share, offer)
        for share in shares
        for offer in offers
        if offer.fractions
        and share.total_mib in (None, offer.total_mib)
        and share.memory_mib <= offer.memory_mib
    ]
    small = [
        (share.memory_mib, offer.minimum_mib)
        for share, offer in pairs
        if share.memory_mib < offer.minimum_mib
    ]
    warnings = [raised(ask.paths.size, *min(small))] if small else []
    # A piece is given whole, so it can't be held to a limit that is the same as a smaller request.
    larger = [
        offer.memory_mib
        for share, offer in pairs
        if not share.limit_mib and _least_given(share, offer) > share.memory_mib
    ]
    if isinstance(ask.limit, int) and larger:
        warnings.append(
            f"{ask.paths.limit}: on a fixed piece such as {format_mib(min(larger))}, "
            f"the limit is the piece's size and not {_show(ask.limit)}"
        )
    return warnings
