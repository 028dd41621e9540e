"""Operators that make a tensor from numbers."""

from collections.abc import Callable, Sequence
from typing import Any

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT32, FLOAT64, INT64, DType
from inloco._base.symbolic import Integer
from inloco._graph import nodes
from inloco._operators.formulas import formula, iota
from inloco._torch.aten.promotion import converted, fitting
from inloco._tracing.number import Number, as_size
from inloco._tracing.operands import Operand, as_sizes, stretched


def full(_: Any, value: Operand, dtype: Any, result_type: DType, result_shape: Sequence[Any]) -> Any:
    return stretched(fitting(value, result_type), as_sizes(result_shape))


def empty(_: Any, order: Any = None, *, dtype: Any, result_type: DType, result_shape: Sequence[Any]) -> Any:
    """Old memory must never show."""
    return full(None, 0, dtype, result_type, result_shape)


def _whole(number: Any) -> Integer | None:
    is_size = isinstance(number, Number) and number.is_size and number.symbolic is not None
    return as_size(number) if is_size or type(number) is int else None


def arange(
    start: Any, end: Any, step: Any, dtype: Any, result_type: DType, result_shape: Sequence[Any]
) -> Any:
    shape, first, stride = as_sizes(result_shape), _whole(start), _whole(step)
    if first is not None and stride is not None:
        return converted(formula(first + nodes.axis(0) * stride, shape), result_type)
    wide = INT64 if dtypes.is_integer(result_type) else FLOAT32 if dtypes.is_half(result_type) else FLOAT64
    return converted(start, wide) + converted(step, wide) * iota(shape, dtype=wide)


CONVERTERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("full", "full_like"), full),
    "scalar_tensor": lambda value, dtype, result_type: fitting(value, result_type),
    **dict.fromkeys(("empty.memory_format", "empty_strided", "empty_permuted"), empty),
    "_efficientzerotensor": empty,
    "new_empty_strided": lambda x, size, stride, dtype, result_type: full(x, 0, dtype, result_type, size),
    "arange.start_step": arange,
    "prims::iota": lambda length, start, step, dtype, requires_grad: arange(
        start, None, step, dtype, dtype, [length]
    ),
}
