"""How the arrays of one call overlap."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.memory import address_of

# Exact overlap is NP-hard. Past this many steps we assume the worst.
_OVERLAP_WORK = 100_000


class Overlap(Enum):
    NONE = 0
    EXACT = 1
    PARTIAL = 2


@dataclass(frozen=True)
class Distance:
    """A plan stays valid while the address of `one`, less that of `other`, less `least` is in 0..`range`.

    The comparison is unsigned, so a negative range wraps round and allows all but a stretch.
    """

    one: int
    other: int
    least: int
    range: int


def _reach(array: Array) -> tuple[int, int]:
    """The array's bytes, from and up to, relative to its first element."""
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return sum(span for span in spans if span < 0), sum(span for span in spans if span > 0) + array.itemsize


def overlap(one: Array, other: Array) -> Overlap:
    if not np.may_share_memory(one, other):
        return Overlap.NONE
    if (
        address_of(one) == address_of(other)
        and (one.shape, one.itemsize) == (other.shape, other.itemsize)
        and all(size == 1 or a == b for size, a, b in zip(one.shape, one.strides, other.strides, strict=True))
    ):
        return Overlap.EXACT
    try:
        return Overlap.PARTIAL if np.shares_memory(one, other, max_work=_OVERLAP_WORK) else Overlap.NONE  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return Overlap.PARTIAL


def distance(arrays: Mapping[int, Array], one: int, other: int) -> Distance:
    """The moves of two arrays, with their strides kept, under which they overlap as they do now."""
    first, second = arrays[one], arrays[other]
    if np.may_share_memory(first, second):
        return Distance(one, other, address_of(first) - address_of(second), 0)
    (first_low, first_high), (second_low, second_high) = _reach(first), _reach(second)
    above, below = second_high - first_low, second_low - first_high
    return Distance(one, other, above, below - above)


def overlaps_itself(array: Array) -> bool:
    if array.flags.forc or array.size == 0:
        return False
    axes = sorted(
        (abs(stride), size) for stride, size in zip(array.strides, array.shape, strict=True) if size > 1
    )
    covered = array.itemsize
    for stride, size in axes:
        if stride < covered:
            break
        covered += stride * (size - 1)
    else:
        return False
    # Two positions that share a byte first differ on some axis; shift one of them to 0 there.
    for _ in range(array.ndim):
        if overlap(array[:1], array[1:]) is not Overlap.NONE:
            return True
        array = array[0, ...]
    return False
