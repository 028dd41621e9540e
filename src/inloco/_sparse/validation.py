"""Callers' shapes, indices and values, checked one at a time."""

import math
import operator
from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT32, INT64, Array, DType
from inloco._base.errors import BoundsError, DTypeError, ShapeError
from inloco._runtime.arrays import as_input

VALUE_TYPES: tuple[DType, ...] = tuple(map(np.dtype, ("float32", "float64", "complex64", "complex128")))

_MOST_POSITIONS = 2**63 - 1
# More 8-byte pointers than this have no address.
_MOST_ROWS = 2**59


def as_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise DTypeError(f"the shape must be a sequence of integers, not {shape!r}") from None
    if len(sizes) not in (2, 3):
        raise ShapeError(f"a sparse matrix has rank 2, or 3 for a batch, but the shape is {sizes}")
    if min(sizes) < 0:
        raise ShapeError(f"shape {sizes} has a negative size")
    spans = [max(size, 1) for size in sizes]
    if math.prod(spans) > _MOST_POSITIONS:
        raise ShapeError(f"shape {sizes} has more positions than a 64-bit integer can count")
    if math.prod(spans[:-1]) > _MOST_ROWS:
        raise ShapeError(f"shape {sizes} has too many rows to store a pointer for each")
    return sizes


def as_value_type(spelling: Any) -> DType:
    try:
        return VALUE_TYPES[VALUE_TYPES.index(np.dtype(spelling if spelling is not None else "None"))]
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(
            f"a sparse matrix holds float32, float64, complex64 or complex128, not {spelling!r}"
        ) from None


def stored_type(dtype: DType) -> DType:
    """The type in which a matrix keeps values of `dtype`."""
    return FLOAT32 if dtype.itemsize <= 2 else np.promote_types(dtype, FLOAT32)


def copied_values(value: Any, name: str) -> Array:
    array = as_input(value, name)
    check_is_vector(array, name)
    return array.astype(stored_type(array.dtype), order="C")


def copied_indices(value: Any, name: str) -> Array:
    """A private int64 copy, so that what is checked cannot change afterwards."""
    array = np.array(as_input(value, name))
    # An empty list has no type of its own.
    if array.size and not dtypes.is_integer(array.dtype):
        raise DTypeError(f"{name} must hold integers, not {array.dtype}")
    if array.dtype == dtypes.UINT64 and array.max(initial=0) > _MOST_POSITIONS:
        raise BoundsError(f"{name} holds {array.max()}, which is beyond any axis")
    return array.real.astype(INT64, copy=False)


def check_is_vector(array: Array, name: str) -> None:
    if array.ndim != 1:
        raise ShapeError(f"{name} must be a vector, but has shape {array.shape}")


def first_outside(indices: Array, size: int) -> int | None:
    """The flat place of the first index that is not in [0, size)."""
    if not indices.size or (indices.min() >= 0 and indices.max() < size):
        return None
    return int(np.argmax((indices < 0) | (indices >= size)))
