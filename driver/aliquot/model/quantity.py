"""Kubernetes quantities, and memory sizes in MiB."""

import math
import re
from fractions import Fraction

from aliquot.model.errors import AliquotError

MIB = 1 << 20

_SUFFIXES: dict[str, Fraction] = {
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)},
    **{letter: Fraction(1000) ** power for power, letter in enumerate("kMGTPE", 1)},
    **{letter: Fraction(1000) ** -power for power, letter in enumerate("mun", 1)},
    "": Fraction(1),
}
# Digits are bounded, so that no input makes the arithmetic slow.
_QUANTITY = re.compile(r"([+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}))(?:[eE]([+-]?\d{1,2})|(\w*))", re.ASCII)


def parse(text: str) -> Fraction:
    """The exact value of a Kubernetes quantity."""
    match = _QUANTITY.fullmatch(text)
    if not match or (match[2] is None and match[3] not in _SUFFIXES):
        raise AliquotError(f"{text[:40]!r} is not a Kubernetes quantity; write one like 10Gi or 512Mi")
    scale = _SUFFIXES[match[3]] if match[2] is None else Fraction(10) ** int(match[2])
    return Fraction(match[1]) * scale


def to_mib(text: str) -> int:
    """A quantity of bytes in MiB, rounded up as the scheduler rounds a request."""
    return math.ceil(parse(text) / MIB)


def format_mib(mib: int) -> str:
    """The quantity as the API server would write it."""
    if mib == 0:
        return "0"
    for suffix, size in (("Ti", 1 << 20), ("Gi", 1 << 10)):
        if mib % size == 0:
            return f"{mib // size}{suffix}"
    return f"{mib}Mi"
