"""Element-wise operators, and the activations that others fuse."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT32, FLOAT64, INT32, DType
from inloco._base.errors import ModelError, UnsupportedError
from inloco._dispatch.descriptions import Quantization
from inloco._models.arguments import Converter, chosen
from inloco._operators import activations, arithmetic, functions, logic, reductions, types
from inloco._tflite.converters.quantised import real_values, stored_values
from inloco._tracing.operands import as_tensor, constant
from inloco._tracing.tensor import Tensor

_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda x: x,
    1: activations.relu,
    2: lambda x: arithmetic.clip(x, -1, 1),
    3: lambda x: arithmetic.clip(x, 0, 6),
    4: functions.tanh,
}
_SIGN_BIT = 5


def activated(x: Tensor, code: int) -> Tensor:
    if code == _SIGN_BIT:
        raise UnsupportedError("the fused activation SIGN_BIT is not supported")
    return chosen("fused_activation_function", code, _ACTIVATIONS)(x)


def check_one_type(*operands: Tensor) -> None:
    """TFLite has no promotion."""
    if not operands:
        raise ModelError("it has no inputs")
    for each in operands:
        if each.dtype != operands[0].dtype:
            raise ModelError(f"its inputs must have one type, and are {operands[0].dtype} and {each.dtype}")


def _unary(function: Callable[[Tensor], Tensor]) -> Converter:
    return lambda x: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    def convert(a: Tensor, b: Tensor) -> Tensor:
        check_one_type(a, b)
        return function(a, b)

    return convert


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """For floats it is the floor of the float64 quotient."""
    if dtypes.is_float(a.dtype):
        return arithmetic.floor(as_tensor(a, FLOAT64) / b)
    return arithmetic.floor_divide(a, b)


def _right_shift(a: Tensor, b: Tensor) -> Tensor:
    return logic.right_shift(a, arithmetic.clip(b, 0, 8 * b.dtype.itemsize - 1))


def _add_all(*operands: Tensor) -> Tensor:
    check_one_type(*operands)
    return reduce(arithmetic.add, operands)


def _select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A condition of one axis picks along the first."""
    if condition.ndim == 1 and a.ndim > 1:
        condition = condition[(..., *[None] * (a.ndim - 1))]
    return _select_broadcasting(condition, a, b)


