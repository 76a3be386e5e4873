"""A GPU's memory, in the gigabytes that it is sold by, which is how people say what a task needs."""

from __future__ import annotations

import math
from typing import Iterable

_GIB = 2**30
_SOLD_SIZES = (
    2,
    3,
    4,
    5,
    6,
    8,
    10,
    11,
    12,
    16,
    20,
    24,
    32,
    40,
    48,
    64,
    80,
    94,
    96,
    128,
    141,
    180,
    192,
    256,
    288,
)
# Error correction and the driver take their share: a T4 of 16 GB offers 14.6 GiB.
_SMALLEST_SHARE = 0.9


def smallest_gb(sizes_in_bytes: Iterable[int]) -> int | None:
    """Return the size of the smallest GPU. None if one of them is 0, which stands for unknown."""
    offered = min(sizes_in_bytes, default=0) / _GIB
    if not offered:
        return None
    for sold in _SOLD_SIZES:
        if sold * _SMALLEST_SHARE <= offered <= sold:
            return sold
    return math.ceil(offered)
