"""Allocation on cache-line boundaries; NumPy promises only 16 bytes."""

import math
from collections.abc import Sequence
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from inloco._base.dtypes import Array, DType

LINE_BYTES = 64
# Up to this many elements apart, whole vectors and a shuffle beat one load per lane.
SHUFFLE_SPACING = 4


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


def reach_of(array: Any) -> tuple[int, int]:
    """The array's bytes, from and up to, relative to its first element."""
    low, high = 0, array.itemsize
    for size, stride in zip(array.shape, array.strides, strict=True):
        if not size:
            return 0, 0
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def aligned_empty(shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None) -> Array:
    block = np.empty(math.prod(shape) * dtype.itemsize + LINE_BYTES, np.uint8)
    # `address_of` would take longer than all the rest.
    return np.ndarray(shape, dtype, block, -addressof(c_char.from_buffer(block.data)) % LINE_BYTES, strides)