def _select_broadcasting(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    check_one_type(a, b)
    return logic.where(condition, a, b)


def _quantize(
    x: Tensor,
    *,
    quantizations: Sequence[Quantization | None],
    quantization: Quantization | None,
    dtype: DType,
) -> Tensor:
    if quantization is None:
        raise UnsupportedError("its output must be an integer with a scale")
    if (source := quantizations[0]) and dtype == INT32 and source.axis is quantization.axis is None:
        # float32 has too few bits for the result.
        ratio = np.divide(source.scale, quantization.scale)
        steps = arithmetic.round_away((as_tensor(x, FLOAT64) - source.zero_point) * ratio)
        return as_tensor(steps + quantization.zero_point, dtype)
    if source:
        x = real_values(x, source)
    elif not dtypes.is_float(x.dtype):
        raise UnsupportedError(f"it cannot rescale an input of {x.dtype}")
    if quantization.axis is not None:
        return stored_values(x, quantization, dtype)
    # Ties round away from zero here.
    steps = arithmetic.round_away(x / as_tensor(quantization.scale, FLOAT32))
    return as_tensor(steps + as_tensor(quantization.zero_point, FLOAT32), dtype)


def _dequantize(x: Tensor) -> Tensor:
    if not dtypes.is_float(x.dtype):
        raise ModelError(f"its input is {x.dtype}, and has no scale")
    return x


def _fake_quantize(x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Tensor:
    if not (2 <= num_bits <= 16 and -math.inf < min < max < math.inf):
        raise ModelError(f"it cannot divide the range from {min} to {max} by {num_bits} bits")
    first, last = int(narrow_range), (1 << num_bits) - 1
    with np.errstate(all="ignore"):
        scale = (np.float32(max) - np.float32(min)) / np.float32(last - first)
        # The range moves so that 0 is one of its steps.
        zero = np.floor(np.clip(first - np.float32(min) / scale, first, last) + np.float32(0.5))
        low, high, inverse = (first - zero) * scale, (last - zero) * scale, 1 / scale
    steps = arithmetic.round_away((arithmetic.clip(x, float(low), float(high)) - float(low)) * float(inverse))
    result: Tensor = steps * float(scale) + float(low)
    return result


def _bucketize(x: Tensor, *, boundaries: Sequence[float]) -> Tensor:
    if list(boundaries) != sorted(boundaries):
        raise ModelError("its boundaries are not sorted")
    return reductions.sum(~(x[..., None] < constant(np.array(boundaries, FLOAT32))), -1)


def _bitcast(x: Tensor, *, dtype: DType) -> Tensor:
    """Between widths, the last axis holds the parts, the lowest first."""
    if dtypes.BOOL in (x.dtype, dtype):
        raise UnsupportedError("the bits of a bool cannot be cast")
    bits, target = types.bitcast(x, dtypes.unsigned_like(x.dtype)), dtypes.unsigned_like(dtype)
    narrow, wide = sorted((bits.dtype, target), key=lambda each: each.itemsize)
    shifts = constant(np.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize).astype(wide))
    if bits.dtype != narrow:
        bits = logic.right_shift(bits[..., None], shifts)
    elif target != narrow:
        if not x.ndim or not guards.must_equal(x.sizes[-1], shifts.sizes[0]):
            raise ModelError(f"the last axis of its input must have size {shifts.sizes[0]}")
        bits = reductions.sum(logic.left_shift(as_tensor(bits, wide), shifts), -1)
    return types.bitcast(as_tensor(bits, target), dtype)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "ABS": arithmetic.absolute,
    "CEIL": arithmetic.ceil,
    "COS": functions.cos,
    "ELU": activations.elu,
    "EXP": functions.exp,
    "FLOOR": arithmetic.floor,
    "HARD_SWISH": activations.hard_swish,
    "LOG": functions.log,
    "LOGICAL_NOT": logic.logical_not,
    "LOGISTIC": functions.sigmoid,
    "NEG": arithmetic.negative,
    "RELU": activations.relu,
    "RELU6": _ACTIVATIONS[3],
    "RELU_0_TO_1": lambda x: arithmetic.clip(x, 0, 1),
    "RELU_N1_TO_1": _ACTIVATIONS[2],
    "ROUND": arithmetic.rint,
    "RSQRT": lambda x: 1 / arithmetic.sqrt(x),
    "SIGN": arithmetic.sign,
    "SIN": functions.sin,
    "SQRT": arithmetic.sqrt,
    "SQUARE": arithmetic.square,
    "TANH": functions.tanh,
    "ZEROS_LIKE": types.zeros_like,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ADD": arithmetic.add,
    "ATAN2": functions.arctan2,
    "BITWISE_XOR": logic.bitwise_xor,
    "DIV": arithmetic.divide_in_type,
    "EQUAL": logic.equal,
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": arithmetic.remainder,
    "GREATER": logic.greater,
    "GREATER_EQUAL": logic.greater_equal,
    "LESS": logic.less,
    "LESS_EQUAL": logic.less_equal,
    "LOGICAL_AND": logic.logical_and,
    "LOGICAL_OR": logic.logical_or,
    "MAXIMUM": arithmetic.maximum,
    "MINIMUM": arithmetic.minimum,
    "MUL": arithmetic.multiply,
    "NOT_EQUAL": logic.not_equal,
    "POW": arithmetic.power,
    "PRELU": activations.prelu,
    "RIGHT_SHIFT": _right_shift,
    "SQUARED_DIFFERENCE": arithmetic.squared_difference,
    "SUB": arithmetic.subtract,
}
CONVERTERS: dict[str, Converter] = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    "ADD_N": _add_all,
    "BITCAST": _bitcast,
    "BUCKETIZE": _bucketize,
    "CAST": lambda x, *, dtype: types.cast(x, dtype),
    "DEQUANTIZE": _dequantize,
    "FAKE_QUANT": _fake_quantize,
    "GELU": lambda x, *, approximate=False: activations.gelu(x, "tanh" if approximate else "none"),
    "LEAKY_RELU": lambda x, *, alpha: activations.leaky_relu(x, alpha),
    "QUANTIZE": _quantize,
    "SELECT": _select,
    "SELECT_V2": _select_broadcasting,
}
ON_STORED = frozenset({"BITCAST", "CAST", "FLOOR_DIV", "FLOOR_MOD", "QUANTIZE"})
