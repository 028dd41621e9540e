"""The ufuncs' methods `reduce`, `accumulate`, `outer` and `at`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, INT64, DType
from inloco._base.errors import ArgumentError, DTypeError, ShapeError
from inloco._base.symbolic import product
from inloco._graph import build, nodes
from inloco._graph.elements import identity_of
from inloco._operators import logic, reductions
from inloco._operators.formulas import flat_positions
from inloco._operators.indexing import take
from inloco._operators.numpy_function import numpy_function
from inloco._operators.scans import cumprod, cumsum, scan
from inloco._operators.scattering import scatter
from inloco._operators.validation import as_flag, as_mask, require, require_trace
from inloco._operators.views import ravel, squeeze
from inloco._tracing.operands import (
    Operand,
    as_tensor,
    check_same_kind,
    float_type,
    one_axis,
    some_axes,
    stretch,
    total_type,
    type_of,
)
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import operating

# The ufuncs that can reduce and accumulate, with the primitives' operations.
_OPERATIONS = {
    **{name: name for name in ("add", "multiply", "maximum", "minimum", "logaddexp")},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **dict.fromkeys(("fmax", "logical_or"), "maximum"),
    **dict.fromkeys(("fmin", "logical_and"), "minimum"),
    "logical_xor": "xor",
}
_SCATTERS = {"add": "add", "subtract": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}
# An array with this many elements for each visit is not worth a pass over all of them.
_SPARSE = 16
_Totals = Callable[[str, Tensor], Tensor]


def _total_type(name: str, x: Tensor, given: Any) -> DType:
    dtype = x.dtype if given is None else dtypes.as_dtype(given)
    if name.startswith("logical") and given is None:
        return BOOL
    if name == "logaddexp" and given is None:
        return float_type(dtype)
    if name in ("add", "multiply"):
        return total_type(x.dtype, given)
    is_float = dtypes.is_float(dtype)
    if {"logical": dtype != BOOL, "logaddexp": not is_float, "bitwise": is_float}.get(name.split("_")[0]):
        raise DTypeError(f"it cannot compute in {dtype}")
    return dtype


def _folded(name: str, x: Tensor, totals: _Totals, if_no_number: Callable[[], Tensor]) -> Tensor:
    """`fmax` and `fmin` skip NaN, but pass one on where they have nothing else."""
    operation = _OPERATIONS[name]
    if name not in ("fmax", "fmin") or not dtypes.is_float(x.dtype):
        return totals(operation, x)
    is_number = x == x
    skipping = totals(operation, logic.where(is_number, x, identity_of(operation, x.dtype)))
    return logic.where(totals("maximum", is_number), skipping, if_no_number())


def _first(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = take(x, [0], axis)
    return x


def _reduced(axes: list[int], needs_elements: bool, operation: str, x: Tensor) -> Tensor:
    """With the axes kept."""
    if needs_elements:
        return (reductions.max if operation == "maximum" else reductions.min)(x, axes, keepdims=True)
    if operation == "logaddexp":
        return reductions.logsumexp(x, axes, keepdims=True)
    if operation in ("add", "multiply"):
        return (reductions.sum if operation == "add" else reductions.prod)(x, axes, x.dtype, keepdims=True)
    return reductions.reduce(operation, x, axes)


def reduce(
    name: str,
    array: Tensor,
    axis: Any = 0,
    dtype: Any = None,
    out: None = None,
    keepdims: Any = False,
    initial: Operand | None = None,
    where: Any = True,
) -> Tensor:
    x = as_tensor(array, _total_type(name, array, dtype))
    axes = [] if not x.ndim and axis in (0, -1) else some_axes(axis, x.ndim)
    start = None if initial is None else as_tensor(initial, x.dtype)
    has_identity = vars(np)[name].identity is not None
    if start is not None and start.ndim:
        raise ShapeError(f"initial must be one value, not of shape {guards.spell(start.sizes)}")
    if where is not True:
        if start is None and not has_identity:
            raise ArgumentError("it has no value for no elements, so where= needs initial=")
        neutral = as_tensor(identity_of(_OPERATIONS[name], x.dtype), x.dtype) if has_identity else start
        x = logic.where(Tensor(stretch(as_mask(where), x.sizes)), x, neutral)
    totals = partial(_reduced, axes, start is None and not has_identity)
    result = _folded(name, x, totals, lambda: _first(x, axes) if start is None else start)
    result = result if start is None else OPERATORS[name](start, result)
    return result if as_flag("keepdims", keepdims) else squeeze(result, axes).detached()


def accumulate(name: str, array: Tensor, axis: int = 0, dtype: Any = None, out: None = None) -> Tensor:
    x, along = as_tensor(array, _total_type(name, array, dtype)), one_axis(axis, array.ndim)
    if name in ("add", "multiply"):
        return (cumsum if name == "add" else cumprod)(x, along, x.dtype)
    return _folded(name, x, lambda operation, x: scan(operation, x, along), lambda: x)


def _outer(name: str, a: Any, b: Any, /, **keywords: Any) -> Any:
    with operating(name):
        require_trace()
        left, right = as_tensor(a), as_tensor(b)
    return OPERATORS[name](left[(..., *[None] * right.ndim)], right, **keywords)


def _at(name: str, a: Tensor, indices: Any, b: Operand, /) -> None:
    entries = indices if isinstance(indices, tuple) else (indices,)
    dtype = type_of([a, b])
    check_same_kind(dtype, a.dtype)
    if not any(isinstance(each, list | tuple) or getattr(each, "ndim", 0) for each in entries):
        # No element is named twice.
        a[indices] = OPERATORS[name](a[indices], b)
        return
    places = flat_positions(a.sizes)[indices]
    values = Tensor(stretch(as_tensor(b, dtype), places.sizes))
    values = -values if name == "subtract" else values
    if name in ("maximum", "minimum") and dtypes.is_integer(dtype) and dtype != a.dtype:
        # NumPy would wrap it round before it meets the next.
        low, high = dtypes.integer_range(a.dtype)
        require(values <= high if name == "maximum" else values >= low, f"a value does not fit {a.dtype}")
    if guards.is_always_at_most(product(a.sizes), _SPARSE * product(places.sizes)):
        totals = scatter(ravel(as_tensor(a, dtype)), [places.node], values, _SCATTERS[name])
        a.assign(Tensor(build.reshape(as_tensor(totals, a.dtype).node, a.sizes)))
    elif not build.is_empty(places.sizes):
        # Most of `a` is left alone. The visits to one element meet in the place of the last of them.
        visits = nodes.Blank(INT64, (product(a.sizes),), ())
        numbers, index = flat_positions(places.sizes).node, [nodes.axis(places.ndim)]
        last = take(Tensor(build.update(visits, numbers, index, [places.node], visits.shape)), places)
        totals = scatter(ravel(as_tensor(a[indices], dtype)), [last.node], values, _SCATTERS[name])
        a[indices] = take(totals, last)


def register() -> None:
    for name in _OPERATIONS:
        numpy_function(f"{name}.reduce")(partial(reduce, name))
        numpy_function(f"{name}.accumulate")(partial(accumulate, name))
    for name in _SCATTERS:
        numpy_function(f"{name}.at")(partial(_at, name))
    for name, ufunc in vars(np).items():
        if name in OPERATORS and isinstance(ufunc, np.ufunc) and ufunc.nin == 2 and not ufunc.signature:
            OPERATORS[f"{name}.outer"] = partial(_outer, name)
