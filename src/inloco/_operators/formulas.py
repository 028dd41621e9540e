"""Tensors whose elements follow from sizes and positions. They take no memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from inloco._base.dtypes import INT64, DType
from inloco._base.symbolic import Integer, Shape, ceiling_divide, dot, packed_strides
from inloco._graph import build, nodes
from inloco._operators.joining import concatenate
from inloco._tracing.operands import as_tensor, constant
from inloco._tracing.tensor import Tensor


def formula(value: Integer, shape: Sequence[Integer] = (), dtype: DType = INT64) -> Tensor:
    """A size, or an expression of each element's position in `shape`."""
    return as_tensor(Tensor(build.formula(shape, value)), dtype)


def iota(shape: Sequence[Integer], axis: int = 0, dtype: DType = INT64) -> Tensor:
    """Each element's position along `axis`."""
    return formula(nodes.axis(axis), shape, dtype)


def flat_positions(shape: Shape, axes: Iterable[int] | None = None) -> Tensor:
    """Each element's row-major position within the given axes, by default all."""
    axes = range(len(shape)) if axes is None else sorted(axes)
    strides = packed_strides(tuple(shape[number] for number in axes))
    return formula(dot(map(nodes.axis, axes), strides), shape)


def diagonals(shape: Shape) -> Tensor:
    """Which diagonal of the last two axes each element lies on. Upper ones are positive."""
    row, column = nodes.axes(len(shape))[-2:]
    return formula(column - row, shape)


def integer_range(start: Integer, stop: Integer, step: int) -> Tensor:
    count = ceiling_divide(stop - start if step > 0 else start - stop, abs(step))
    return formula(start + nodes.axis(0) * step, [count])


def size_vector(sizes: Shape) -> Tensor:
    if all(isinstance(size, int) for size in sizes):
        return constant(np.array(sizes, INT64))
    result: Tensor = concatenate([formula(size, [1]) for size in sizes])
    return result
