"""Joining and splitting along the axis that a function's name implies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal

from inloco._base.errors import ArgumentError, UnsupportedError
from inloco._base.symbolic import clamp
from inloco._operators.indexing import range_along
from inloco._operators.joining import concatenate, split
from inloco._operators.numpy_function import numpy_function
from inloco._operators.validation import check_rank
from inloco._operators.views import expand_dims
from inloco._tracing.number import as_int
from inloco._tracing.operands import Operand, as_operand, as_tensor, one_axis, type_of
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor


def with_rank(x: Tensor, rank: int) -> Tensor:
    """With new axes in front, until it has at least `rank`."""
    return expand_dims(x, range(max(rank - x.ndim, 0)))


def _as_image(x: Tensor) -> Tensor:
    return x if x.ndim > 2 else with_rank(x, 2)[..., None]


def _one_or_all(arrays: Sequence[Tensor]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


@numpy_function(views=True)
def atleast_1d(*arys: Tensor) -> Any:
    return _one_or_all([with_rank(each, 1) for each in arys])


@numpy_function(views=True)
def atleast_2d(*arys: Tensor) -> Any:
    return _one_or_all([with_rank(each, 2) for each in arys])


@numpy_function(views=True)
def atleast_3d(*arys: Tensor) -> Any:
    return _one_or_all(list(map(_as_image, arys)))


def _joined(
    arrays: Sequence[Operand], shaped: Callable[[Tensor], Tensor], axis: int, dtype: Any = None
) -> Any:
    pieces = [shaped(as_tensor(each)) for each in arrays]
    return OPERATORS["concatenate"](pieces, 0 if pieces and pieces[0].ndim == 1 else axis, dtype=dtype)


@numpy_function()
def hstack(tup: Sequence[Operand], *, dtype: Any = None, casting: Literal["same_kind"] = "same_kind") -> Any:
    return _joined(tup, lambda each: with_rank(each, 1), 1, dtype)


@numpy_function()
def vstack(tup: Sequence[Operand], *, dtype: Any = None, casting: Literal["same_kind"] = "same_kind") -> Any:
    return _joined(tup, lambda each: with_rank(each, 2), 0, dtype)


@numpy_function()
def dstack(tup: Sequence[Operand]) -> Any:
    return _joined(tup, _as_image, 2)


@numpy_function()
def column_stack(tup: Sequence[Operand]) -> Any:
    return _joined(tup, lambda each: each if each.ndim > 1 else with_rank(each, 2).T, 1)


def _listed(key: Any) -> list[Tensor]:
    """What stands in the brackets of `r_` or `c_`, in one type."""
    items = key if type(key) is tuple else (key,)
    if any(isinstance(each, str | slice) for each in items):
        raise UnsupportedError("it takes no string or slice beside traced values; use np.concatenate")
    dtype = type_of(operands := list(map(as_operand, items)))
    return [with_rank(as_tensor(each, dtype), 1) for each in operands]


@numpy_function("r_")
def joined_rows(key: Any) -> Any:
    return concatenate(_listed(key), 0)


@numpy_function("c_")
def joined_columns(key: Any) -> Any:
    return concatenate([each if each.ndim > 1 else each[:, None] for each in _listed(key)], -1)


@numpy_function()
def append(arr: Tensor, values: Tensor, axis: Any = None) -> Any:
    return concatenate([arr, values], axis)


@numpy_function(views=True)
def array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if isinstance(indices_or_sections, list | tuple | range) or getattr(indices_or_sections, "ndim", False):
        return list(split(ary, indices_or_sections, axis))
    axis, count = one_axis(axis, ary.ndim), as_int(indices_or_sections)
    if count < 1:
        raise ArgumentError(f"the number of sections must be at least 1, not {count}")
    length, longer = ary.sizes[axis] // count, ary.sizes[axis] % count
    starts = [number * length + clamp(longer, number + 1) for number in range(count)]
    bounds = pairwise([*starts, ary.sizes[axis]])
    return [ary.mapped(partial(range_along, axis=axis, start=start, stop=stop)) for start, stop in bounds]


@numpy_function(views=True)
def hsplit(ary: Tensor, indices_or_sections: Any) -> list[Tensor]:
    return list(split(ary, indices_or_sections, int(ary.ndim > 1)))


@numpy_function(views=True)
def vsplit(ary: Tensor, indices_or_sections: Any) -> list[Tensor]:
    check_rank("the array", ary, 2, None)
    return list(split(ary, indices_or_sections, 0))


@numpy_function(views=True)
def dsplit(ary: Tensor, indices_or_sections: Any) -> list[Tensor]:
    return list(split(ary, indices_or_sections, 2))
