"""DirectML's element-wise operators, activations and padding against their formulas in NumPy."""

import importlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import inloco as il
from inloco import TensorDesc
from inloco.directml import OPERATOR_TYPES, compile_operator
from tests.helpers.edge_values import assert_same, edge_pairs, is_float, sample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

F = ["float32", "float16"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
S32 = [*F, "int8", "int16", "int32"]
S = [*S32, "int64"]
N32 = S32 + UNSIGNED[:3]
N = S + UNSIGNED
ALL = [*N, "float64"]
L = ["uint8", "uint32"]
AB = ("ATensor", "BTensor")


@dataclass
class Case:
    """`meaning` takes float64 or Python ints, or with `on_bits` the stored bits."""

    meaning: object
    types: list
    fields: dict
    inputs: tuple = ("InputTensor",)
    in_place: bool = True
    scale_bias: bool = False
    output: str | None = None
    on_bits: bool = False


def scaled(meaning, types=F, **fields):
    return Case(meaning, types, fields, scale_bias=True)


def unary(meaning, types=F, **fields):
    return Case(meaning, types, fields)


def binary(meaning, types=N, **rest):
    return Case(meaning, types, {}, AB, **rest)


def quotient(a, b):
    if a.dtype != object:
        return a / b
    return np.where(b == 0, 0, np.sign(a * b) * (abs(a) // np.where(b == 0, 1, abs(b))))


def modulus(a, b, floors):
    if a.dtype != object:
        return np.remainder(a, b) if floors else np.fmod(a, b)
    return np.where(b == 0, 0, a % np.where(b == 0, 1, b) if floors else a - b * quotient(a, b))


def power(a, b):
    if a.dtype != object:
        return a**b
    return np.frompyfunc(lambda x, y: pow(x, y, 2**64) if y >= 0 else x ** (y % 2) * (abs(x) == 1), 2, 1)(
        a, b
    )


def ramp(x):
    return np.maximum(0, np.minimum(0.25 * x + 0.5, 1))


def hardmax(x, axes):
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    rows = moved.reshape(*moved.shape[: -len(axes)], -1)
    marks = np.arange(rows.shape[-1]) == rows.argmax(-1)[..., None]
    return np.moveaxis(marks.reshape(moved.shape), range(-len(axes), 0), axes)


PLAIN = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
ELEMENT_WISE = {
    **{name.upper(): scaled(getattr(np, name)) for name in [*PLAIN, "exp", "log", "sqrt", "ceil", "floor"]},
    **{f"A{name.upper()}": scaled(getattr(np, f"arc{name}")) for name in PLAIN},
    "ERF": scaled(special.erf),
    "RECIP": scaled(lambda x: 1 / x),
    "IDENTITY": scaled(lambda x: x, ALL),
    "ABS": scaled(abs, S),
    "NEGATE": unary(lambda x: -x, S),
    "SIGN": unary(lambda x: np.where(x < 0, -1, np.where(x > 0, 1, 0)), N),
    "ROUND": unary(np.rint, RoundingMode="HALVES_TO_NEAREST_EVEN"),
    "CLIP": scaled(lambda x: np.maximum(1, np.minimum(x, 6)), N, Min=1, Max=6.0),
    "CLIP1": scaled(lambda x: np.maximum(1, np.minimum(x, 6)), N, Min=1, Max=6),
    "THRESHOLD": scaled(lambda x: np.maximum(x, 2), N32, Min=2),
    "CONSTANT_POW": scaled(lambda x: x**3, N32, Exponent=3),
    "POW": Case(power, N32, {}, ("InputTensor", "ExponentTensor"), scale_bias=True),
    "ADD": binary(np.add),
    "ADD1": binary(np.add, F),
    "SUBTRACT": binary(np.subtract),
    "MULTIPLY": binary(np.multiply),
    "DIVIDE": binary(quotient),
    "MAX": binary(np.maximum),
    "MIN": binary(np.minimum),
    "MEAN": binary(lambda a, b: (a + b) // 2 if a.dtype == object else (a + b) / 2, [*F, "int32", "uint32"]),
    "DIFFERENCE_SQUARE": binary(lambda a, b: (a - b) * (a - b), [*F, "int32", "uint32"]),
    "MODULUS_TRUNCATE": binary(lambda a, b: modulus(a, b, False)),
    "MODULUS_FLOOR": binary(lambda a, b: modulus(a, b, True)),
    "ATAN_YX": binary(np.arctan2, F),
    "LOGICAL_AND": binary(lambda a, b: (a != 0) & (b != 0), L),
    "LOGICAL_OR": binary(lambda a, b: (a != 0) | (b != 0), L),
    "LOGICAL_XOR": binary(lambda a, b: (a != 0) ^ (b != 0), L),
    "LOGICAL_NOT": unary(lambda x: x == 0, L),
    "LOGICAL_EQUALS": binary(np.equal, in_place=False, output="uint8"),
    "LOGICAL_GREATER_THAN": binary(np.greater, in_place=False, output="uint32"),
    "LOGICAL_LESS_THAN": binary(np.less, in_place=False, output="uint8"),
    "LOGICAL_GREATER_THAN_OR_EQUAL": binary(np.greater_equal, in_place=False, output="uint8"),
    "LOGICAL_LESS_THAN_OR_EQUAL": binary(np.less_equal, in_place=False, output="uint32"),
    "IS_NAN": Case(np.isnan, F, {}, in_place=False, output="uint32"),
    "IS_INFINITY": Case(np.isinf, F, {"InfinityMode": "EITHER"}, in_place=False, output="uint8"),
    "IF": Case(np.where, ALL, {}, ("ConditionTensor", *AB), in_place=False, on_bits=True),
    "BIT_AND": binary(np.bitwise_and, ALL, on_bits=True),
    "BIT_OR": binary(np.bitwise_or, ALL, on_bits=True),
    "BIT_XOR": binary(np.bitwise_xor, ALL, on_bits=True),
    "BIT_NOT": Case(np.invert, ALL, {}, on_bits=True),
    "BIT_COUNT": Case(np.bitwise_count, ALL, {}, in_place=False, output="uint32", on_bits=True),
    "BIT_SHIFT_LEFT": binary(np.left_shift, UNSIGNED, on_bits=True),
    "BIT_SHIFT_RIGHT": binary(np.right_shift, UNSIGNED, on_bits=True),
}
FUSABLE = {
    "IDENTITY": unary(lambda x: x),
    "LINEAR": unary(lambda x: 0.5 * x + 0.25, Alpha=0.5, Beta=0.25),
    "RELU": unary(lambda x: np.maximum(x, 0), S32),
    "LEAKY_RELU": unary(lambda x: np.where(x >= 0, x, 1.5 * x), Alpha=1.5),
    "THRESHOLDED_RELU": unary(lambda x: np.where(x <= 1.5, 0, x), Alpha=1.5),
    "ELU": unary(lambda x: np.where(x >= 0, x, 0.75 * np.expm1(x)), Alpha=0.75),
    "CELU": unary(lambda x: np.maximum(0, x) + np.minimum(0, 0.5 * np.expm1(x / 0.5)), Alpha=0.5),
    "SCALED_ELU": unary(lambda x: 0.75 * np.where(x > 0, x, 1.5 * np.expm1(x)), Alpha=1.5, Gamma=0.75),
    "SIGMOID": unary(lambda x: 1 / (1 + np.exp(-x))),
    "HARD_SIGMOID": unary(ramp, Alpha=0.25, Beta=0.5),
    "TANH": unary(np.tanh),
    "SCALED_TANH": unary(lambda x: 1.5 * np.tanh(0.5 * x), Alpha=1.5, Beta=0.5),
    "SOFTPLUS": unary(lambda x: np.log1p(np.exp(2 * x)) / 2, Steepness=2),
    "PARAMETRIC_SOFTPLUS": unary(lambda x: 1.5 * np.log1p(np.exp(0.5 * x)), Alpha=1.5, Beta=0.5),
    "SOFTSIGN": unary(lambda x: x / (1 + abs(x))),
    "SHRINK": unary(lambda x: np.where(abs(x) <= 1.5, 0, x - np.sign(x)), N32, Bias=1, Threshold=1.5),
    "GELU": unary(lambda x: x * special.ndtr(x)),
}
ACTIVATIONS = {
    **FUSABLE,
    "PARAMETERIZED_RELU": Case(
        lambda x, s: np.where(x >= 0, x, s * x), S32, {}, ("InputTensor", "SlopeTensor")
    ),
    "SWISH": unary(lambda x: x / (1 + np.exp(-0.5 * x)), SigmoidInputScale=0.5),
    "HARD_SWISH": unary(lambda x: x * ramp(x), Alpha=0.25, Beta=0.5),
}
CASES = {f"ELEMENT_WISE_{name}": case for name, case in ELEMENT_WISE.items()}
CASES |= {f"ACTIVATION_{name}": case for name, case in ACTIVATIONS.items()}
OVER_AXES = {"SOFTMAX": special.softmax, "LOG_SOFTMAX": special.log_softmax, "HARDMAX": hardmax}


def described(array):
    return TensorDesc(array.shape, array.dtype)


def operands(case, dtype):
    if is_float(dtype):
        values = np.array([np.nan, -0.0, -5.5, 4.25, 3, *np.arange(-10, 11) / 4, 0.875], dtype)
        a, b = np.repeat(values, values.size), np.tile(values, values.size)
    else:
        a, b = edge_pairs(dtype)
    return [[a], [a, b], [sample(a.shape, "uint8"), a, b]][len(case.inputs) - 1]


def program_for(name, arrays, **fields):
    case, dtype = CASES[name], arrays[-1].dtype
    if name == "ELEMENT_WISE_CLIP1":
        fields["MinMaxDataType"] = dtype.name.upper()
    fields |= case.fields | dict(zip(case.inputs, map(described, arrays), strict=True))
    return compile_operator(name, OutputTensor=TensorDesc(arrays[0].shape, case.output or dtype), **fields)


def expected_for(case, arrays, scale=1, bias=None):
    dtype = arrays[-1].dtype
    if case.on_bits:
        result = case.meaning(*(each.view(f"u{each.itemsize}") for each in arrays))
        return result.astype(case.output) if case.output else result.view(dtype)
    first, *others = (each.astype("float64" if is_float(dtype) else object) for each in arrays)
    result = case.meaning(first if bias is None else first * scale + bias, *others)
    if not is_float(dtype):
        result = np.array([int(each) % 2**64 for each in result], "uint64")
    return result.astype(case.output or dtype)


def assert_close(actual, expected, name):
    ulps = 0 if name in CASES and CASES[name].on_bits else 1 if actual.itemsize == 2 else 6
    assert_same(actual, expected, name, ulps)


def test_every_type_is_tested():
    over_axes = [f"ACTIVATION_{name}{suffix}" for name in OVER_AXES for suffix in ("", "1")]
    tested = {*CASES, *over_axes, "PADDING", "PADDING1"}
    for path in Path(__file__).parent.glob("test_*.py"):
        tested.update(getattr(importlib.import_module(f".{path.stem}", __package__), "TESTED", ()))
    assert sorted(tested) == list(OPERATOR_TYPES)
    assert len(OPERATOR_TYPES) == 177


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_values_and_in_place(name):
    case = CASES[name]
    arrays = operands(case, case.types[0])
    program, expected = program_for(name, arrays), expected_for(case, arrays)
    assert (list(program.inputs), list(program.outputs)) == (list(case.inputs), ["OutputTensor"])
    assert_close(program(*arrays), expected, name)
    for position in range(len(arrays) * case.in_place):
        copies = [each.copy() for each in arrays]
        binding = program.bind(*copies, out=copies[position])
        binding.dispatch()
        assert binding.scratch_bytes == 0
        assert_close(copies[position], expected, name)


@pytest.mark.parametrize("dtype", ALL)
@pytest.mark.sweep
def test_allowed_types_and_no_others(dtype):
    """The programs are called inside one function, so that they share a compilation."""
    accepted = {}
    for name, case in CASES.items():
        arrays = operands(case, dtype)
        if dtype in case.types:
            accepted[name] = program_for(name, arrays)
        else:
            with pytest.raises(il.DTypeError, match=f"{name} at .*Tensor must be one of .*not {dtype}"):
                program_for(name, arrays)
    condition, a, b = operands(CASES["ELEMENT_WISE_IF"], dtype)
    results = il.jit(
        lambda c, a, b: [each(*[(a,), (a, b), (c, a, b)][len(each.inputs) - 1]) for each in accepted.values()]
    )(condition, a, b)
    for name, result in zip(accepted, results, strict=True):
        assert_close(result, expected_for(CASES[name], operands(CASES[name], dtype)), name)


@pytest.mark.parametrize("dtype", F)
def test_scale_bias_acts_on_the_input(dtype):
    programs = {}
    for name, case in CASES.items():
        if case.scale_bias:
            programs[name] = program_for(name, operands(case, dtype), ScaleBias=(0.5, 0.375))
        else:
            with pytest.raises(il.ArgumentError, match="there is no field ScaleBias"):
                program_for(name, operands(case, case.types[0]), ScaleBias=(1, 0))
    arrays = operands(CASES["ELEMENT_WISE_POW"], dtype)
    results = il.jit(lambda *arrays: [each(*arrays[: len(each.inputs)]) for each in programs.values()])(
        *arrays
    )
    for name, result in zip(programs, results, strict=True):
        assert_close(result, expected_for(CASES[name], operands(CASES[name], dtype), 0.5, 0.375), name)


@pytest.mark.parametrize("dtype", F)
def test_fused_activations(dtype):
    a, b = operands(CASES["ELEMENT_WISE_ADD1"], dtype)
    programs = [
        program_for(
            "ELEMENT_WISE_ADD1",
            [a, b],
            FusedActivation=(f"ACTIVATION_{name}", case.fields) if case.fields else f"ACTIVATION_{name}",
        )
        for name, case in FUSABLE.items()
    ]
    results = il.jit(lambda a, b: [program(a, b) for program in programs])(a, b)
    for (name, case), result in zip(FUSABLE.items(), results, strict=True):
        assert_close(result, case.meaning(a.astype("float64") + b).astype(dtype), name)
    binding = programs[2].bind(a, a, out=a)
    expected = np.maximum(a + a, 0)
    binding.dispatch()
    assert (binding.scratch_bytes, programs[2].kernel_count) == (0, 1)
    assert_close(a, expected, "RELU")


@pytest.mark.parametrize("name", OVER_AXES)
@pytest.mark.parametrize(
    ("shape", "axes", "dtype"), [((1, 1, 5, 19), None, "float32"), ((3, 4, 5), (0, 2), "float16")]
)
def test_activations_over_axes(name, shape, axes, dtype):
    x = sample(shape, dtype)
    result = run(f"ACTIVATION_{name}1", x, Axes=axes) if axes else run(f"ACTIVATION_{name}", x)
    assert_close(result, OVER_AXES[name](x.astype("float64"), axes or (3,)).astype(dtype), name)


def run(name, *arrays, output=None, **fields):
    names = ("InputTensor", "ExponentTensor") if len(arrays) == 1 or name.endswith("POW") else AB
    fields |= dict(zip(names, map(described, arrays), strict=False))
    return compile_operator(name, OutputTensor=output or described(arrays[0]), **fields)(*arrays)


def f32(*values):
    return np.array(values, "float32")


def typed(dtype, *values):
    return np.array(values, dtype)


BYTES = TensorDesc((3,), "uint8")
ROUNDED, INFINITE = f32(-2.5, 1.25, 1.75), f32(np.inf, -np.inf, np.nan)


@pytest.mark.parametrize(
    ("name", "arrays", "fields", "expected"),
    [
        ("LOGICAL_AND", [typed("uint8", 2), typed("uint8", 1)], {}, [1]),
        ("BIT_NOT", [f32(1)], {}, typed("uint32", 0xC07FFFFF).view("float32").tolist()),
        ("BIT_XOR", [f32(-1.5), f32(-0.0)], {}, [1.5]),
        ("BIT_AND", [f32(3), f32(5)], {}, [2]),
        ("BIT_COUNT", [f32(1, 0, -0.0)], {"output": BYTES}, [7, 0, 1]),
        ("ROUND", [ROUNDED], {"RoundingMode": "HALVES_TO_NEAREST_EVEN"}, [-2, 1, 2]),
        ("ROUND", [ROUNDED], {"RoundingMode": "TOWARD_ZERO"}, [-2, 1, 1]),
        ("ROUND", [ROUNDED], {"RoundingMode": "TOWARD_INFINITY"}, [-3, 1, 2]),
        ("IS_INFINITY", [INFINITE], {"InfinityMode": "EITHER", "output": BYTES}, [1, 1, 0]),
        ("IS_INFINITY", [INFINITE], {"InfinityMode": "POSITIVE", "output": BYTES}, [1, 0, 0]),
        ("IS_INFINITY", [INFINITE], {"InfinityMode": "NEGATIVE", "output": BYTES}, [0, 1, 0]),
        ("CLIP", [f32(0, 5)], {"Min": 3, "Max": 1}, [3, 3]),
        ("CLIP", [typed("int8", -9, 9)], {"Min": -2.9, "Max": 2.9}, [-2, 2]),
        ("CLIP", [typed("uint8", 0, 255)], {"Min": -np.inf, "Max": 1e39}, [0, 255]),
        ("CLIP", [typed("float16", 0, 4000)], {"Min": 0, "Max": 2049}, [0, 2048]),
        ("CLIP", [typed("int64", 2**40)], {"Min": 0, "Max": 2**24 + 1}, [2**24]),
        (
            "CLIP1",
            [typed("int64", 2**62)],
            {"MinMaxDataType": "INT64", "Min": 0, "Max": 2**53 + 1},
            [2**53 + 1],
        ),
        ("IDENTITY", [typed("float64", 1)], {"ScaleBias": (0.1, 0)}, [float(np.float32(0.1))]),
        ("IDENTITY", [typed("int8", 3, -3, 100)], {"ScaleBias": (1.5, 0)}, [4, -4, 127]),
        ("IDENTITY", [typed("int64", 2**53 + 1)], {"ScaleBias": (1, 0)}, [2**53 + 1]),
        ("IDENTITY", [f32(2)], {"ScaleBias": None, "threads": 1, "device": "cpu"}, [2]),
        ("POW", [typed("int32", 3, 10, -7, 2), f32(19, 9, 3, 0.5)], {}, [3**19, 10**9, -343, 1]),
        ("CONSTANT_POW", [f32(4, 0.25)], {"Exponent": 1.5}, [8, 0.125]),
        ("CONSTANT_POW", [typed("int32", 3, -3, 0)], {"Exponent": 19}, [3**19, -(3**19), 0]),
        ("CONSTANT_POW", [typed("int32", 9, 15, 46340**2)], {"Exponent": 0.5}, [3, 3, 46340]),
        ("CONSTANT_POW", [typed("int8", 2, 1, -1)], {"Exponent": -301}, [0, 1, -1]),
        ("POW", [f32(-1, -2), typed("int32", 2**24 + 1, 2)], {}, [-1, 4]),
        ("POW", [typed("int32", 3, -1), typed("uint32", 19, 2**32 - 1)], {}, [3**19, -1]),
    ],
)
def test_exact_points(name, arrays, fields, expected):
    assert run(f"ELEMENT_WISE_{name}", *arrays, **fields).tolist() == expected


def test_shrink_with_a_negative_threshold():
    assert run("ACTIVATION_SHRINK", f32(-2, -1, 0, 2), Bias=0.5, Threshold=-1).tolist() == [
        -1.5,
        -0.5,
        -0.5,
        1.5,
    ]


def test_strides_broadcast_transpose_and_leave_gaps():
    program = compile_operator(
        "ELEMENT_WISE_SUBTRACT",
        ATensor=TensorDesc((4, 3), "float32", (1, 4)),
        BTensor=TensorDesc((4, 3), "float32", (0, 1)),
        OutputTensor=TensorDesc((4, 3), "float32", (8, 2)),
    )
    a, b, out = np.arange(12, dtype="float32"), f32(10, 20, 30), np.full(32, 99, "float32")
    expected = out.reshape(4, 8).copy()
    expected[:, :6:2] = a.reshape(3, 4).T - b
    program(a, b, out=out)
    assert_same(out, expected.ravel())
    assert_same(program(a, b), np.where(expected == 99, 0, expected).ravel()[:29])


def test_identity_transposes_in_one_buffer():
    x = np.arange(12, dtype="int16")
    program = compile_operator(
        "ELEMENT_WISE_IDENTITY",
        InputTensor=TensorDesc((4, 3), "int16", (1, 4)),
        OutputTensor=TensorDesc((4, 3), "int16", (3, 1)),
    )
    program(x, out=x)
    assert_same(x, np.arange(12, dtype="int16").reshape(3, 4).T.ravel())


def test_gaps_in_place():
    tensor, x = TensorDesc((2, 3), "float32", (6, 1)), -np.arange(9, dtype="float32")
    program = compile_operator("ELEMENT_WISE_ABS", InputTensor=tensor, OutputTensor=tensor, ScaleBias=(2, 1))
    binding = program.bind(x, out=x)
    binding.dispatch()
    assert (binding.scratch_bytes, x.tolist()) == (0, [1, 1, 3, -3, -4, -5, 11, 13, 15])


def padded(name, x, starts, ends, **fields):
    output = TensorDesc([sum(sizes) for sizes in zip(starts, x.shape, ends, strict=True)], x.dtype)
    return run(name, x, output=output, StartPadding=starts, EndPadding=ends, **fields).tolist()


@pytest.mark.parametrize(
    ("mode", "narrow", "wide"),
    [
        ("CONSTANT", "991239", "999991239999999"),
        ("EDGE", "111233", "111111233333333"),
        ("REFLECTION", "321232", "212321232123212"),
        ("SYMMETRIC", "211233", "233211233211233"),
        ("WRAP", "231231", "231231231231231"),
    ],
)
def test_padding_modes(mode, narrow, wide):
    x, fields = typed("int32", 1, 2, 3), {"PaddingMode": mode, "PaddingValue": 9}
    assert padded("PADDING", x, [2], [1], **fields) == list(map(int, narrow))
    assert padded("PADDING1", x, [5], [7], PaddingValueDataType="INT32", **fields) == list(map(int, wide))


def test_padding_values_and_two_axes():
    rows = padded("PADDING1", f32([1, 2, 3], [4, 5, 6]), [1, 1], [0, 2], PaddingMode="REFLECTION")
    assert rows == [[5, 4, 5, 6, 5, 4], [2, 1, 2, 3, 2, 1], [5, 4, 5, 6, 5, 4]]
    assert padded("PADDING", typed("int8", 1), [1], [0], PaddingMode="CONSTANT", PaddingValue=-2.9) == [-2, 1]
    for dtype, value in (("uint64", 2**64 - 1), ("float64", 0.1)):
        fields = {"PaddingMode": "CONSTANT", "PaddingValueDataType": dtype.upper(), "PaddingValue": value}
        assert padded("PADDING1", typed(dtype, 1), [0], [1], **fields) == [1, value]


X = TensorDesc((2, 3), "float32")
IO = {"InputTensor": X, "OutputTensor": X}
ADD = {"ATensor": X, "BTensor": X, "OutputTensor": X}
PAD = IO | {"PaddingMode": "EDGE", "StartPadding": [0, 0], "EndPadding": [0, 0]}
CLIP1 = {"InputTensor": BYTES, "OutputTensor": BYTES, "MinMaxDataType": "UINT8", "Min": 0, "Max": 1}
CUBE = TensorDesc((2, 2, 2), "float32")


@pytest.mark.parametrize(
    ("name", "fields", "error", "text"),
    [
        ("EINSUM", {}, il.ArgumentError, "'EINSUM' is not a supported"),
        ("DML_OPERATOR_ELEMENT_WISE_TAN", IO, il.ArgumentError, "did you mean 'ELEMENT_WISE_TAN'"),
        ([], {}, il.ArgumentError, "not a supported"),
        ("ELEMENT_WISE_TAN", {"InputTensor": X}, il.ArgumentError, "OutputTensor is missing"),
        ("ELEMENT_WISE_TAN", IO | {"Alpha": 1}, il.ArgumentError, "no field Alpha"),
        (
            "ELEMENT_WISE_TAN",
            IO | {"InputTensor": f32(1)},
            il.ArgumentError,
            "InputTensor must be a TensorDesc",
        ),
        ("ELEMENT_WISE_TAN", IO | {"ScaleBias": 2}, il.ArgumentError, "ScaleBias must be a pair"),
        ("ELEMENT_WISE_TAN", IO | {"ScaleBias": (1, "2")}, il.ArgumentError, "ScaleBias must be a number"),
        ("ELEMENT_WISE_TAN", IO | {"threads": 0}, il.ArgumentError, "threads"),
        ("ELEMENT_WISE_TAN", IO | {"device": "abacus"}, il.DeviceError, "abacus"),
        *(
            (
                "ELEMENT_WISE_TAN",
                IO | {"InputTensor": TensorDesc(shape, "float32")},
                il.ShapeError,
                "InputTensor",
            )
            for shape in ((), (1,) * 9, (2, 0), ("rows", 3), (3,))
        ),
        (
            "ELEMENT_WISE_TAN",
            IO | {"OutputTensor": TensorDesc((2, 3), "float32", (0, 1))},
            il.AliasingError,
            "OutputTensor",
        ),
        (
            "ELEMENT_WISE_ADD",
            ADD | {"BTensor": TensorDesc((1, 3), "float32")},
            il.ShapeError,
            "BTensor.*of 0",
        ),
        ("ELEMENT_WISE_ADD", ADD | {"BTensor": TensorDesc((2, 3), "int8")}, il.DTypeError, "BTensor"),
        ("ELEMENT_WISE_LOGICAL_EQUALS", ADD, il.DTypeError, "OutputTensor must be one of uint8, uint32"),
        ("ELEMENT_WISE_ROUND", IO | {"RoundingMode": 0}, il.ArgumentError, "RoundingMode must be one of"),
        ("ELEMENT_WISE_CLIP1", CLIP1 | {"MinMaxDataType": "INT8"}, il.DTypeError, "MinMaxDataType"),
        ("ELEMENT_WISE_CLIP1", CLIP1 | {"Max": 256}, il.ArgumentError, "Max must be a whole number"),
        ("ELEMENT_WISE_CLIP1", CLIP1 | {"Min": 0.5}, il.ArgumentError, "Min must be a whole number"),
        *(
            ("ELEMENT_WISE_ADD1", ADD | {"FusedActivation": value}, il.ArgumentError, "FusedActivation")
            for value in (3, "ACTIVATION_SOFTMAX", "ACTIVATION_ELU", ("ACTIVATION_RELU", {"Alpha": 1}))
        ),
        ("ACTIVATION_ELU", IO | {"Alpha": 10**400}, il.ArgumentError, "Alpha"),
        ("ACTIVATION_SOFTMAX", {"InputTensor": CUBE, "OutputTensor": CUBE}, il.ShapeError, "last two"),
        *(("ACTIVATION_SOFTMAX1", IO | {"Axes": axes}, il.ShapeError, "Axes") for axes in ([], [2], [1, 1])),
        ("PADDING", PAD | {"StartPadding": [0]}, il.ShapeError, "StartPadding"),
        ("PADDING", PAD | {"EndPadding": [0, -1]}, il.ArgumentError, "EndPadding"),
        ("PADDING", PAD | {"EndPadding": [0, 1]}, il.ShapeError, r"OutputTensor must have shape \(2, 4\)"),
        ("PADDING", PAD | {"PaddingMode": "CONSTANT"}, il.ArgumentError, "PaddingValue is missing"),
        ("PADDING", PAD | {"DimensionCount": 2}, il.ArgumentError, "no field DimensionCount"),
    ],
)
def test_refusals_name_the_field_and_the_line(name, fields, error, text):
    operator = name if name in OPERATOR_TYPES else "compile_operator"
    with pytest.raises(error, match=rf"^{operator} at test_elementwise.py:\d+: .*{text}"):
        compile_operator(name, **fields)
