"""Each DirectML operator type: its fields, its element types, and the operator of ours that computes it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, UINT8, UINT32, DType
from inloco._operators import activations, arithmetic, functions, logic, normalisations, padding, types
from inloco._tracing.tensor import Tensor

Types = tuple[DType, ...]

_SIGNED = tuple(map(dtypes.as_dtype, ("int8", "int16", "int32", "int64")))
_UNSIGNED = tuple(map(dtypes.unsigned_like, _SIGNED))
_FLOATS = (FLOAT16, FLOAT32)
_NUMBERS = (*_FLOATS, *_SIGNED, *_UNSIGNED)
_ALL = (FLOAT64, *_NUMBERS)
_NUMBERS_32 = tuple(dtype for dtype in _NUMBERS if dtype.itemsize <= 4)
_SIGNED_NUMBERS = (*_FLOATS, *_SIGNED)
_SIGNED_NUMBERS_32 = _SIGNED_NUMBERS[:-1]
_TRUTHS = (UINT8, UINT32)

# Each value of an enum field, and what the operator is given for it.
ENUMS: dict[str, dict[str, Any]] = {
    "RoundingMode": {
        "HALVES_TO_NEAREST_EVEN": arithmetic.rint,
        "TOWARD_ZERO": arithmetic.trunc,
        "TOWARD_INFINITY": arithmetic.round_away,
    },
    "InfinityMode": {"EITHER": logic.isinf, "POSITIVE": logic.isposinf, "NEGATIVE": logic.isneginf},
    "PaddingMode": {
        "CONSTANT": "constant",
        "EDGE": "edge",
        "REFLECTION": "reflect",
        "SYMMETRIC": "symmetric",
        "WRAP": "wrap",
    },
}


@dataclass(frozen=True)
class Row:
    """`function` takes the input tensors, then the values of `parameters`."""

    function: Callable[..., Tensor]
    parameters: tuple[str, ...] = ()
    types: Types = _FLOATS
    inputs: tuple[str, ...] = ("InputTensor",)
    # Tensors that need not have the type of the others, and the types they may have.
    own_types: Mapping[str, Types] = field(default_factory=dict)
    # "ScaleBias" and "FusedActivation", which act before and after `function`.
    optional: tuple[str, ...] = ()
    is_fusable: bool = False
    # Whether float16 reaches `function` as it is stored, and not as float32.
    keeps_bits: bool = False
    # Whether all sizes but the last two must be 1.
    needs_matrix: bool = False
    # The public operators behind a `function` that is not one itself.
    operators: tuple[str, ...] = ()


def _unary(function: Callable[..., Tensor], parameters: str = "", types: Types = _FLOATS, **rest: Any) -> Row:
    return Row(function, tuple(parameters.split()), types, **rest)


def _scaled(
    function: Callable[..., Tensor], parameters: str = "", types: Types = _FLOATS, **rest: Any
) -> Row:
    return _unary(function, parameters, types, optional=("ScaleBias",), **rest)


def _fusable(
    function: Callable[..., Tensor], parameters: str = "", types: Types = _FLOATS, **rest: Any
) -> Row:
    return _unary(function, parameters, types, is_fusable=True, **rest)


def _binary(function: Callable[..., Tensor], types: Types = _NUMBERS, **rest: Any) -> Row:
    return Row(function, (), types, ("ATensor", "BTensor"), **rest)


def _comparison(function: Callable[..., Tensor]) -> Row:
    return _binary(function, own_types={"OutputTensor": _TRUTHS})


def _chosen(x: Tensor, operator: Callable[[Tensor], Tensor]) -> Tensor:
    return operator(x)


def _clip(x: Tensor, low: float, high: float) -> Tensor:
    # Where the bounds cross, Min wins.
    return arithmetic.maximum(arithmetic.minimum(x, high), low)


def _sign(x: Tensor) -> Tensor:
    return logic.where(logic.isnan(x), 0, arithmetic.sign(x))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return (arithmetic.divide if dtypes.is_float(a.dtype) else arithmetic.truncate_divide)(a, b)


def _power(x: Tensor, exponent: Tensor) -> Tensor:
    if dtypes.is_integer(x.dtype) and dtypes.is_float(exponent.dtype):
        # A whole result that came out a few ULP short must not be truncated to the integer below.
        return arithmetic.multiply(arithmetic.power(types.cast(x, FLOAT64), exponent), 1 + 2.0**-49)
    return arithmetic.power(x, exponent)


def _bit_count(x: Tensor) -> Tensor:
    return logic.bitwise_count(types.bitcast(x, dtypes.unsigned_like(x.dtype)))


def _shrink(x: Tensor, bias: float, threshold: float) -> Tensor:
    if threshold >= 0:
        return activations.shrink(x, threshold, bias)
    # The two ranges overlap, and here the upper one wins.
    lowered, raised = (activations.shrink(x, -math.inf, shift) for shift in (-bias, bias))
    return logic.where(x > threshold, lowered, raised)


def _pad(x: Tensor, mode: str, value: float, starts: list[int], ends: list[int]) -> Tensor:
    return padding.pad(x, list(zip(starts, ends, strict=True)), mode, value)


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
    "IDENTITY": _scaled(types.copy, "", _ALL, keeps_bits=True),
    "ABS": _scaled(arithmetic.absolute, "", _SIGNED_NUMBERS),
    "NEGATE": _unary(arithmetic.negative, "", _SIGNED_NUMBERS),
    "SIGN": _unary(_sign, "", _NUMBERS, operators=("sign",)),
    "ROUND": _unary(_chosen, "RoundingMode", operators=("rint", "trunc", "round_away")),
    "CLIP": _scaled(_clip, "Min Max", _NUMBERS, operators=("clip",)),
    "CLIP1": _scaled(_clip, "MinMaxDataType Min Max", _NUMBERS, operators=("clip",)),
    "THRESHOLD": _scaled(arithmetic.maximum, "Min", _NUMBERS_32),
    "CONSTANT_POW": _scaled(arithmetic.power, "Exponent"),
    "POW": _scaled(
        _power,
        "",
        _NUMBERS_32,
        inputs=("InputTensor", "ExponentTensor"),
        own_types={"ExponentTensor": _NUMBERS_32},
        operators=("power",),
    ),
    "ADD": _binary(arithmetic.add),
    "ADD1": _binary(arithmetic.add, _FLOATS, optional=("FusedActivation",)),
    "SUBTRACT": _binary(arithmetic.subtract),
    "MULTIPLY": _binary(arithmetic.multiply),
    "DIVIDE": _binary(_divide, operators=("divide", "truncate_divide")),
    "MAX": _binary(arithmetic.maximum),
    "MIN": _binary(arithmetic.minimum),
    "MEAN": _binary(arithmetic.midpoint, (*_FLOATS, INT32, UINT32)),
    "DIFFERENCE_SQUARE": _binary(arithmetic.squared_difference, (*_FLOATS, INT32, UINT32)),
    "MODULUS_TRUNCATE": _binary(arithmetic.fmod),
    "MODULUS_FLOOR": _binary(arithmetic.remainder),
    "ATAN_YX": _binary(functions.arctan2, _FLOATS),
    "LOGICAL_AND": _binary(logic.logical_and, _TRUTHS),
    "LOGICAL_OR": _binary(logic.logical_or, _TRUTHS),
    "LOGICAL_XOR": _binary(logic.logical_xor, _TRUTHS),
    "LOGICAL_NOT": _unary(logic.logical_not, "", _TRUTHS),
    "LOGICAL_EQUALS": _comparison(logic.equal),
    "LOGICAL_GREATER_THAN": _comparison(logic.greater),
    "LOGICAL_LESS_THAN": _comparison(logic.less),
    "LOGICAL_GREATER_THAN_OR_EQUAL": _comparison(logic.greater_equal),
    "LOGICAL_LESS_THAN_OR_EQUAL": _comparison(logic.less_equal),
    "IS_NAN": _unary(logic.isnan, own_types={"OutputTensor": _TRUTHS}),
    "IS_INFINITY": _unary(
        _chosen,
        "InfinityMode",
        own_types={"OutputTensor": (UINT8,)},
        operators=("isinf", "isposinf", "isneginf"),
    ),
    "IF": Row(
        logic.where,
        types=_ALL,
        inputs=("ConditionTensor", "ATensor", "BTensor"),
        own_types={"ConditionTensor": (UINT8,)},
        keeps_bits=True,
    ),
    "BIT_AND": _binary(logic.bitwise_and, _ALL, keeps_bits=True),
    "BIT_OR": _binary(logic.bitwise_or, _ALL, keeps_bits=True),
    "BIT_XOR": _binary(logic.bitwise_xor, _ALL, keeps_bits=True),
    "BIT_NOT": _unary(logic.invert, "", _ALL, keeps_bits=True),
    "BIT_COUNT": _unary(
        _bit_count,
        "",
        _ALL,
        own_types={"OutputTensor": _TRUTHS},
        keeps_bits=True,
        operators=("bitwise_count",),
    ),
    "BIT_SHIFT_LEFT": _binary(logic.left_shift, _UNSIGNED),
    "BIT_SHIFT_RIGHT": _binary(logic.right_shift, _UNSIGNED),
}

_ACTIVATIONS = {
    "IDENTITY": _fusable(types.copy, keeps_bits=True),
    "LINEAR": _fusable(activations.linear, "Alpha Beta"),
    "RELU": _fusable(activations.relu, "", _SIGNED_NUMBERS_32),
    "LEAKY_RELU": _fusable(activations.leaky_relu, "Alpha"),
    "PARAMETERIZED_RELU": Row(activations.prelu, (), _SIGNED_NUMBERS_32, ("InputTensor", "SlopeTensor")),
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
    "SHRINK": _fusable(_shrink, "Bias Threshold", _NUMBERS_32, operators=("shrink",)),
    "GELU": _fusable(activations.gelu),
    "SWISH": _unary(activations.swish, "SigmoidInputScale"),
    "HARD_SWISH": _unary(activations.hard_swish, "Alpha Beta"),
    "SOFTMAX": _unary(normalisations.softmax, needs_matrix=True),
    "LOG_SOFTMAX": _unary(normalisations.log_softmax, needs_matrix=True),
    "HARDMAX": _unary(normalisations.hardmax, needs_matrix=True),
    "SOFTMAX1": _unary(normalisations.softmax, "Axes"),
    "LOG_SOFTMAX1": _unary(normalisations.log_softmax, "Axes"),
    "HARDMAX1": _unary(normalisations.hardmax, "Axes"),
}

TABLE: dict[str, Row] = {
    **{f"ELEMENT_WISE_{name}": row for name, row in _ELEMENT_WISE.items()},
    **{f"ACTIVATION_{name}": row for name, row in _ACTIVATIONS.items()},
    **{
        name: _unary(
            _pad, f"PaddingMode {value} StartPadding EndPadding", _ALL, keeps_bits=True, operators=("pad",)
        )
        for name, value in (("PADDING", "PaddingValue"), ("PADDING1", "PaddingValueDataType PaddingValue"))
    },
}
