"""NumPy's `pad`, which has more modes than ours: borders that are computed, an axis at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.errors import ArgumentError
from inloco._base.symbolic import Integer, with_entry
from inloco._graph import build
from inloco._operators import padding, reductions
from inloco._operators.arithmetic import floor, rint
from inloco._operators.formulas import formula, iota
from inloco._operators.indexing import range_along
from inloco._operators.joining import concatenate
from inloco._operators.logic import where
from inloco._operators.types import copy
from inloco._operators.validation import check_choice, check_not_empty
from inloco._operators.views import flip
from inloco._tracing.operands import as_inexact, as_tensor, stretch, type_of
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor

_STATISTICS: dict[str, Callable[..., Tensor]] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
    "median": lambda *arguments, **keywords: OPERATORS["median"](*arguments, **keywords),
}
_KEYWORDS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("edge", "reflect", "symmetric", "wrap", "empty")),
    **dict.fromkeys(_STATISTICS, "stat_length"),
}


def _statistic(x: Tensor, axis: int, mode: str, length: Integer) -> Tensor:
    """Of the first elements along the axis."""
    if guards.is_less(length, 0):
        raise ArgumentError("stat_length cannot be negative")
    value = _STATISTICS[mode](
        range_along(x, axis, 0, guards.least(length, x.sizes[axis])), axis, keepdims=True
    )
    return rint(value) if dtypes.is_integer(x.dtype) and dtypes.is_float(value.dtype) else value


def _ramp(x: Tensor, axis: int, end: Tensor, amount: Integer) -> Tensor:
    """From `end` toward the first elements along the axis, with the roundings of `linspace`."""
    edge = as_inexact(range_along(x, axis, 0, 1))
    dtype, shape = type_of([edge, end]), [amount if each == axis else 1 for each in range(x.ndim)]
    number, count, rise = iota(shape, axis, dtype), formula(amount, (), dtype), edge - end
    ramp = where((rise == 0).any(), number / count * rise, number * (rise / count)) + end
    return floor(ramp) if dtypes.is_integer(x.dtype) else ramp


def _bordered(x: Tensor, axis: int, amounts: tuple[Integer, Integer], mode: str, settings: Any) -> Tensor:
    """`settings` has, for each side, the length of its statistic or the end of its ramp."""
    borders = []
    for side, (seen, amount) in enumerate(zip((x, flip(x, axis)), amounts, strict=True)):
        shape = build.settle(with_entry(x.sizes, axis, amount))
        if shape[axis] != 0:
            check_not_empty(x.sizes[axis], f"axis {axis} is empty, and mode {mode!r} cannot extend it")
        if build.is_empty(shape):
            border = as_tensor(False)
        elif mode in _STATISTICS:
            border = _statistic(seen, axis, mode, settings[side])
        else:
            border = _ramp(seen, axis, settings[side], amount)
        borders.append(Tensor(stretch(as_tensor(border, x.dtype), shape)))
    joined: Tensor = concatenate([borders[0], x, flip(borders[1], axis)], axis)
    return joined


def pad(x: Any, pad_width: Any, mode: str = "constant", **keywords: Any) -> Any:
    check_choice("mode", mode, _KEYWORDS)
    for name in keywords.keys() - {_KEYWORDS[mode]}:
        raise ArgumentError(f"mode {mode!r} takes no {name}=")
    if mode not in (*_STATISTICS, "linear_ramp"):
        return padding.pad(x, pad_width, "constant" if mode == "empty" else mode, **keywords)
    x, lengths = copy(x), keywords.get("stat_length")
    settings: Any = (
        padding.amounts_of(list(zip(x.shape)) if lengths is None else lengths, x.ndim)
        if mode in _STATISTICS
        else Tensor(stretch(as_tensor(keywords.get("end_values", 0)), (x.ndim, 2)))
    )
    for axis, amounts in enumerate(padding.amounts_of(pad_width, x.ndim)):
        x = _bordered(x, axis, amounts, mode, settings[axis])
    return x
