"""DirectML's element-wise operators and activations."""

import math
from collections.abc import Callable
from typing import Any

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT64, INT32, INT64, UINT8, UINT32
from inloco._base.errors import ShapeError
from inloco._directml.rows import (
    ALL,
    FLOATS,
    NUMBERS,
    NUMBERS_32,
    SIGNED_NUMBERS,
    SIGNED_NUMBERS_32,
    TRUTHS,
    UNSIGNED,
    Fields,
    Row,
    Types,
    positional,
)
from inloco._operators import activations, arithmetic, functions, logic, normalisations, types
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor


def _unary(function: Callable[..., Tensor], parameters: str = "", types: Types = FLOATS, **rest: Any) -> Row:
    rest.setdefault("operators", (function.__name__,))
    return Row(positional(function), parameters=parameters, types=types, same_sizes=True, **rest)


def _scaled(function: Callable[..., Tensor], parameters: str = "", types: Types = FLOATS, **rest: Any) -> Row:
    return _unary(function, parameters, types, optional=("ScaleBias",), **rest)


def _fusable(
    function: Callable[..., Tensor], parameters: str = "", types: Types = FLOATS, **rest: Any
) -> Row:
    return _unary(function, parameters, types, is_fusable=True, **rest)


def _binary(function: Callable[..., Tensor], types: Types = NUMBERS, **rest: Any) -> Row:
    return _unary(function, "", types, inputs="ATensor BTensor", **rest)


def _comparison(function: Callable[..., Tensor]) -> Row:
    return _binary(function, own_types={"OutputTensor": TRUTHS})


_MODES = {
    "HALVES_TO_NEAREST_EVEN": arithmetic.rint,
    "TOWARD_ZERO": arithmetic.trunc,
    "TOWARD_INFINITY": arithmetic.round_away,
    "EITHER": logic.isinf,
    "POSITIVE": logic.isposinf,
    "NEGATIVE": logic.isneginf,
}


def _chosen(x: Tensor, mode: str) -> Tensor:
    return _MODES[mode](x)


def _over_rows(operator: Callable[[Tensor], Tensor]) -> Row:
    def function(fields: Fields) -> Tensor:
        # As a fused activation it has no tensors of its own, and takes any shape.
        if fields.declared and any(size != 1 for size in fields.sizes("InputTensor")[:-2]):
            raise ShapeError(
                f"all but the last two sizes of InputTensor must be 1, not {fields.sizes('InputTensor')}"
            )
        return operator(fields.InputTensor)

    return Row(function, same_sizes=True, operators=(operator.__name__,))


def _clip(x: Tensor, low: float, high: float) -> Tensor:
    # Where the bounds cross, Min wins.
    return arithmetic.maximum(arithmetic.minimum(x, high), low)


def _sign(x: Tensor) -> Tensor:
    return logic.where(logic.isnan(x), 0, arithmetic.sign(x))


def _power(x: Tensor, exponent: Tensor) -> Tensor:
    if dtypes.is_integer(x.dtype) and dtypes.is_float(exponent.dtype):
        # A whole result that came out a few ULP short must not be truncated to the integer below.
        return arithmetic.multiply(arithmetic.power(types.cast(x, FLOAT64), exponent), 1 + 2.0**-49)
    return arithmetic.power(x, exponent)


def _constant_power(x: Tensor, exponent: float) -> Tensor:
    if dtypes.is_float(x.dtype):
        return arithmetic.power(x, exponent)
    if exponent.is_integer() and abs(exponent) < 2**63:
        return arithmetic.power(types.cast(x, INT64), int(exponent))
    return _power(x, as_tensor(exponent, FLOAT64))


def _bit_count(x: Tensor) -> Tensor:
    return logic.bitwise_count(types.bitcast(x, dtypes.unsigned_like(x.dtype)))


