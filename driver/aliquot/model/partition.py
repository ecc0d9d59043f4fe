"""Nested groups of 2, 4, 8 and 16 GPUs that are best used together."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aliquot.model.errors import AliquotError
from aliquot.model.gpu import Gpu

SIZES = (2, 4, 8, 16)

Group = tuple[str, ...]
Groups = Mapping[int, Sequence[Group]]
"""For each size, its partitions."""


@dataclass(frozen=True)
class Position:
    rank: int
    """Within a partition of N, `rank % N` takes each value once."""
    partitions: dict[int, str]
    """For each size, a value that only the GPUs of the same partition have."""


def derive(gpus: Sequence[Gpu]) -> dict[int, list[Group]]:
    """Joins groups in twos, the closest first: by NVLink, then PCIe ancestry, then PCI address."""
    level: list[tuple[Gpu, ...]] = [(gpu,) for gpu in sorted(gpus, key=lambda gpu: gpu.pci_bus_id)]
    groups = {}
    for size in SIZES:
        # The sort is stable, so equally close pairs stay in address order.
        pairs = sorted(itertools.combinations(level, 2), key=lambda pair: _closeness(*pair), reverse=True)
        joined, level = set[str](), []
        for left, right in pairs:
            if joined.isdisjoint((left[0].name, right[0].name)):
                joined |= {left[0].name, right[0].name}
                level.append(left + right)
        level.sort(key=lambda group: group[0].pci_bus_id)
        groups[size] = [tuple(gpu.name for gpu in group) for group in level]
    return groups


def _closeness(left: Sequence[Gpu], right: Sequence[Gpu]) -> tuple[int, int]:
    links = bridges = 0
    for one, other in itertools.product(left, right):
        links += one.nvlink_peers.count(other.pci_bus_id) + min(one.nvswitch_links, other.nvswitch_links)
        bridges += len(set(one.pci_ancestors) & set(other.pci_ancestors))
    return links, bridges


def validate(groups: Groups) -> None:
    """Raises unless an admin's partitions have their stated sizes, and are disjoint and nested."""
    listed = [(size, group) for size in SIZES for group in groups.get(size, ())]
    for size, group in listed:
        if len(group) != size or len(set(group)) != size:
            raise AliquotError(f"partitions.{size}: {_show(group)} must list {size} different GPUs")
    for (size, group), (other_size, other) in itertools.combinations(listed, 2):
        if set(group).isdisjoint(other):
            continue
        if size == other_size:
            raise AliquotError(
                f"partitions.{size}: {_show(group)} and {_show(other)} overlap; "
                "list each GPU once for each size"
            )
        if not set(group) <= set(other):
            raise AliquotError(
                f"partitions.{size}: {_show(group)} straddles {_show(other)} of partitions.{other_size}; "
                "a partition must lie wholly inside a larger one or wholly outside it"
            )


def _show(group: Group) -> str:
    return f"[{', '.join(group)}]"


def positions(names: Sequence[str], groups: Groups) -> dict[str, Position]:
    """Orders GPUs so that first-fit fills one partition before it breaks another."""
    heads = {size: {name: min(group) for group in groups.get(size, ()) for name in group} for size in SIZES}

    def order(name: str) -> tuple[object, ...]:
        # GPUs outside a partition go after those inside one, which keeps every partition's ranks aligned.
        return (*((name not in heads[size], heads[size].get(name, "")) for size in reversed(SIZES)), name)

    return {
        name: Position(rank, {size: heads[size].get(name, name) for size in SIZES})
        for rank, name in enumerate(sorted(names, key=order))
    }
