"""Operators whose results have a size that depends on data."""

from __future__ import annotations

from typing import Any

import numpy as np

from inloco._artifact.checks import NO_ROOM
from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT64, INT64, UINT8
from inloco._base.errors import DTypeError, ShapeError
from inloco._base.symbolic import Integer, product, step
from inloco._graph import build, nodes
from inloco._operators import logic, reductions
from inloco._operators.arithmetic import maximum, minimum
from inloco._operators.definition import operator
from inloco._operators.formulas import formula, iota
from inloco._operators.indexing import as_positions, range_along, take
from inloco._operators.joining import stack
from inloco._operators.numpy_function import numpy_function
from inloco._operators.placing import placed, unravel
from inloco._operators.scan_loop import repeat
from inloco._operators.scans import cumsum
from inloco._operators.sorting import argsort, sort
from inloco._operators.types import ones_like
from inloco._operators.validation import as_flag
from inloco._operators.views import axis_or_flat, moveaxis, ravel
from inloco._tracing.counts import fail_if, fitted, may_equal
from inloco._tracing.number import as_position
from inloco._tracing.operands import as_tensor, stretch
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.selections import Counting, counted, select
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace

# An estimate of the most that `repeat` repeats an element, on average.
_REPEATS = 16


def coordinates(x: Tensor, counting: Counting = counted) -> list[Tensor]:
    """Of the elements that are not 0. A tensor of rank 0 is taken to have one axis."""
    return unravel(Tensor(select(x.node, counting).positions), x.sizes)


@operator
def nonzero(a: Tensor) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not 0, in row-major order."""
    if not a.ndim:
        raise ShapeError("it needs at least one axis")
    return tuple(coordinates(a))


@numpy_function()
def flatnonzero(a: Tensor) -> Tensor:
    return Tensor(select(a.node).positions)


@numpy_function(order="F")
def argwhere(a: Tensor) -> Tensor:
    found = coordinates(a)
    result: Tensor = stack(found, 1) if a.ndim else Tensor(nodes.Blank(INT64, (*found[0].sizes, 0), ()))
    return result


@numpy_function()
def count_nonzero(a: Tensor, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    return reductions.sum(as_tensor(a, BOOL), axis, keepdims=keepdims)


def compressed(x: Tensor, condition: Tensor, axis: int, counting: Counting = counted) -> Tensor:
    """`condition` has one axis, which is no longer than that of `x`."""
    part = range_along(x, axis, 0, condition.sizes[0])
    return Tensor(select(condition.node, counting).picked(part.node, axis))


@operator
def compress(condition: Tensor, a: Tensor, axis: int | None = None) -> Tensor:
    """The slices along `axis`, or the elements of the flattened `a`, for which `condition` is not 0."""
    if condition.ndim != 1:
        raise ShapeError(f"its condition must have one axis, not {condition.ndim}")
    a, axis = axis_or_flat(a, axis)
    if guards.is_always_at_most(condition.sizes[0], a.sizes[axis]):
        return compressed(a, condition, axis)
    return take(a, Tensor(select(condition.node).positions), axis)


@numpy_function()
def extract(condition: Tensor, arr: Tensor) -> Tensor:
    return compress(ravel(condition), arr)


def _where(*arguments: Any, **keywords: Any) -> Any:
    return (nonzero if len(arguments) == 1 and not keywords else _choose)(*arguments, **keywords)


_choose, OPERATORS["where"] = OPERATORS["where"], _where


class Runs:
    """The slices of `x` along an axis in sorted order, in which equal ones form runs."""

    def __init__(self, x: Tensor, axis: int, equal_nan: bool, counting: Counting = counted) -> None:
        self._size = x.sizes[axis]
        width = product(x.sizes[:axis] + x.sizes[axis + 1 :])
        rows = Tensor(build.reshape(moveaxis(x, axis, 0).node, (self._size, width)))
        # A model whose graph breaks at the count hands the order on.
        self._order = Tensor(current_trace().carried(_row_order(rows).node))
        self._is_new = _starts_run(take(rows, self._order, 0), equal_nan)
        self._starts = Tensor(select(self._is_new.node, counting, _least_runs(self._size)).positions)

    def firsts(self) -> Tensor:
        """Where each run's slice first stands in `x`."""
        return take(self._order, self._starts)

    def numbers(self) -> Tensor:
        """For each slice of `x`, the number of its run."""
        return placed(cumsum(self._is_new) - 1, self._order, self._size)

    def lengths(self) -> Tensor:
        return _lengths(self._starts, self._size)


def _row_order(rows: Tensor) -> Tensor:
    """Sorts by each column in turn, from the last. Sorting is stable, so the first decides in the end."""
    count, columns = rows.sizes
    if columns == 1:
        return argsort(rows[:, 0])

    def by_column(order: Tensor, column: Tensor) -> list[Tensor]:
        return [take(order, argsort(take(column, order)))]

    return repeat(columns, by_column, [iota([count])], [(rows.T, -1)])[0]


def _least_runs(size: Integer) -> int:
    return int(guards.is_always_at_most(1, size))


def _starts_run(rows: Tensor, equal_nan: bool) -> Tensor:
    row, column = nodes.axes(2)
    before = Tensor(build.view(rows.node, rows.sizes, (row - step(row - 1), column)))
    differs = rows != before
    if equal_nan and dtypes.is_float(rows.dtype):
        differs = differs & ~(logic.isnan(rows) & logic.isnan(before))
    return reductions.any(differs, 1) | formula(step(-row), rows.sizes[:1], BOOL)


