"""NumPy's search in a sorted array, and its test for membership."""

from __future__ import annotations

from typing import Any, Literal

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, INT64, UINT8, UINT64
from inloco._base.errors import DTypeError, ShapeError
from inloco._base.symbolic import product, step
from inloco._graph import build
from inloco._graph.sequences import Search
from inloco._operators.arithmetic import maximum, minimum
from inloco._operators.control_flow import cond
from inloco._operators.formulas import formula
from inloco._operators.indexing import take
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
# As in NumPy, a table of flags may have this many bytes for each element that is given.
_TABLE_BYTES = 6


def _in_front(entries: Tensor, values: Tensor) -> Tensor:
    """`entries` along an axis before those of `values`."""
    return Tensor(build.reshape(entries.node, [*entries.sizes, *[1] * values.ndim]))


def _readable(entries: Tensor) -> Tensor:
    """If data can leave none, with a further one, so that a look at position 0 never fails."""
    return pad(entries, (0, 1)) if build.may_be_zero(entries.sizes[0]) else entries


def _places(entries: Tensor, values: Tensor, side: str) -> Tensor:
    if build.is_empty((*entries.sizes, *values.sizes)):
        return zeros_like(values, INT64)
    dtype = UINT8 if values.dtype == BOOL else dtypes.widened(values.dtype)
    operands = tuple(as_tensor(each, dtype).node for each in (entries, values))
    return Tensor(Search(INT64, values.sizes, operands, side))


@numpy_function(order="C")
def searchsorted(a: Tensor, v: Tensor, side: str = "left", sorter: Tensor | None = None) -> Tensor:
    check_choice("side", side, ("left", "right"))
    if a.ndim != 1:
        raise ShapeError(f"it searches an array with one axis, not of shape {guards.spell(a.sizes)}")
    check_shape("sorter", sorter, a.sizes)
    dtype = type_of([a, v])
    return _places(as_tensor(a if sorter is None else take(a, sorter), dtype), as_tensor(v, dtype), side)


def _is_found(values: Tensor, entries: Tensor) -> Tensor:
    ordered = sort(entries)
    is_equal = take(_readable(ordered), maximum(_places(ordered, values, "right") - 1, 0)) == values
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
