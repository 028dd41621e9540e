"""Arithmetic, elementary functions, comparisons and bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from inloco._base import dtypes
from inloco._base.dtypes import DType
from inloco._base.errors import ArgumentError, UnsupportedError
from inloco._operators import arithmetic, functions, logic, types, ufuncs
from inloco._operators.logic import where
from inloco._torch.aten.promotion import binary, computed, converted, fitting, is_constant, unary
from inloco._torch.nodes import example
from inloco._torch.tensors import element_type
from inloco._tracing.counts import fail_if
from inloco._tracing.operands import Operand, as_tensor, widened
from inloco._tracing.tensor import Tensor


def _scaled(y: Operand, alpha: Operand, dtype: DType) -> Tensor:
    is_one = is_constant(alpha, 1)
    return computed(y, dtype) if is_one else computed(y, dtype) * widened(fitting(alpha, dtype))


def add(x: Operand, y: Operand, alpha: Operand, result_type: DType) -> Any:
    return computed(x, result_type) + _scaled(y, alpha, result_type)


def subtract(x: Operand, y: Operand, alpha: Operand, result_type: DType) -> Any:
    return computed(x, result_type) - _scaled(y, alpha, result_type)


def _is_single(operand: Operand) -> bool:
    return not (isinstance(operand, Tensor) and operand.ndim)


def _factor(y: Operand, dtype: DType) -> Tensor:
    """A product or quotient of 16-bit floats does not round its second operand, if that is one number."""
    return computed(y, dtypes.widened(dtype) if _is_single(y) else dtype)


def multiply(x: Operand, y: Operand, result_type: DType) -> Any:
    return computed(x, result_type) * _factor(y, result_type)


def _refuse_zero(given: Operand, divisor: Tensor) -> None:
    if dtypes.is_integer(divisor.dtype) and not (
        type(given) is int and given % 2 ** (8 * divisor.dtype.itemsize)
    ):
        fail_if((divisor == 0).node, "an integer is divided by zero", ArgumentError)


def divide(x: Operand, y: Operand, result_type: DType, rounding_mode: str | None = None) -> Any:
    dividend, divisor = computed(x, result_type), _factor(y, result_type)
    if rounding_mode is None:
        return dividend / divisor
    _refuse_zero(y, divisor)
    if rounding_mode == "floor":
        return arithmetic.floor_divide(dividend, divisor)
    if dtypes.is_half(result_type) and not _is_single(y):
        return arithmetic.trunc(as_tensor(dividend / divisor, result_type))
    return arithmetic.truncate_divide(dividend, divisor)


def fmod(x: Operand, y: Operand, result_type: DType) -> Any:
    divisor = computed(y, result_type)
    _refuse_zero(y, divisor)
    return arithmetic.fmod(computed(x, result_type), divisor)


def remainder(x: Operand, y: Operand, result_type: DType) -> Any:
    """Unlike NumPy's, a remainder of 0 keeps the dividend's sign."""
    rest, divisor = fmod(x, y, result_type), computed(y, result_type)
    return where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


def power_of_number(x: Tensor, exponent: Any, result_type: DType) -> Any:
    base = computed(x, result_type)
    if not dtypes.is_float(result_type):
        if not isinstance(exponent, int) or exponent < 0:
            raise UnsupportedError("an integer's exponent may be negative")
        return arithmetic.power(base, exponent if exponent in (2, 3) else fitting(exponent, result_type))
    if isinstance(exponent, int | float) and exponent in (0, -0.5, -2):
        return 1 / arithmetic.power(base, -exponent) if exponent else types.ones_like(base)
    is_exact = not dtypes.is_half(result_type) or (
        isinstance(exponent, int | float) and 2 * exponent % 1 == 0
    )
    return arithmetic.power(base, exponent if is_exact else computed(exponent, result_type))


def clamp(x: Tensor, low: Operand | None, high: Operand | None, result_type: DType) -> Any:
    bounds = (None if each is None else fitting(each, result_type) for each in (low, high))
    return arithmetic.clip(converted(x, result_type), *bounds)


def sign(x: Tensor) -> Any:
    """That of NaN is 0."""
    return as_tensor(x > 0, x.dtype) - as_tensor(x < 0, x.dtype) if x.dtype.kind not in "bu" else x != 0


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def compare(x: Operand, y: Operand, node: Any) -> Any:
        examples = torch.fx.node.map_arg(node.args, example)
        _, common = elementwise_dtypes(*examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)
        return function(*(converted(each, element_type(common)) for each in (x, y)))

    return compare


_UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(functions, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(functions, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{it}": getattr(functions, f"arc{it}") for it in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(functions, name) for name in ("erf", "erfc", "sigmoid")},
    **{name: getattr(arithmetic, name) for name in ("sqrt", "reciprocal", "floor", "ceil", "trunc", "round")},
    "rsqrt": lambda x: 1 / arithmetic.sqrt(x),
    "abs": arithmetic.absolute,
    "neg": arithmetic.negative,
    "sign": sign,
    "bitwise_not": logic.invert,
}
_ON_BITS = {
    **{name: getattr(logic, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    "bitwise_left_shift": logic.left_shift,
    "bitwise_right_shift": logic.right_shift,
}
_BINARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(arithmetic, name) for name in ("maximum", "minimum", "copysign")},
    **{name: getattr(ufuncs, name) for name in ("fmax", "fmin", "hypot", "logaddexp", "logaddexp2")},
    **{name + it: function for name, function in _ON_BITS.items() for it in ("", ".Scalar_Tensor")},
    **dict.fromkeys(("bitwise_left_shift.Tensor_Scalar", "__lshift__"), logic.left_shift),
    **dict.fromkeys(("bitwise_right_shift.Tensor_Scalar", "__rshift__"), logic.right_shift),
    **dict.fromkeys(("pow.Tensor_Tensor", "pow.Scalar"), arithmetic.power),
    "atan2": functions.arctan2,
    "gcd": ufuncs.gcd,
    "xlogy": lambda x, y: where((x == 0) & ~logic.isnan(y), 0, x * functions.log(y)),
}
_COMPARISONS = {
    "eq": logic.equal,
    "ne": logic.not_equal,
    "lt": logic.less,
    "le": logic.less_equal,
    "gt": logic.greater,
    "ge": logic.greater_equal,
}

CONVERTERS: dict[str, Callable[..., Any]] = {
    **{name: unary(function) for name, function in _UNARY.items()},
    **{name: binary(function) for name, function in _BINARY.items()},
    **{name: _comparison(function) for name, function in _COMPARISONS.items()},
    **{name: getattr(logic, name) for name in ("logical_and", "logical_or", "logical_xor", "logical_not")},
    "add": add,
    "sub": subtract,
    "mul": multiply,
    **dict.fromkeys(("div", "div.Tensor_mode", "true_divide"), divide),
    "floor_divide": lambda x, y, result_type: divide(x, y, result_type, "floor"),
    "fmod": fmod,
    **dict.fromkeys(("remainder", "remainder.Scalar_Tensor"), remainder),
    "pow.Tensor_Scalar": power_of_number,
    "round.decimals": lambda x, decimals: arithmetic.round(widened(x), decimals),
    **dict.fromkeys(("clamp", "hardtanh"), clamp),
    "nextafter": lambda x, y, result_type: ufuncs.nextafter(*(converted(it, result_type) for it in (x, y))),
    "frexp": ufuncs.frexp,
    "isnan": logic.isnan,
    "isinf": logic.isinf,
    "signbit": ufuncs.signbit,
    "where.self": lambda mask, x, y, result_type: where(mask, *(converted(it, result_type) for it in (x, y))),
    "masked_fill": lambda x, mask, value: where(mask, fitting(value, x.dtype), x),
}