def _lengths(starts: Tensor, size: Integer) -> Tensor:
    (count,), run = starts.sizes, nodes.axis(0)
    has_next = step(count - 2 - run)
    ends = build.choose(
        has_next, build.view(starts.node, [count], [run + has_next]), formula(size, [count]).node
    )
    return Tensor(ends) - starts


@operator
def unique(
    ar: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements, or slices along `axis`, always sorted. On request also where each first stands,
    which of them each one of `ar` is, and how often each occurs."""
    wanted = [
        as_flag(f"return_{name}", each)
        for name, each in (("index", return_index), ("inverse", return_inverse), ("counts", return_counts))
    ]
    x, along = axis_or_flat(ar, axis)
    # NumPy compares slices as records, in which no NaN equals another.
    equal_nan = as_flag("equal_nan", equal_nan) and x.ndim == 1
    if x.ndim == 1 and not any(wanted[:2]):
        ordered = sort(x)
        runs = select(_starts_run(ordered[:, None], equal_nan).node, low=_least_runs(x.sizes[0]))
        values = Tensor(runs.picked(ordered.node, 0))
        return (values, _lengths(Tensor(runs.positions), x.sizes[0])) if return_counts else values
    found = Runs(x, along, equal_nan)
    firsts, numbers = found.firsts(), found.numbers()
    further = (
        firsts,
        Tensor(build.reshape(numbers.node, ar.sizes)) if axis is None else numbers,
        found.lengths(),
    )
    values = take(x, firsts, along)
    return (
        (values, *(each for each, flag in zip(further, wanted, strict=True) if flag))
        if any(wanted)
        else values
    )


def _named(function: Any, results: Any) -> Any:
    """In the named tuple that NumPy's function gives."""
    return function(np.zeros(0))._make(results)


@numpy_function()
def unique_all(x: Tensor) -> Any:
    return _named(np.unique_all, unique(x, True, True, True, equal_nan=False))


@numpy_function()
def unique_counts(x: Tensor) -> Any:
    return _named(np.unique_counts, unique(x, return_counts=True, equal_nan=False))


@numpy_function(scalars=False)
def unique_inverse(x: Tensor) -> Any:
    return _named(np.unique_inverse, unique(x, return_inverse=True, equal_nan=False))


@numpy_function()
def unique_values(x: Tensor) -> Tensor:
    return unique(x, equal_nan=False)


def _naturals(name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    """As int64, and the greatest, or 0 if there is none. The run fails on a negative one."""
    if x.ndim != 1:
        raise ShapeError(f"{name} must have one axis, not shape {guards.spell(x.sizes)}")
    if dtypes.is_float(x.dtype) and not build.is_empty(x.sizes):
        raise DTypeError(f"{name} must be integers, not {x.dtype}")
    x = x if dtypes.is_integer(x.dtype) else as_tensor(x, UINT8)
    # Without its sign, a negative number is greater than all others.
    greatest = reductions.reduce("maximum", as_tensor(x, dtypes.unsigned_like(x.dtype)), 0, keepdims=False)
    if x.dtype.kind == "i":
        fail_if((as_tensor(greatest, x.dtype) < 0).node, f"{name} cannot be negative")
    return as_positions(x), as_positions(greatest)


def _length(wanted: Tensor, estimate: Integer, width: Integer = 1) -> Integer:
    """A size that nothing bounds, of slices with `width` elements. As a float, it cannot overflow.

    Memory is laid out before a run. One that has too little fails, and says how much it would have needed.
    """
    limit = estimate + current_trace().spare // width
    fits = wanted <= formula(limit)
    needed = (wanted - formula(estimate)) * formula(width)
    fail_if(as_tensor(logic.where(fits, 0, minimum(needed, 2.0**56)), INT64).node, NO_ROOM)
    return counted(as_tensor(logic.where(fits, wanted, 0), INT64).node, limit)


def _sums(values: Tensor, places: Tensor, length: Integer) -> Tensor:
    """The values added up at their places. One that is `length` stands for none."""
    return range_along(placed(values, places, length + 1, "add"), 0, 0, length)


@numpy_function()
def bincount(x: Tensor, /, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    (places, greatest), least = _naturals("its elements", x), as_position(minlength)
    if not guards.is_always_at_most(0, least):
        raise ShapeError("minlength cannot be negative")
    if weights is not None and not (weights.ndim == 1 and may_equal(*weights.sizes, *x.sizes)):
        raise ShapeError(f"weights of shape {guards.spell(weights.sizes)} do not fit {guards.spell(x.sizes)}")
    further = as_tensor(greatest, FLOAT64) + formula(step(x.sizes[0] - 1) - least)
    length = least + _length(maximum(further, 0), x.sizes[0])
    terms = (
        ones_like(places)
        if weights is None
        else as_tensor(Tensor(fitted(weights.node, 0, x.sizes[0])), FLOAT64)
    )
    return _sums(terms, places, length)


def repeated(x: Tensor, repeats: Tensor, axis: int) -> Tensor:
    """Each slice along `axis` as often as `repeats` says."""
    size, others = x.sizes[axis], x.sizes[:axis] + x.sizes[axis + 1 :]
    times = Tensor(stretch(_naturals("repeats", repeats[None] if repeats.ndim == 0 else repeats)[0], (size,)))
    width = product(each for each in others if each != 0 and not guards.has_counts(each))
    length = _length(reductions.sum(times, dtype=FLOAT64), _REPEATS * size, width)
    return take(x, cumsum(_sums(ones_like(times), cumsum(times), length)), axis)
