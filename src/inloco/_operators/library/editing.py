"""Functions of places in an array: taking one out, putting one in, and finding one by its flat index."""

from __future__ import annotations

from typing import Any, Literal

from inloco._base import dtypes, guards
from inloco._base.errors import BoundsError, DTypeError, ShapeError, UnsupportedError
from inloco._base.symbolic import Integer, product, with_entry
from inloco._operators.indexing import range_along
from inloco._operators.joining import concatenate
from inloco._operators.library.stacking import with_rank
from inloco._operators.numpy_function import numpy_function
from inloco._operators.validation import require
from inloco._operators.views import axis_or_flat, broadcast_to, moveaxis
from inloco._tracing.number import as_size, example_of, size_number
from inloco._tracing.operands import as_assigned, as_sequence, as_tensor
from inloco._tracing.tensor import Tensor


def _place(index: Any, size: Integer, last: Integer) -> Integer:
    """From the start. A negative index counts back from `size`."""
    example = example_of(index)
    is_single = type(example) is int or (
        getattr(example, "ndim", 1) == 0 and dtypes.is_integer(example.dtype)
    )
    if isinstance(index, Tensor) or not is_single:
        raise UnsupportedError("it takes one Python int as the index; for others, index with a mask")
    given = as_size(index)
    place = given + size if guards.is_less(given, 0) else given
    if guards.is_less(place, 0) or guards.is_less(last, place):
        raise BoundsError(f"index {guards.example(given)} is out of range for size {guards.example(size)}")
    return place


def _range(x: Tensor, axis: int, start: Integer, stop: Integer) -> Tensor:
    return x.mapped(lambda part: range_along(part, axis=axis, start=start, stop=stop))


@numpy_function(order="unknown")
def delete(arr: Tensor, obj: Any, axis: Any = None) -> Any:
    arr, axis = axis_or_flat(arr, axis)
    size = arr.sizes[axis]
    place = _place(obj, size, size - 1)
    return concatenate([_range(arr, axis, 0, place), _range(arr, axis, place + 1, size)], axis)


@numpy_function(order="unknown")
def insert(arr: Tensor, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = axis_or_flat(arr, axis)
    size = arr.sizes[axis]
    place = _place(obj, size, size)
    # The first axis of the values counts what is inserted.
    new = moveaxis(with_rank(as_assigned(values, arr.dtype), arr.ndim), 0, axis)
    shape = with_entry(arr.sizes, axis, new.sizes[axis])
    new = broadcast_to(new, tuple(map(size_number, shape)))
    return concatenate([_range(arr, axis, 0, place), new, _range(arr, axis, place, size)], axis)


@numpy_function(order="unknown")
def unravel_index(indices: Tensor, shape: Any, order: Literal["C"] = "C") -> tuple[Tensor, ...]:
    if not dtypes.is_integer(indices.dtype):
        raise DTypeError(f"the indices must be integers, not {indices.dtype}")
    sizes, flat = list(map(as_size, as_sequence(shape))), as_tensor(indices, dtypes.INT64)
    if any(guards.is_less(size, 0) for size in sizes):
        raise ShapeError(f"{guards.spell(sizes)} is no shape")
    require((flat >= 0) & (flat < size_number(product(sizes))), "an index is out of range for the shape")
    return tuple(
        flat // size_number(product(sizes[axis + 1 :])) % size_number(size) for axis, size in enumerate(sizes)
    )
