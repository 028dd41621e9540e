"""Reductions, scans and normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable

from inloco._base import dtypes, guards
from inloco._base.errors import ModelError
from inloco._base.symbolic import product
from inloco._models.arguments import Converter, checked_axis, size_numbers
from inloco._operators import arithmetic, normalisations, reductions
from inloco._operators.channel_norms import local_response_norm
from inloco._operators.formulas import formula
from inloco._operators.scans import directed_scan
from inloco._operators.sorting import top_k
from inloco._operators.views import moveaxis
from inloco._tflite.converters.layers import check_rank
from inloco._tflite.converters.settings import fixed_integers, one_integer, one_size
from inloco._tracing.tensor import Tensor

_LEAST_NORM = 1e-6


def _reduction(function: Callable[..., Tensor]) -> Converter:
    def convert(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
        along = sorted({checked_axis(axis, x.ndim) for axis in fixed_integers(axes)}) if x.ndim else []
        return function(x, along, keepdims=bool(keep_dims))

    return convert


def _mean(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if dtypes.is_float(x.dtype):
        return reductions.mean(x, axes, keepdims=keepdims)
    count = formula(product([x.sizes[axis] for axis in axes]))
    return arithmetic.truncate_divide(reductions.sum(x, axes, dtypes.INT64, keepdims=keepdims), count)


def _cumsum(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return directed_scan("add", x, checked_axis(one_integer(axis), x.ndim), exclusive, reverse)


def _softmax(x: Tensor, *, beta: float) -> Tensor:
    if not math.isfinite(beta):
        raise ModelError(f"its beta must be finite, not {beta}")
    # With the peak taken off first, a large factor cannot make it infinite.
    x = x - reductions.max(x, -1, keepdims=True) if beta > 1 and 0 not in x.sizes else x
    return normalisations.softmax(x if beta == 1 else x * beta)


def _unit_length(x: Tensor) -> Tensor:
    return x / arithmetic.maximum(arithmetic.sqrt(reductions.sum(x * x, -1, keepdims=True)), _LEAST_NORM)


def _local_response(x: Tensor, *, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    check_rank(4, input=x)
    if radius < 0:
        raise ModelError(f"its radius cannot be negative, and is {radius}")
    size = 2 * min(radius, guards.specialise(x.sizes[3])) + 1
    return moveaxis(local_response_norm(moveaxis(x, -1, 1), size, alpha * size, beta, bias), 1, -1)


CONVERTERS: dict[str, Converter] = {
    "ARG_MAX": lambda x, axis: reductions.argmax(x, checked_axis(one_integer(axis), x.ndim)),
    "ARG_MIN": lambda x, axis: reductions.argmin(x, checked_axis(one_integer(axis), x.ndim)),
    "CUMSUM": _cumsum,
    "L2_NORMALIZATION": _unit_length,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "LOG_SOFTMAX": lambda x: normalisations.log_softmax(x),
    "MEAN": _reduction(_mean),
    "REDUCE_ALL": _reduction(reductions.all),
    "REDUCE_ANY": _reduction(reductions.any),
    "REDUCE_MAX": _reduction(reductions.max),
    "REDUCE_MIN": _reduction(reductions.min),
    "REDUCE_PROD": _reduction(reductions.prod),
    "SOFTMAX": _softmax,
    "SUM": _reduction(reductions.sum),
    "TOPK_V2": lambda x, k: top_k(x, *size_numbers([one_size(k)])),
}
ON_STORED = frozenset({"ARG_MAX", "ARG_MIN", "TOPK_V2"})
