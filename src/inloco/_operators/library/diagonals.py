"""Reading, writing and summing diagonals."""

from __future__ import annotations

from typing import Any, Literal

from inloco._base import guards
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Integer, clamp, step
from inloco._graph import build, nodes
from inloco._operators.numpy_function import numpy_function
from inloco._operators.validation import check_rank
from inloco._operators.views import ravel
from inloco._tracing.number import as_position
from inloco._tracing.operands import as_tensor, some_axes
from inloco._tracing.tensor import Tensor


def _start_of(offset: Any) -> tuple[Integer, Integer]:
    """The row and the column at which a diagonal starts."""
    offset = as_position(offset)
    return (-offset, 0) if guards.is_less(offset, 0) else (0, offset)


@numpy_function(views=True)
def diagonal(a: Tensor, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    check_rank("the array", a, 2, None)
    starts = dict(zip(some_axes((axis1, axis2), a.ndim), _start_of(offset), strict=True))
    length = guards.least(*(a.sizes[axis] - start for axis, start in starts.items()))
    kept = [axis for axis in range(a.ndim) if axis not in starts]
    index = [
        nodes.axis(len(kept)) + starts[axis] if axis in starts else nodes.axis(kept.index(axis))
        for axis in range(a.ndim)
    ]
    shown = build.view(a.node, [*(a.sizes[axis] for axis in kept), length], index)
    return a.viewed(shown, refusal="it is a view of a diagonal")


@numpy_function("linalg.diagonal", views=True)
def last_diagonal(x: Tensor, /, *, offset: Any = 0) -> Tensor:
    return diagonal(x, offset, -2, -1)


@numpy_function()
def trace(
    a: Tensor, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Tensor:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@numpy_function("linalg.trace")
def last_trace(x: Tensor, /, *, offset: Any = 0, dtype: Any = None) -> Tensor:
    return trace(x, offset, -2, -1, dtype)


@numpy_function(views=True, order="C")
def diag(v: Tensor, k: Any = 0) -> Tensor:
    check_rank("the array", v, 1, 2)
    if v.ndim == 2:
        return diagonal(v, k)
    (top, left), (row, column), (length,) = _start_of(k), nodes.axes(2), v.sizes
    zeros = build.full([length + top + left] * 2, 0, v.dtype)
    if build.is_empty(v.sizes):
        return Tensor(zeros)
    distance = (column - left) - (row - top)
    by_rows = build.view(v.node, zeros.shape, [row if top == left == 0 else clamp(row - top, length)])
    return Tensor(build.choose(step(distance) * step(-distance), by_rows, zeros))


@numpy_function()
def fill_diagonal(a: Tensor, val: Any, wrap: Literal[False] = False) -> None:
    check_rank("the array", a, 2, None)
    if a.ndim > 2 and not all(guards.must_equal(a.sizes[0], size) for size in a.sizes):
        raise ShapeError(f"it needs a matrix or axes of one size, not shape {guards.spell(a.sizes)}")
    values, position = ravel(as_tensor(val, a.dtype)), nodes.axis(0)
    length, (count,) = guards.least(*a.sizes[:2]), values.sizes
    if count != 0:
        # Too few values are used again from the start.
        index = position if guards.is_at_most(length, count) else position % count
        target = a.viewed(build.view(a.node, [length], [position] * a.ndim))
        target.assign(Tensor(build.view(values.node, [length], [index])))
