"""NumPy's search in a sorted array, and its test for membership."""

from __future__ import annotations

from typing import Any, Literal

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, INT32, INT64, UINT64
from inloco._base.errors import DTypeError, ShapeError
from inloco._base.symbolic import Integer, ceiling_divide, product, step
from inloco._graph import build
from inloco._operators.arithmetic import minimum
from inloco._operators.control_flow import cond
from inloco._operators.formulas import formula
from inloco._operators.indexing import take
from inloco._operators.logic import isnan, where
from inloco._operators.numpy_function import numpy_function
from inloco._operators.padding import pad
from inloco._operators.reductions import reduce
from inloco._operators.scattering import scatter
from inloco._operators.sorting import sort
from inloco._operators.types import ones_like, zeros_like
from inloco._operators.validation import as_flag, check_choice, check_shape
from inloco._operators.views import ravel
from inloco._tracing.operands import as_tensor, type_of
from inloco._tracing.tensor import Tensor

# Up to this many entries, comparing with all of them in vectors beats looking some up lane by lane.
_FEW = 64
# Sizes share a trace if the steps of their searches differ by less than this.
_STEPS_PER_GUARD = 3
# As in NumPy, a table of flags may have this many bytes for each element that is given.
_TABLE_BYTES = 6


def _halvings(size: Integer) -> int:
    """Enough to bring `size` down to 1."""
    if isinstance(size, int):
        return (size - 1).bit_length()
    return next(
        count for count in range(0, 64, _STEPS_PER_GUARD) if guards.is_always_at_most(size, 1 << count)
    )


def _precedes(entry: Tensor, value: Tensor, side: str) -> Tensor:
    """NaN sorts last."""
    if not dtypes.is_float(entry.dtype):
        return entry < value if side == "left" else entry <= value
    return ~(entry >= value) & ~isnan(entry) if side == "left" else (entry <= value) | isnan(value)


def _in_front(entries: Tensor, values: Tensor) -> Tensor:
    """`entries` along an axis before those of `values`."""
    return Tensor(build.reshape(entries.node, [*entries.sizes, *[1] * values.ndim]))


def _readable(entries: Tensor) -> Tensor:
    """If data can leave none, with a further one, so that a look at position 0 never fails."""
    return pad(entries, (0, 1)) if build.may_be_zero(entries.sizes[0]) else entries


def _bisect(entries: Tensor, values: Tensor, side: str) -> Tensor:
    """The last entry that precedes each value, or else the first. All take the same steps, with no branch."""
    (size,), table, low = entries.sizes, _readable(entries), zeros_like(values, INT64)
    for count in range(_halvings(size)):
        middle = low + formula(ceiling_divide(size, 1 << count) // 2)
        low = where(_precedes(take(table, middle), values, side), middle, low)
    return low


@numpy_function(order="C")
def searchsorted(a: Tensor, v: Tensor, side: str = "left", sorter: Tensor | None = None) -> Tensor:
    check_choice("side", side, ("left", "right"))
    if a.ndim != 1:
        raise ShapeError(f"it searches an array with one axis, not of shape {guards.spell(a.sizes)}")
    check_shape("sorter", sorter, a.sizes)
    dtype, (size,) = type_of([a, v]), a.sizes
    entries, values = as_tensor(a if sorter is None else take(a, sorter), dtype), as_tensor(v, dtype)
    if guards.is_always_at_most(size, _FEW):
        before = _precedes(_in_front(entries, values), values, side)
        return as_tensor(reduce("add", as_tensor(before, INT32), 0, keepdims=False), INT64)
    low = _bisect(entries, values, side)
    return minimum(low + _precedes(take(_readable(entries), low), values, side), formula(size))


def _is_found(values: Tensor, entries: Tensor) -> Tensor:
    ordered = sort(entries)
    is_equal = take(_readable(ordered), _bisect(ordered, values, "right")) == values
    return is_equal & formula(step(entries.sizes[0] - 1), dtype=BOOL)


def _is_among_integers(values: Tensor, entries: Tensor) -> Tensor:
    """By a table of flags, if the entries lie close enough together."""
    size = _TABLE_BYTES * (product(values.sizes) + entries.sizes[0]) + 1
    least, greatest = (reduce(each, entries, 0, keepdims=False) for each in ("minimum", "maximum"))
    outside = formula(size - 1, dtype=UINT64)

    def place(x: Tensor) -> Tensor:
        return as_tensor(minimum(as_tensor(x, UINT64) - as_tensor(least, UINT64), outside), INT64)

    def looked_up() -> list[Tensor]:
        clear = Tensor(build.full([size], False, BOOL))
        return [take(scatter(clear, [place(entries).node], ones_like(entries, BOOL)), place(values))]

    fits = place(greatest) < formula(size - 1)
    return cond(fits, looked_up, lambda: [_is_found(values, entries)])[0]


@numpy_function(scalars=False)
def isin(
    element: Tensor,
    test_elements: Tensor,
    assume_unique: Any = False,
    invert: Any = False,
    *,
    kind: Literal[None, "sort", "table"] = None,
) -> Tensor:
    entries, dtype = ravel(test_elements), type_of([element, test_elements])
    is_exact = not (dtypes.is_float(element.dtype) or dtypes.is_float(entries.dtype))
    if kind == "table" and not is_exact:
        raise DTypeError(f"kind='table' takes integers and bools, not {dtype}")
    if guards.is_always_at_most(entries.sizes[0], _FEW):
        found = reduce("maximum", _in_front(entries, element) == element, 0, keepdims=False)
    elif not is_exact:
        found = _is_found(as_tensor(element, dtype), as_tensor(entries, dtype))
    elif dtypes.is_float(dtype):
        # No type holds both int64 and uint64. They can agree only where the top bit is clear.
        values = as_tensor(element, INT64)
        found = _is_among_integers(values, as_tensor(entries, INT64)) & (values >= 0)
    else:
        wide = UINT64 if dtype == UINT64 else INT64
        found = _is_among_integers(as_tensor(element, wide), as_tensor(entries, wide))
    return ~found if as_flag("invert", invert) else found
