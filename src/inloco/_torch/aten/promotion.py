"""PyTorch's rules for the types and axes of operands, where they differ from NumPy's."""

import functools
import math
from collections.abc import Callable
from typing import Any

from inloco._base import dtypes
from inloco._base.dtypes import BOOL, FLOAT32, INT64, DType
from inloco._base.errors import UnsupportedError
from inloco._tracing.number import Number
from inloco._tracing.operands import Operand, as_tensor, some_axes, widened
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import scalar_array


def _fits(number: Any, dtype: DType) -> bool:
    if dtypes.is_integer(dtype):
        low, high = dtypes.integer_range(dtype)
        return bool(low <= number <= high)
    return dtype == BOOL or not math.isfinite(number) or math.isfinite(scalar_array(number, dtype))


def is_constant(operand: Operand, value: int) -> bool:
    """False for a number that only the run knows."""
    return isinstance(operand, int | float) and operand == value


def converted(operand: Operand, dtype: DType) -> Tensor:
    """As C++ casts: integers wrap, also from a float, and 16-bit floats are reached through float32."""
    if not isinstance(operand, Tensor):
        is_plain = not isinstance(operand, Number) and _fits(operand, dtype)
        if is_plain or dtypes.is_float(dtype):
            return as_tensor(operand, dtype)
        operand = as_tensor(operand)
    if dtypes.is_half(dtype) and operand.dtype != dtype:
        operand = as_tensor(operand, FLOAT32)
    elif dtypes.is_integer(dtype) and dtype.itemsize < 8 and dtypes.is_float(operand.dtype):
        operand = as_tensor(operand, INT64)
    return as_tensor(operand, dtype)


def computed(operand: Operand, dtype: DType) -> Tensor:
    """Rounded to `dtype`, and then in the type in which that is computed."""
    return widened(converted(operand, dtype))


def fitting(operand: Operand, dtype: DType) -> Tensor:
    """`converted`, for an argument that eager PyTorch may refuse if it overflows."""
    if not isinstance(operand, Tensor | Number) and not _fits(operand, dtype):
        raise UnsupportedError("a number does not fit its type")
    return converted(operand, dtype)


def unary(function: Callable[[Tensor], Any]) -> Callable[..., Any]:
    return lambda x, result_type: function(computed(x, result_type))


def binary(function: Callable[[Tensor, Tensor], Any]) -> Callable[..., Any]:
    return lambda x, y, result_type: function(computed(x, result_type), computed(y, result_type))


def on_floats(converter: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves other types to eager PyTorch to refuse. Its fake tensors let them pass."""

    @functools.wraps(converter)
    def convert(first: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not dtypes.is_float(first.dtype):
            raise UnsupportedError("it takes floats")
        return converter(first, *arguments, **keywords)

    return convert


def widening(converter: Callable[..., Any]) -> Callable[..., Any]:
    """Its 16-bit float tensors come as float32, so that only the result is rounded."""

    @functools.wraps(converter)
    def convert(*arguments: Any, **keywords: Any) -> Any:
        return converter(*(widened(it) if isinstance(it, Tensor) else it for it in arguments), **keywords)

    return convert


def axes_of(x: Tensor, dims: Any) -> list[int]:
    """None and an empty list mean all. A tensor without axes takes 0 and -1 too."""
    dims = [dims] if isinstance(dims, int) else dims
    return some_axes(dims, x.ndim) if dims and x.ndim else list(range(x.ndim))


def with_axis(x: Tensor) -> Tensor:
    """PyTorch takes a tensor without axes as a vector of one element, wherever it wants an axis."""
    return x if x.ndim else x.reshaped([1])
