"""Operators that make a tensor from sizes and numbers."""

from __future__ import annotations

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import INT64
from inloco._base.errors import ModelError, ShapeError
from inloco._base.symbolic import Integer, ceiling_divide
from inloco._graph import build, nodes
from inloco._models.arguments import Converter, checked_axis, scalar, size_numbers
from inloco._operators.arithmetic import ceil
from inloco._operators.joining import concatenate
from inloco._operators.logic import where
from inloco._operators.views import broadcast_to, moveaxis
from inloco._tflite.converters.elementwise import check_one_type
from inloco._tflite.converters.settings import integers, one_integer, one_size
from inloco._tracing.operands import as_sizes, as_tensor, broadcast_shape, constant
from inloco._tracing.tensor import Tensor


def _listed(sizes: tuple[Integer, ...]) -> Tensor:
    if all(isinstance(size, int) for size in sizes):
        return constant(np.array(sizes, INT64))
    result: Tensor = concatenate([Tensor(build.formula((1,), size)) for size in sizes])
    return result


def sizes_in(shape: Tensor) -> tuple[Integer, ...]:
    return as_sizes(size_numbers(integers(shape)))


def counting(count: Integer) -> Tensor:
    return Tensor(build.formula(as_sizes(size_numbers([count])), nodes.axis(0)))


def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    check_one_type(start, limit, delta)
    if dtypes.is_float(start.dtype):
        start, limit, delta = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
        positions = counting(one_size(as_tensor(ceil((limit - start) / delta), INT64)))
        return as_tensor(positions, start.dtype) * delta + start
    low, high, step = one_size(start), one_size(limit), one_integer(delta)
    if not step or guards.is_less((high - low) * step, 0):
        raise ShapeError(f"steps of {step} do not lead from {guards.example(low)} to {guards.example(high)}")
    count = ceiling_divide(high - low if step > 0 else low - high, abs(step))
    return Tensor(build.formula((count,), low + nodes.axis(0) * step))


def _one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = 0) -> Tensor:
    check_one_type(on, off)
    is_hot = indices[..., None] == counting(one_size(depth))
    result = where(is_hot, scalar(on, "on_value"), scalar(off, "off_value"))
    return moveaxis(result, -1, checked_axis(axis, result.ndim))


def _with_diagonal(x: Tensor, diagonal: Tensor) -> Tensor:
    check_one_type(x, diagonal)
    if x.ndim < 2 or diagonal.ndim != x.ndim - 1:
        raise ModelError("it needs matrices, and a diagonal for each")
    rows, columns = x.sizes[-2:]
    spread = diagonal[..., None] if guards.is_at_most(rows, columns) else diagonal[..., None, :]
    return where(counting(rows)[:, None] == counting(columns), spread, x)


def _diagonal_matrix(diagonal: Tensor) -> Tensor:
    return _with_diagonal(
        Tensor(build.full(diagonal.sizes + diagonal.sizes[-1:], 0, diagonal.dtype)), diagonal
    )


CONVERTERS: dict[str, Converter] = {
    "BROADCAST_ARGS": lambda a, b: _listed(broadcast_shape([sizes_in(a), sizes_in(b)])),
    "FILL": lambda shape, value: broadcast_to(scalar(value, "the value"), size_numbers(sizes_in(shape))),
    "MATRIX_DIAG": _diagonal_matrix,
    "MATRIX_SET_DIAG": _with_diagonal,
    "ONE_HOT": _one_hot,
    "RANGE": _range,
    "RANK": lambda x: constant(np.array(x.ndim, INT64)),
    "SHAPE": lambda x: _listed(x.sizes),
}
