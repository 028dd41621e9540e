"""Functions that choose each element from among several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from inloco._base import dtypes
from inloco._base.dtypes import BOOL
from inloco._base.errors import ArgumentError, DTypeError
from inloco._operators import logic
from inloco._operators.complex_rules import as_written, part_by_part
from inloco._operators.numpy_function import numpy_function
from inloco._operators.types import copy as copied
from inloco._tracing.operands import Operand, as_tensor, type_of
from inloco._tracing.tensor import Tensor


def _as_mask(name: str, value: Operand) -> Tensor:
    mask = as_tensor(value)
    if mask.dtype != BOOL:
        raise DTypeError(f"{name} must be bool, not {mask.dtype}")
    return mask


@numpy_function(scalars=False, order="C")
def select(condlist: Sequence[Operand], choicelist: Sequence[Operand], default: Operand = 0) -> Tensor:
    if not condlist or len(condlist) != len(choicelist):
        raise ArgumentError(
            f"it needs some conditions and a choice for each, not {len(condlist)} and {len(choicelist)}"
        )
    result = as_tensor(default, type_of([*choicelist, default]))
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = logic.where(_as_mask("each condition", condition), as_tensor(choice, result.dtype), result)
    return result


@numpy_function()
def copyto(dst: Tensor, src: Operand, casting: str = "same_kind", where: Any = True) -> None:
    source = as_tensor(src, None if isinstance(src, Tensor) else type_of([dst, src]))
    source = source.astype(dst.dtype, casting=casting)
    dst[...] = source if where is True else logic.where(_as_mask("where", where), source, dst)


@numpy_function(views=True, order="K")
def nan_to_num(
    x: Tensor,
    copy: bool = True,
    nan: Operand = 0.0,
    posinf: Operand | None = None,
    neginf: Operand | None = None,
) -> Tensor:
    result = copied(x) if copy or x.is_scalar else x
    if dtypes.is_float(x.dtype):
        largest, given = float(dtypes.float_facts(x.dtype).max), copied(x)
        copyto(result, nan, where=logic.isnan(given))
        copyto(result, largest if posinf is None else posinf, where=logic.isposinf(given))
        copyto(result, -largest if neginf is None else neginf, where=logic.isneginf(given))
    return result if x.ndim else copied(result)


as_written("select copyto")
part_by_part("nan_to_num")
