"""Operators that make a tensor from sizes and numbers."""

from __future__ import annotations

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import INT64
from inloco._base.errors import ModelError, ShapeError
from inloco._base.symbolic import Integer
from inloco._graph import build
from inloco._models.arguments import Converter, checked_axis, scalar, size_numbers
from inloco._operators.arithmetic import ceil
from inloco._operators.formulas import integer_range, iota, size_vector
from inloco._operators.logic import where
from inloco._operators.placing import one_hot
from inloco._operators.views import broadcast_to, expand_dims
from inloco._tflite.converters.elementwise import check_one_type
from inloco._tflite.converters.settings import integers, one_integer, one_size
from inloco._tracing.operands import as_sizes, as_tensor, broadcast_shape, constant
from inloco._tracing.tensor import Tensor


def sizes_in(shape: Tensor) -> tuple[Integer, ...]:
    return as_sizes(size_numbers(integers(shape)))


def _count(x: Tensor) -> Integer:
    return sizes_in(scalar(x, "a count"))[0]


def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    check_one_type(start, limit, delta)
    if dtypes.is_float(start.dtype):
        start, limit, delta = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
        count = _count(as_tensor(ceil((limit - start) / delta), INT64))
        return iota([count], 0, start.dtype) * delta + start
    low, high, step = one_size(start), one_size(limit), one_integer(delta)
    if not step or guards.is_less((high - low) * step, 0):
        raise ShapeError(f"steps of {step} do not lead from {guards.example(low)} to {guards.example(high)}")
    return integer_range(low, high, step)


def _one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = 0) -> Tensor:
    check_one_type(on, off)
    axis = checked_axis(axis, indices.ndim + 1)
    is_hot = one_hot(expand_dims(indices, axis), _count(depth), axis, counts_from_end=False)
    return where(is_hot, scalar(on, "on_value"), scalar(off, "off_value"))


def _with_diagonal(x: Tensor, diagonal: Tensor) -> Tensor:
    check_one_type(x, diagonal)
    if x.ndim < 2 or diagonal.ndim != x.ndim - 1:
        raise ModelError("it needs matrices, and a diagonal for each")
    rows, columns = x.sizes[-2:]
    spread = diagonal[..., None] if guards.is_at_most(rows, columns) else diagonal[..., None, :]
    return where(iota([rows])[:, None] == iota([columns]), spread, x)


def _diagonal_matrix(diagonal: Tensor) -> Tensor:
    return _with_diagonal(
        Tensor(build.full(diagonal.sizes + diagonal.sizes[-1:], 0, diagonal.dtype)), diagonal
    )


CONVERTERS: dict[str, Converter] = {
    "BROADCAST_ARGS": lambda a, b: size_vector(broadcast_shape([sizes_in(a), sizes_in(b)])),
    "FILL": lambda shape, value: broadcast_to(scalar(value, "the value"), size_numbers(sizes_in(shape))),
    "MATRIX_DIAG": _diagonal_matrix,
    "MATRIX_SET_DIAG": _with_diagonal,
    "ONE_HOT": _one_hot,
    "RANGE": _range,
    "RANK": lambda x: constant(np.array(x.ndim, INT64)),
    "SHAPE": lambda x: size_vector(x.sizes),
}
