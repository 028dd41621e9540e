"""Entries in any order, made into a pattern and its values."""

import math

import numpy as np

from inloco._base.dtypes import UINT64, Array
from inloco._sparse.pattern import Pattern, running_total

Parts = tuple[Pattern, Array]


def _stable_order(positions: Array) -> Array:
    bits = (len(positions) - 1).bit_length()
    is_nearly_sorted = np.count_nonzero(positions[1:] < positions[:-1]) < 4
    if is_nearly_sorted or int(positions.max()).bit_length() + bits > 64:
        return np.argsort(positions, kind="stable")
    # Sorting plain numbers is vectorised, and several times faster than a stable argsort.
    packed = positions.astype(UINT64)
    packed <<= np.uint64(bits)
    packed |= np.arange(len(positions), dtype=UINT64)
    packed.sort()
    packed &= np.uint64((1 << bits) - 1)
    return packed.view(np.int64)


def assembled(shape: tuple[int, ...], positions: Array, values: Array) -> Parts:
    """Sorts entries by their flat positions, which are in range, and sums duplicates."""
    if not np.all(positions[1:] > positions[:-1]):
        order = _stable_order(positions)
        positions, values = positions[order], values[order]
        del order
        is_first = np.concatenate(([True], positions[1:] != positions[:-1]))
        if not is_first.all():
            with np.errstate(all="ignore"):
                positions, values = positions[is_first], np.add.reduceat(values, np.flatnonzero(is_first))
    rows, columns = np.divmod(positions, max(shape[-1], 1))
    pointers = running_total(np.bincount(rows, minlength=math.prod(shape[:-1])))
    del rows, positions
    return Pattern(shape, pointers, columns), values
