"""Element-wise operators."""

from collections.abc import Callable
from typing import Any

from inloco._base import dtypes
from inloco._base.dtypes import DType
from inloco._operators import activations
from inloco._tracing.operands import Operand, as_tensor
from inloco._tracing.tensor import Tensor


def add(x: Operand, y: Operand, alpha: Operand, result_type: DType) -> Any:
    x, y = (as_tensor(each, dtypes.widened(result_type)) for each in (x, y))
    return x + (y if type(alpha) is int and alpha == 1 else y * as_tensor(alpha, y.dtype))


def multiply(x: Tensor, y: Operand, result_type: DType) -> Any:
    return as_tensor(x, dtypes.widened(result_type)) * as_tensor(y, dtypes.widened(result_type))


CONVERTERS: dict[str, Callable[..., Any]] = {"add": add, "mul": multiply, "relu": activations.relu}
