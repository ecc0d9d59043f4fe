"""Portions of a GPU, and what a cluster offers to take them from."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from aliquot.model import fields
from aliquot.model.device import DeviceType

_DECIMAL = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_PORTION = re.compile(rf"({_DECIMAL}(?:[eE]-?\d{{1,2}})?|\d{{1,6}}/[1-9]\d{{0,5}})|({_DECIMAL}) ?%", re.ASCII)


@dataclass(frozen=True)
class Offer:
    """One kind of device that some node publishes."""

    type: DeviceType
    product: str
    total_mib: int
    """The size of the card."""
    gpu_mib: int
    """All that is published of the card: the device, or the sum of the card's pieces."""
    memory_mib: int
    minimum_mib: int = 0
    """The scheduler raises a smaller request to this."""
    shareable: bool = False
    fractions: bool = False
    sm_sharing: bool = False
    burst: bool = False
    partitions: frozenset[int] = frozenset()
    """The sizes of the complete partitions that it belongs to."""


def parse(value: object, path: str) -> Fraction:
    """Reads 0.5, 1/3 or 25% exactly."""
    match = _PORTION.fullmatch(str(value).strip())
    portion = (Fraction(match[1]) if match[1] else Fraction(match[2]) / 100) if match else Fraction(0)
    if not 0 < portion <= 1:
        raise fields.invalid(path, value, "a portion above 0 and at most 1, such as 0.5")
    return portion


def usable_by_size(offers: Iterable[Offer]) -> dict[int, int]:
    """For each size of card, smallest first, the least that tenants can use of one."""
    cards = [offer for offer in offers if offer.type is not DeviceType.MIG and offer.total_mib]
    return {
        total: _usable([card for card in cards if card.total_mib == total], total)
        for total in sorted({card.total_mib for card in cards})
    }


def _usable(cards: Sequence[Offer], total_mib: int) -> int:
    # A split may leave part of its GPU out, and then the sum of its pieces says nothing of the GPU's size.
    # The driver and MPS keep only a few percent of a card, and much the same of each.
    whole = min((card.gpu_mib for card in cards if card.type is DeviceType.GPU), default=0)
    plausible = whole * 0.99 or total_mib * 0.9
    return min((card.gpu_mib for card in cards if card.gpu_mib >= plausible), default=total_mib)


def share_mib(portion: Fraction, usable_mib: int) -> int:
    """Rounded down, so that portions which add up to 1 fit on one GPU."""
    return max(1, math.floor(portion * usable_mib))
