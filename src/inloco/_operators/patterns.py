"""Tensors whose elements follow from their positions."""

from __future__ import annotations

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT64, UINT64, DType
from inloco._base.symbolic import Shape, dot, packed_strides
from inloco._graph import build, nodes
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor


def filled(shape: Shape, value: float, dtype: DType) -> Tensor:
    return Tensor(build.full(shape, value, dtype))


def counting(shape: Shape) -> Tensor:
    """Each element's row-major position."""
    return Tensor(build.formula(shape, dot(nodes.axes(len(shape)), packed_strides(shape))))


def positions_along(shape: Shape, axis: int) -> Tensor:
    return Tensor(build.formula(shape, nodes.axis(axis)))


def progression(shape: Shape, start: float, step: float, dtype: DType) -> Tensor:
    """`start + position * step` in row-major order. Floats gather no error, and integers wrap."""
    if dtypes.is_float(dtype):
        positions = as_tensor(counting(shape), FLOAT64)
    else:
        positions, start, step = as_tensor(counting(shape), UINT64), start % 2**64, step % 2**64
    return as_tensor(positions * step + start, dtype)


def band(shape: Shape, low: int, high: int) -> Tensor:
    """True on the diagonals from `low` up to `high` of the last two axes. Upper ones are positive."""
    row, column = nodes.axes(len(shape))[-2:]
    diagonal = Tensor(build.formula(shape, column - row))
    return (diagonal >= low) & (diagonal < high)
