"""Allocation on cache-line boundaries; NumPy promises only 16 bytes."""

import math
from collections.abc import Sequence

import numpy as np

from inloco._base.dtypes import Array, DType

LINE_BYTES = 64


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


def aligned_empty(shape: Sequence[int], dtype: DType) -> Array:
    block = np.empty(math.prod(shape) * dtype.itemsize + LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % LINE_BYTES)
