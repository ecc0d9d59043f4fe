"""Portions of a GPU, such as a half."""

import math
import re
from fractions import Fraction

from aliquot.model import fields

_DECIMAL = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_PORTION = re.compile(rf"({_DECIMAL}(?:[eE]-?\d{{1,2}})?|\d{{1,6}}/[1-9]\d{{0,5}})|({_DECIMAL}) ?%", re.ASCII)


def parse(value: object, path: str) -> Fraction:
    """Reads 0.5, 1/3 or 25% exactly."""
    match = _PORTION.fullmatch(str(value).strip())
    portion = (Fraction(match[1]) if match[1] else Fraction(match[2]) / 100) if match else Fraction(0)
    if not 0 < portion <= 1:
        raise fields.invalid(path, value, "a portion above 0 and at most 1, such as 0.5")
    return portion


def share_mib(portion: Fraction, usable_mib: int) -> int:
    """Rounded down, so that portions which add up to 1 fit on one GPU."""
    return max(1, math.floor(portion * usable_mib))
