"""Python's own `min` and `max` of traced scalars. Each keeps the first of equals, and a NaN only if first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from inloco._base import dtypes
from inloco._base.dtypes import DType
from inloco._base.errors import ArgumentError, DTypeError
from inloco._operators import logic, reductions
from inloco._tracing.operands import as_operand, require_exact_as_float, type_of
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import operating


def _extreme(name: str, items: Tensor | Sequence[Any]) -> Tensor:
    with operating(name):
        best = _of_vector(name, items) if isinstance(items, Tensor) else _of_items(name, items)
        return Tensor(best.node).as_scalar()


def _of_items(name: str, items: Sequence[Any]) -> Any:
    best, *others = operands = list(map(as_operand, items))
    tensors = [each for each in operands if isinstance(each, Tensor)]
    if any(each.ndim for each in tensors):
        raise ArgumentError(f"Python's own compares single numbers; use np.{name}imum for arrays")
    is_mixed = len(tensors) < len(operands) or len({each.dtype for each in tensors}) > 1
    if is_mixed and any(_wraps_early(each.dtype) for each in tensors):
        raise DTypeError(
            "Python's own keeps the type of the number that it picks, and these types wrap differently; give "
            f"them one type, or use np.{name}imum"
        )
    for each in others:
        is_better = (logic.greater if name == "max" else logic.less)(each, best)
        if dtypes.is_float(type_of([each, best])):
            require_exact_as_float(each, is_better)
            require_exact_as_float(best, ~is_better)
        best = logic.where(is_better, each, best)
    return best


def _wraps_early(dtype: DType) -> bool:
    return dtype.kind in "bu" or (dtype.kind == "i" and dtype.itemsize < 4)


def _of_vector(name: str, x: Tensor) -> Tensor:
    find = reductions.argmax if name == "max" else reductions.argmin
    if not dtypes.is_float(x.dtype):
        return x[find(x)]
    place = find(logic.where(logic.isnan(x), -math.inf if name == "max" else math.inf, x))
    return x[logic.where(logic.isnan(x[0]), 0, place)]


OPERATORS["min or max"] = _extreme