def _shrink(x: Tensor, bias: float, threshold: float) -> Tensor:
    if threshold >= 0:
        return activations.shrink(x, threshold, bias)
    # The two ranges overlap, and here the upper one wins.
    lowered, raised = (activations.shrink(x, -math.inf, shift) for shift in (-bias, bias))
    return logic.where(x > threshold, lowered, raised)


_FUNCTIONS = {
    "SIN": functions.sin,
    "COS": functions.cos,
    "TAN": functions.tan,
    "ASIN": functions.arcsin,
    "ACOS": functions.arccos,
    "ATAN": functions.arctan,
    "SINH": functions.sinh,
    "COSH": functions.cosh,
    "TANH": functions.tanh,
    "ASINH": functions.arcsinh,
    "ACOSH": functions.arccosh,
    "ATANH": functions.arctanh,
    "EXP": functions.exp,
    "LOG": functions.log,
    "ERF": functions.erf,
    "SQRT": arithmetic.sqrt,
    "CEIL": arithmetic.ceil,
    "FLOOR": arithmetic.floor,
    "RECIP": arithmetic.reciprocal,
}

_ELEMENT_WISE = {
    **{name: _scaled(function) for name, function in _FUNCTIONS.items()},
    "IDENTITY": _scaled(types.copy, "", ALL, keeps_bits=True),
    "ABS": _scaled(arithmetic.absolute, "", SIGNED_NUMBERS),
    "NEGATE": _unary(arithmetic.negative, "", SIGNED_NUMBERS),
    "SIGN": _unary(_sign, "", NUMBERS, operators=("sign",)),
    "ROUND": _unary(_chosen, "RoundingMode", operators=("rint", "trunc", "round_away")),
    "CLIP": _scaled(_clip, "Min:element Max:element", NUMBERS, operators=("clip",)),
    "CLIP1": _scaled(_clip, "MinMaxDataType:type Min:scalar Max:scalar", NUMBERS, operators=("clip",)),
    "THRESHOLD": _scaled(arithmetic.maximum, "Min:element", NUMBERS_32),
    "CONSTANT_POW": _scaled(_constant_power, "Exponent", NUMBERS_32, operators=("power",)),
    "POW": _scaled(
        _power,
        "",
        NUMBERS_32,
        inputs="InputTensor ExponentTensor",
        own_types={"ExponentTensor": NUMBERS_32},
        operators=("power",),
    ),
    "ADD": _binary(arithmetic.add),
    "ADD1": _binary(arithmetic.add, FLOATS, optional=("FusedActivation",)),
    "SUBTRACT": _binary(arithmetic.subtract),
    "MULTIPLY": _binary(arithmetic.multiply),
    "DIVIDE": _binary(arithmetic.divide_in_type, operators=("divide", "truncate_divide")),
    "MAX": _binary(arithmetic.maximum),
    "MIN": _binary(arithmetic.minimum),
    "MEAN": _binary(arithmetic.midpoint, (*FLOATS, INT32, UINT32)),
    "DIFFERENCE_SQUARE": _binary(arithmetic.squared_difference, (*FLOATS, INT32, UINT32)),
    "MODULUS_TRUNCATE": _binary(arithmetic.fmod),
    "MODULUS_FLOOR": _binary(arithmetic.remainder),
    "ATAN_YX": _binary(functions.arctan2, FLOATS),
    "LOGICAL_AND": _binary(logic.logical_and, TRUTHS),
    "LOGICAL_OR": _binary(logic.logical_or, TRUTHS),
    "LOGICAL_XOR": _binary(logic.logical_xor, TRUTHS),
    "LOGICAL_NOT": _unary(logic.logical_not, "", TRUTHS),
    "LOGICAL_EQUALS": _comparison(logic.equal),
    "LOGICAL_GREATER_THAN": _comparison(logic.greater),
    "LOGICAL_LESS_THAN": _comparison(logic.less),
    "LOGICAL_GREATER_THAN_OR_EQUAL": _comparison(logic.greater_equal),
    "LOGICAL_LESS_THAN_OR_EQUAL": _comparison(logic.less_equal),
    "IS_NAN": _unary(logic.isnan, own_types={"OutputTensor": TRUTHS}),
    "IS_INFINITY": _unary(
        _chosen,
        "InfinityMode",
        own_types={"OutputTensor": (UINT8,)},
        operators=("isinf", "isposinf", "isneginf"),
    ),
    "IF": _unary(
        logic.where,
        types=ALL,
        inputs="ConditionTensor ATensor BTensor",
        own_types={"ConditionTensor": (UINT8,)},
        keeps_bits=True,
    ),
    "BIT_AND": _binary(logic.bitwise_and, ALL, keeps_bits=True),
    "BIT_OR": _binary(logic.bitwise_or, ALL, keeps_bits=True),
    "BIT_XOR": _binary(logic.bitwise_xor, ALL, keeps_bits=True),
    "BIT_NOT": _unary(logic.invert, "", ALL, keeps_bits=True),
    "BIT_COUNT": _unary(
        _bit_count,
        "",
        ALL,
        own_types={"OutputTensor": TRUTHS},
        keeps_bits=True,
        operators=("bitwise_count",),
    ),
    "BIT_SHIFT_LEFT": _binary(logic.left_shift, UNSIGNED),
    "BIT_SHIFT_RIGHT": _binary(logic.right_shift, UNSIGNED),
}

