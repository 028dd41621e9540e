"""The array API standard's ways to rearrange a tensor, as NumPy has them. Most are index arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from inloco._base import guards
from inloco._base.errors import ArgumentError, ShapeError
from inloco._base.symbolic import Shape, step
from inloco._graph import build, nodes
from inloco._operators.formulas import diagonals, formula, iota
from inloco._operators.indexing import as_positions, take
from inloco._operators.logic import where
from inloco._operators.numpy_function import numpy_function
from inloco._operators.selecting import repeated
from inloco._operators.types import zeros_like
from inloco._operators.validation import as_flag, check_choice
from inloco._operators.views import axis_or_flat, expand_dims, moveaxis, ravel, reshape, swapaxes
from inloco._tracing.number import as_int, as_position, as_size
from inloco._tracing.operands import as_sequence, broadcast_shape, one_axis, stretch
from inloco._tracing.tensor import Tensor


@numpy_function("matrix_transpose", "linalg.matrix_transpose", views=True)
def matrix_transpose(x: Tensor, /) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"it needs at least 2 axes, not shape {guards.spell(x.sizes)}")
    return swapaxes(x, -1, -2)


@numpy_function(views=True)
def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(moveaxis(x, one_axis(axis, x.ndim), 0))


@numpy_function(views=True, scalars=False)
def broadcast_arrays(*args: Tensor, subok: Any = False) -> tuple[Tensor, ...]:
    shape = broadcast_shape([each.sizes for each in args])
    return tuple(each if each.sizes == shape else _broadcast(each, shape) for each in args)


def _broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x.mapped(lambda part: part.viewed(stretch(part, shape), refusal="it is a broadcast view"))


@numpy_function(views=True)
def meshgrid(*xi: Tensor, copy: Any = True, sparse: Any = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    check_choice("indexing", indexing, ("xy", "ij"))
    places = list(range(len(xi)))
    if indexing == "xy":
        places[:2] = reversed(places[:2])
    grids = [
        reshape(each, [-1 if axis == place else 1 for axis in range(len(xi))])
        for each, place in zip(xi, places, strict=True)
    ]
    if grids and not as_flag("sparse", sparse):
        grids = list(broadcast_arrays(*grids))
    return tuple(each.detached() for each in grids) if as_flag("copy", copy) else tuple(grids)


def _rolled(x: Tensor, axis: int, shift: Any) -> Tensor:
    size = x.sizes[axis]
    period = size + step(-size)
    if isinstance(shift, Tensor):
        return take(x, iota([size]) - as_positions(shift) % formula(period), axis)
    amount = as_position(shift)
    # A short shift needs no division, and its two runs are known when compiling.
    if isinstance(amount, int) and guards.is_always_at_most(abs(amount), size):
        amount = amount if amount >= 0 else amount + size
    else:
        amount = amount % period
    index = list(nodes.axes(x.ndim))
    index[axis] += size * step(amount - 1 - index[axis]) - amount
    return Tensor(build.view(x.node, x.sizes, index))


@numpy_function(scalars=False)
def roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return Tensor(build.reshape(roll(ravel(a), shift, 0).node, a.sizes))
    shifts, axes = as_sequence(shift), [one_axis(each, a.ndim) for each in as_sequence(axis)]
    count = len(axes) if len(shifts) == 1 else len(shifts)
    if len(axes) not in (1, count) or any(getattr(each, "ndim", 0) for each in shifts):
        raise ShapeError(f"it takes one shift, or one for each of the {len(axes)} axes")
    for number in range(0 if build.is_empty(a.sizes) else count):
        a = _rolled(a, axes[number % len(axes)], shifts[number % len(shifts)])
    return a


@numpy_function(order="C")
def repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    a, axis = axis_or_flat(a, axis, takes_scalars=True)
    counts = repeats if isinstance(repeats, Tensor) else as_sequence(repeats)
    if isinstance(counts, Tensor):
        return repeated(a, counts, axis)
    if any(guards.is_less(as_size(each), 0) for each in counts):
        raise ArgumentError("repeats cannot be negative")
    before, size, after = a.sizes[:axis], a.sizes[axis], a.sizes[axis + 1 :]
    if len(counts) == 1:
        count = as_size(counts[0])
        copies = _broadcast(expand_dims(a, axis + 1), build.settle([*before, size, count, *after]))
        return copies.reshaped([*before, size * count, *after])
    if not guards.must_equal(size, len(counts)):
        raise ShapeError(f"{len(counts)} repeats do not fit axis {axis} of shape {guards.spell(a.sizes)}")
    return take(a, np.repeat(np.arange(len(counts)), list(map(as_int, counts))), axis)


def _triangle(m: Tensor, k: Any, way: int) -> Tensor:
    """`way` is 1 for the upper one and -1 for the lower. A vector stands for a square of such rows."""
    if not m.ndim:
        raise ShapeError("it needs at least one axis")
    m = Tensor(stretch(m, m.sizes * 2)) if m.ndim == 1 else m
    row, column = nodes.axes(m.ndim)[-2:]
    if isinstance(k, Tensor):
        return where(diagonals(m.sizes) * way >= as_positions(k) * way, m, zeros_like(m))
    return Tensor(build.choose(step((column - row - as_position(k)) * way), m.node, zeros_like(m).node))


@numpy_function()
def tril(m: Tensor, k: Any = 0) -> Tensor:
    return _triangle(m, k, -1)


@numpy_function()
def triu(m: Tensor, k: Any = 0) -> Tensor:
    return _triangle(m, k, 1)
