"""Reductions, scans and sorts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from inloco._base.dtypes import FLOAT32, FLOAT64, DType
from inloco._base.errors import UnsupportedError
from inloco._operators import arithmetic, logic, reductions, sorting
from inloco._operators.formulas import iota
from inloco._operators.indexing import take_along_axis
from inloco._operators.scans import scan
from inloco._torch.aten.promotion import axes_of, computed, converted, with_axis
from inloco._tracing.operands import as_tensor, widened
from inloco._tracing.tensor import Tensor


def _accumulating(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any, result_type: DType) -> Any:
        return function(converted(x, result_type), axes_of(x, dim), result_type, keepdims=keepdim)

    return convert


def mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any, result_type: DType) -> Any:
    return reductions.mean(x, axes_of(x, dim), result_type, keepdims=keepdim)


def _over_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: function(x, axes_of(x, dim), keepdims=keepdim)


def _logical(function: Callable[..., Any]) -> Callable[..., Any]:
    """Here alone an empty list means no axes."""
    return lambda x, dim=None, keepdim=False: function(
        x, dim if dim == [] else axes_of(x, dim), keepdims=keepdim
    )


def position(operation: str, x: Tensor, dim: int | None, keepdim: bool) -> Any:
    return reductions.position_of_extreme(operation, x, axes_of(x, dim), keepdim)


def extreme(operation: str, x: Tensor, dim: int, keepdim: bool) -> Any:
    return reductions.reduce(operation, x, axes_of(x, dim), keepdim), position(operation, x, dim, keepdim)


def variance(x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Any:
    """With the mean."""
    x, axes, ddof = widened(x), axes_of(x, dim), 1 if correction is None else correction
    return reductions.var(x, axes, ddof=ddof, keepdims=keepdim), reductions.mean(x, axes, keepdims=keepdim)


def deviation(x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Any:
    """With the mean. A variance may overflow a 16-bit float where its root does not."""
    squared, centre = variance(x, dim, correction, keepdim)
    return arithmetic.sqrt(squared), centre


def _without_mean(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim, correction, keepdim: function(x, dim, correction, keepdim)[0]


def vector_norm(x: Tensor, order: Any, dim: Any, keepdim: bool, dtype: Any, result_type: DType) -> Any:
    if not isinstance(order, int | float):
        raise UnsupportedError("its order is known only at run time")
    x = computed(x, result_type)
    reduce = partial(reductions.reduce, axis=axes_of(x, dim), keepdims=keepdim)
    if math.isinf(order):
        return reduce("maximum" if order > 0 else "minimum", abs(x))
    if order == 0:
        return reduce("add", as_tensor(x != 0, x.dtype))
    return arithmetic.power(reduce("add", arithmetic.power(x if order == 2 else abs(x), order)), 1 / order)


def _scanned(operation: str, x: Tensor, dim: int) -> Tensor:
    rows = with_axis(x)
    return scan(operation, rows, dim % rows.ndim).reshaped(x.sizes)


def running_total(operation: str, x: Tensor, dim: int, *, result_type: DType, dtype: Any = None) -> Any:
    """Eager PyTorch keeps a total of float32 in float64."""
    x = converted(x, result_type)
    return _scanned(operation, as_tensor(x, FLOAT64) if result_type == FLOAT32 else x, dim)


def running_extreme(operation: str, x: Tensor, dim: int) -> Any:
    """Of equals, and of NaNs, the last gives the position."""
    values = _scanned(operation, x, dim)
    places = iota(x.sizes, dim % x.ndim) if x.ndim else 0
    return values, _scanned("maximum", logic.where((x == values) | logic.isnan(x), places, 0), dim)


def sort(x: Tensor, dim: int, descending: bool, wanted: list[bool], stable: Any = None) -> Any:
    rows = with_axis(x)
    if not wanted[1]:
        return sorting.sort(rows, dim, descending=descending).reshaped(x.sizes), None
    places = sorting.argsort(rows, dim, descending=descending)
    return take_along_axis(rows, places, dim).reshaped(x.sizes), places.reshaped(x.sizes)


def top_k(x: Tensor, k: Any, dim: int, largest: bool, is_sorted: bool) -> Any:
    return sorting.top_k(x, k, dim, largest) if x.ndim else (x, 0)


CONVERTERS: dict[str, Callable[..., Any]] = {
    "sum.dim_IntList": _accumulating(reductions.sum),
    **dict.fromkeys(("prod", "prod.dim_int"), _accumulating(reductions.prod)),
    **dict.fromkeys(("mean", "mean.dim"), mean),
    **dict.fromkeys(("max", "amax"), _over_axes(reductions.max)),
    **dict.fromkeys(("min", "amin"), _over_axes(reductions.min)),
    **dict.fromkeys(("any", "any.dim", "any.dims"), _logical(reductions.any)),
    **dict.fromkeys(("all", "all.dim", "all.dims"), _logical(reductions.all)),
    "argmax": partial(position, "maximum"),
    "argmin": partial(position, "minimum"),
    "max.dim": partial(extreme, "maximum"),
    "min.dim": partial(extreme, "minimum"),
    "var.correction": _without_mean(variance),
    "std.correction": _without_mean(deviation),
    "var_mean.correction": variance,
    "std_mean.correction": deviation,
    "linalg_vector_norm": vector_norm,
    "logsumexp": lambda x, dim, keepdim, result_type: reductions.logsumexp(
        converted(x, result_type), axes_of(x, dim), keepdims=keepdim
    ),
    "cumsum": partial(running_total, "add"),
    "cumprod": partial(running_total, "multiply"),
    "logcumsumexp": partial(running_total, "logaddexp"),
    "cummax": partial(running_extreme, "maximum"),
    "cummin": partial(running_extreme, "minimum"),
    **dict.fromkeys(("sort", "sort.stable"), sort),
    "topk": top_k,
}
