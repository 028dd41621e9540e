"""How the arrays of one call overlap."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from inloco._base.dtypes import Array
from inloco._base.memory import address_of, reach_of
from inloco._devices.device import AnyArray, DeviceArray

# Exact overlap is NP-hard. Past this many steps we assume the worst.
_OVERLAP_WORK = 100_000


class Overlap(Enum):
    NONE = 0
    EXACT = 1
    PARTIAL = 2


class Distance(NamedTuple):
    """A plan stays valid while the address of `one`, less that of `other`, less `least` is in 0..`range`.

    The comparison is unsigned, so a negative range wraps round and allows all but a stretch.
    """

    one: int
    other: int
    least: int
    range: int

    def holds(self, one: AnyArray, other: AnyArray) -> bool:
        excess = _address(one) - _address(other) - self.least
        return 0 <= excess <= self.range if self.range >= 0 else not self.range < excess < 0


def _address(array: AnyArray) -> int:
    return array.address if isinstance(array, DeviceArray) else address_of(array)


def _may_share(one: AnyArray, other: AnyArray) -> bool:
    if not isinstance(one, DeviceArray) and not isinstance(other, DeviceArray):
        return np.may_share_memory(one, other)
    if type(one) is not type(other) or not one.size or not other.size:
        return False
    (low, high), (other_low, other_high) = reach_of(one), reach_of(other)
    return other_low - high < _address(one) - _address(other) < other_high - low


def _shares(one: AnyArray, other: AnyArray) -> bool:
    if isinstance(one, DeviceArray) and isinstance(other, DeviceArray):
        # NumPy's solver reads only addresses, so it is given arrays as far apart as these, over no memory.
        anchor = np.empty(0, np.uint8)
        lowest = min(each.address + each.reach[0] for each in (one, other))
        one, other = (_phantom(anchor, each, each.address - lowest) for each in (one, other))
    try:
        return np.shares_memory(one, other, max_work=_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _phantom(anchor: Array, array: DeviceArray, offset: int) -> Array:
    first = as_strided(anchor, (offset + array.itemsize,), (1,))[offset:].view(f"V{array.itemsize}")
    return as_strided(first, array.shape, array.strides)


def overlap(one: AnyArray, other: AnyArray) -> Overlap:
    if not _may_share(one, other):
        return Overlap.NONE
    if (
        _address(one) == _address(other)
        and (one.shape, one.itemsize) == (other.shape, other.itemsize)
        and all(size == 1 or a == b for size, a, b in zip(one.shape, one.strides, other.strides, strict=True))
    ):
        return Overlap.EXACT
    return Overlap.PARTIAL if _shares(one, other) else Overlap.NONE


def distances(arrays: Mapping[int, AnyArray], written: Sequence[int]) -> list[Distance]:
    """For each pair with a written array: the moves, with strides kept, under which they overlap as now."""
    # A decoder has thousands of pairs, so each array is measured once.
    extents = {at: (_address(each), *reach_of(each)) for at, each in arrays.items() if written and each.size}
    found = []
    for one in filter(extents.__contains__, written):
        address, low, high = extents.pop(one)
        for other, (other_address, other_low, other_high) in extents.items():
            if type(arrays[one]) is type(arrays[other]):
                apart, above, below = address - other_address, other_high - low, other_low - high
                limits = (apart, 0) if below < apart < above else (above, below - above)
                found.append(Distance(one, other, *limits))
    return found


def overlaps_itself(array: AnyArray) -> bool:
    if array.flags.c_contiguous or array.size == 0:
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
