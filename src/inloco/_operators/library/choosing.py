"""Functions that choose each element from among several."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base import dtypes
from inloco._base.dtypes import BOOL
from inloco._base.errors import ArgumentError, DTypeError
from inloco._operators import logic
from inloco._operators.numpy_function import numpy_function
from inloco._operators.types import copy as copied
from inloco._tracing.operands import Operand, as_tensor, type_of
from inloco._tracing.tensor import Tensor


@numpy_function(scalars=False, order="C")
def select(condlist: Sequence[Operand], choicelist: Sequence[Operand], default: Operand = 0) -> Tensor:
    if not condlist or len(condlist) != len(choicelist):
        raise ArgumentError(
            f"it needs some conditions and a choice for each, not {len(condlist)} and {len(choicelist)}"
        )
    result = as_tensor(default, type_of([*choicelist, default]))
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        if (dtype := type_of([condition])) != BOOL:
            raise DTypeError(f"each condition must be bool, not {dtype}")
        result = logic.where(condition, as_tensor(choice, result.dtype), result)
    return result


@numpy_function(views=True, order="K")
def nan_to_num(
    x: Tensor,
    copy: bool = True,
    nan: Operand = 0.0,
    posinf: Operand | None = None,
    neginf: Operand | None = None,
) -> Tensor:
    result = copied(x)
    if dtypes.is_float(x.dtype):
        largest = float(dtypes.float_facts(x.dtype).max)
        for is_such, given, default in (
            (logic.isnan, nan, 0),
            (logic.isposinf, posinf, largest),
            (logic.isneginf, neginf, -largest),
        ):
            result = logic.where(is_such(x), as_tensor(default if given is None else given, x.dtype), result)
    if copy or x.is_scalar:
        return result
    x.assign(result)
    return x if x.ndim else result