_ACTIVATIONS = {
    "IDENTITY": _fusable(types.copy, keeps_bits=True),
    "LINEAR": _fusable(activations.linear, "Alpha Beta"),
    "RELU": _fusable(activations.relu, "", SIGNED_NUMBERS_32),
    "LEAKY_RELU": _fusable(activations.leaky_relu, "Alpha"),
    "PARAMETERIZED_RELU": _unary(activations.prelu, "", SIGNED_NUMBERS_32, inputs="InputTensor SlopeTensor"),
    "THRESHOLDED_RELU": _fusable(activations.thresholded_relu, "Alpha"),
    "ELU": _fusable(activations.elu, "Alpha"),
    "CELU": _fusable(activations.celu, "Alpha"),
    "SCALED_ELU": _fusable(activations.selu, "Alpha Gamma"),
    "SIGMOID": _fusable(functions.sigmoid),
    "HARD_SIGMOID": _fusable(activations.hard_sigmoid, "Alpha Beta"),
    "TANH": _fusable(functions.tanh),
    "SCALED_TANH": _fusable(activations.scaled_tanh, "Alpha Beta"),
    "SOFTPLUS": _fusable(activations.softplus, "Steepness"),
    "PARAMETRIC_SOFTPLUS": _fusable(activations.parametric_softplus, "Alpha Beta"),
    "SOFTSIGN": _fusable(activations.softsign),
    "SHRINK": _fusable(_shrink, "Bias Threshold", NUMBERS_32, operators=("shrink",)),
    "GELU": _fusable(activations.gelu),
    "SWISH": _unary(activations.swish, "SigmoidInputScale"),
    "HARD_SWISH": _unary(activations.hard_swish, "Alpha Beta"),
    "SOFTMAX": _over_rows(normalisations.softmax),
    "LOG_SOFTMAX": _over_rows(normalisations.log_softmax),
    "HARDMAX": _over_rows(normalisations.hardmax),
    "SOFTMAX1": _unary(normalisations.softmax, "Axes:axes"),
    "LOG_SOFTMAX1": _unary(normalisations.log_softmax, "Axes:axes"),
    "HARDMAX1": _unary(normalisations.hardmax, "Axes:axes"),
}

ROWS: dict[str, Row] = {
    **{f"ELEMENT_WISE_{name}": row for name, row in _ELEMENT_WISE.items()},
    **{f"ACTIVATION_{name}": row for name, row in _ACTIVATIONS.items()},
}
