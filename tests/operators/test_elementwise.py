"""Element-wise operators against NumPy, on the edge values of every type."""

import math
import operator
from fractions import Fraction

import ml_dtypes
import mpmath
import numpy as np
import pytest
from scipy import special

import inloco as il
from tests.helpers.edge_values import (
    BFLOAT16,
    FLOATS,
    INTEGERS,
    TYPES,
    assert_same,
    check_expressions,
    edge_pairs,
    edge_values,
    is_float,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
BINARY = [
    *COMPARISONS,
    *["add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "copysign"],
    *["maximum", "minimum", "logical_and", "logical_or", "logical_xor"],
]
BITS = ["bitwise_and", "bitwise_or", "bitwise_xor"]
UNARY = [
    *["negative", "positive", "absolute", "sign", "square", "sqrt", "floor", "ceil", "trunc", "rint", "copy"],
    *["isnan", "isinf", "isposinf", "isneginf", "isfinite", "logical_not", "zeros_like", "ones_like"],
]
NOT_FOR_BOOL = {"subtract", "negative", "positive", "sign"}


def numpy_result(name, *operands):
    """NumPy has no bfloat16 of its own: that type is computed in float32, and rounded."""
    if operands[0].dtype != BFLOAT16:
        return getattr(np, name)(*operands)
    result = getattr(np, name)(*(each.astype("float32") for each in operands))
    return result.astype(BFLOAT16) if result.dtype == "float32" else result


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.sweep
def test_exact_operators(dtype, target):
    a, b = edge_pairs(dtype)
    binary, unary = list(BINARY), list(UNARY)
    if not is_float(dtype):
        binary += [*BITS, "left_shift", "right_shift"]
        unary += ["invert", "bitwise_count"]
    else:
        unary += ["reciprocal"]
    if dtype == "bool":
        binary, unary = ([name for name in names if name not in NOT_FOR_BOOL] for names in (binary, unary))
    results = il.jit(
        lambda a, b: [getattr(il, name)(a, b) for name in binary] + [getattr(il, name)(a) for name in unary]
    )(a, b)
    for name, result in zip(binary + unary, results, strict=True):
        expected = numpy_result(name, *((a, b) if name in binary else (a,)))
        # Which of two equal zeros NumPy's maximum gives depends on the processor.
        assert_same(result, expected, name, zero_signs=name not in ("maximum", "minimum"))


def wrapped(values, dtype):
    return np.array([value % 2**64 for value in values], "uint64").astype(dtype)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.sweep
def test_integer_operators_against_python_ints(dtype, target):
    def quotient(a, b):
        return int(Fraction(a, b)) if b else 0

    def power(a, b):
        return pow(a, b, 2**64) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0

    cases = [
        (il.truncate_divide, quotient),
        (il.power, power),
        (il.midpoint, lambda a, b: (a + b) // 2),
        (il.squared_difference, lambda a, b: (a - b) ** 2),
        (il.prelu, lambda a, b: a * b if a < 0 else a),
        (lambda a, b: il.reciprocal(a), lambda a, b: quotient(1, a)),
        (lambda a, b: il.relu(a), lambda a, b: max(a, 0)),
        (lambda a, b: a**3, lambda a, b: a**3),
        (lambda a, b: il.round_away(a) + il.round(b, 2), operator.add),
        (lambda a, b: il.clip(a, b, 7), lambda a, b: min(max(a, b), 7)),
        (lambda a, b: il.clip(a, -(2**70), 2**70), lambda a, b: a),
        (lambda a, b: il.where(a, b, 5), lambda a, b: b if a else 5),
    ]
    a, b = edge_pairs(dtype)
    results = il.jit(lambda a, b: [ours(a, b) for ours, _ in cases])(a, b)
    for number, (result, (_, meaning)) in enumerate(zip(results, cases, strict=True)):
        assert_same(result, wrapped(map(meaning, a.tolist(), b.tolist()), dtype), number)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.sweep
def test_float_operators_that_numpy_lacks(dtype, target):
    a, b = edge_pairs(dtype)
    bits, wide = f"uint{8 * dtype.itemsize}", np.promote_types(dtype, "float32")
    x, y = a.astype(wide), b.astype(wide)
    away = [
        math.copysign(int(abs(Fraction(v)) + Fraction(1, 2)), v) if math.isfinite(v) else v
        for v in x.tolist()
    ]
    cases = [
        (il.truncate_divide, np.trunc((x / y).astype(dtype).astype(wide)).astype(dtype)),
        (il.midpoint, ((x + y) / 2).astype(dtype)),
        (il.squared_difference, np.square((x - y).astype(dtype).astype(wide)).astype(dtype)),
        (il.prelu, np.where(x < 0, x * y, x).astype(dtype)),
        (lambda a, b: il.round_away(a), np.array(away).astype(dtype)),
        (lambda a, b: il.round(a), np.rint(x).astype(dtype)),
        (lambda a, b: il.where(a, b, a), np.where(x != 0, b, a)),
        (lambda a, b: il.clip(a, 0.5, 2.5), np.clip(x, 0.5, 2.5).astype(dtype)),
        (lambda a, b: il.bitcast(il.invert(a), bits), ~a.view(bits)),
        (lambda a, b: il.bitwise_count(a), np.bitwise_count(a.view(bits))),
        *(
            (
                lambda a, b, name=name: il.bitcast(getattr(il, name)(a, b), bits),
                getattr(np, name)(a.view(bits), b.view(bits)),
            )
            for name in BITS
        ),
    ]
    results = il.jit(lambda a, b: [ours(a, b) for ours, _ in cases])(a, b)
    for number, (result, (_, expected)) in enumerate(zip(results, cases, strict=True)):
        assert_same(result, expected, number)


FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{
        name: getattr(np, name)
        for plain in ("sin", "cos", "tan")
        for name in (plain, f"{plain}h", f"arc{plain}", f"arc{plain}h")
    },
    "erf": special.erf,
    "erfc": np.vectorize(math.erfc),
    "sigmoid": special.expit,
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.sweep
def test_elementary_functions(dtype):
    a, b = edge_pairs(dtype)
    x, y = a.astype("float64"), b.astype("float64")
    expected = {name: meaning(x) for name, meaning in FUNCTIONS.items()}
    expected |= {"arctan2": np.arctan2(x, y), "power": np.power(x, y)}
    results = il.jit(lambda a, b: [*(getattr(il, name)(a) for name in FUNCTIONS), il.arctan2(a, b), a**b])(
        a, b
    )
    for (name, wanted), result in zip(expected.items(), results, strict=True):
        assert_same(result, wanted.astype(dtype), name, ulps=1 if dtype.itemsize == 2 else 4)


ACTIVATIONS = {
    "relu": ((), lambda x: np.maximum(x, 0)),
    "linear": ((0.5, 0.25), lambda x: 0.5 * x + 0.25),
    "leaky_relu": ((1.5,), lambda x: np.where(x < 0, 1.5 * x, x)),
    "thresholded_relu": ((1.5,), lambda x: np.where(x <= 1.5, 0, x)),
    "elu": ((0.75,), lambda x: np.where(x < 0, 0.75 * np.expm1(x), x)),
    "celu": ((0.5,), lambda x: np.maximum(x, 0) + np.minimum(0, 0.5 * np.expm1(x / 0.5))),
    "selu": ((1.5, 0.75), lambda x: 0.75 * np.where(x < 0, 1.5 * np.expm1(x), x)),
    "hard_sigmoid": ((0.25, 0.5), lambda x: np.clip(0.25 * x + 0.5, 0, 1)),
    "hard_swish": ((0.25, 0.5), lambda x: x * np.clip(0.25 * x + 0.5, 0, 1)),
    "swish": ((0.5,), lambda x: x * special.expit(0.5 * x)),
    "scaled_tanh": ((1.5, 0.5), lambda x: 1.5 * np.tanh(0.5 * x)),
    "softplus": ((0.5,), lambda x: np.logaddexp(0, 0.5 * x) / 0.5),
    "parametric_softplus": ((1.5, 0.5), lambda x: 1.5 * np.logaddexp(0, 0.5 * x)),
    "softsign": ((), lambda x: np.where(np.isinf(x), np.sign(x), x / (1 + np.abs(x)))),
    "shrink": ((1.5, 0.25), lambda x: np.where(np.abs(x) <= 1.5, 0, x - 0.25 * np.sign(x))),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations(dtype):
    a = np.concatenate([edge_values(dtype), (np.arange(-160, 161) / 16).astype(dtype)])
    results = il.jit(lambda x: [getattr(il, name)(x, *row[0]) for name, row in ACTIVATIONS.items()])(a)
    for (name, (_, meaning)), result in zip(ACTIVATIONS.items(), results, strict=True):
        # The 4 ULP of an elementary function, and the roundings around it.
        assert_same(result, meaning(a.astype("float64")).astype(dtype), name, 1 if dtype.itemsize == 2 else 6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gelu_and_mish(dtype):
    a = np.array([np.nan, np.inf, 1e4, -1e4, *np.arange(-160, 161) / 16]).astype(dtype)
    x = a.astype("float64")
    expected = [
        np.where(np.isfinite(x), [float(each * mpmath.ncdf(each)) for each in np.nan_to_num(x, posinf=0)], x),
        x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        x * np.tanh(np.logaddexp(0, x)),
    ]
    # Below 0 the oracle's own 1 + tanh cancels, so its error is one of last places at 1.
    slacks = 0, 4 * np.finfo(np.promote_types(dtype, "float32")).eps, 0
    results = il.jit(lambda x: (il.gelu(x), il.gelu(x, "tanh"), il.mish(x)))(a)
    for result, wanted, slack in zip(results, expected, slacks, strict=True):
        assert_same(result, wanted.astype(dtype), ulps=1 if dtype.itemsize == 2 else 6, slack=slack)


def test_gelu_keeps_its_negative_tail():
    x = np.float32([-5, -6, -10])
    np.testing.assert_allclose(il.gelu(x), [-1.4332579e-6, -5.9195259e-9, -7.6198530e-23], rtol=1e-6)
    inner = math.sqrt(8 / math.pi) * (x.astype(float) + 0.044715 * x.astype(float) ** 3)
    np.testing.assert_allclose(il.gelu(x, "tanh"), x * special.expit(inner), rtol=2e-5)


def test_default_parameters_of_activations():
    x = np.linspace(-4, 4, 33)
    expected = {
        "leaky_relu": np.where(x < 0, 0.01 * x, x),
        "thresholded_relu": np.where(x > 1, x, 0),
        "selu": 1.0507009873554805 * np.where(x < 0, 1.6732632423543772 * np.expm1(x), x),
        "hard_sigmoid": np.clip(0.2 * x + 0.5, 0, 1),
        "hard_swish": x * np.clip(x * (1 / 6) + 0.5, 0, 1),
        "shrink": np.where(np.abs(x) > 0.5, x, 0),
    }
    results = il.jit(lambda x: [getattr(il, name)(x) for name in expected])(x)
    for (name, wanted), result in zip(expected.items(), results, strict=True):
        assert_same(result, wanted, name, ulps=6)


def test_shrink_keeps_every_bit_of_a_64_bit_integer():
    x = np.array([2**62 + 1, -(2**62) - 1, 3, -3, 1, 0])
    assert il.shrink(x, 1.5, 2).tolist() == [2**62 - 1, -(2**62) + 1, 1, -1, 0, 0]
    assert il.shrink(x, 1.5, 1.5).tolist() == [2**62 - 1, -(2**62) + 1, 1, -1, 0, 0]
    assert il.shrink(np.array([-100, 100, 1], "int8"), 0.5, 2.5).tolist() == [-97, 97, -1]


NUMPY_TYPES = [dtype for dtype in TYPES if dtype != BFLOAT16]


@pytest.mark.parametrize("dtype", NUMPY_TYPES, ids=str)
@pytest.mark.sweep
def test_mixed_types_promote_as_numpy(dtype):
    others = {other.name + "_": np.resize(edge_values(other), (26, 1)) for other in NUMPY_TYPES}
    lines = [form.format(name) for name in others for form in ("x + {}", "x < {}")]
    check_expressions(lines, x=edge_values(dtype), **others)


@pytest.mark.parametrize("dtype", NUMPY_TYPES, ids=str)
@pytest.mark.sweep
def test_result_types_of_every_pair(dtype):
    """Tracing alone, which compiles nothing."""
    names = [*BINARY, *BITS, "left_shift", "right_shift", "power", "arctan2"]
    checked = []

    def trace(a, *tensors):
        example = np.ones(1, a.dtype)
        for name in UNARY + [name for name in FUNCTIONS if hasattr(np, name)]:
            if a.dtype != "bool" or name not in NOT_FOR_BOOL:
                assert getattr(il, name)(a).dtype == getattr(np, name)(example).dtype, (name, a.dtype)
        for b in (*tensors, True, 5, 2.5):
            other = np.ones(1, b.dtype) if hasattr(b, "dtype") else b
            for name in names:
                try:
                    expected = getattr(np, name)(example, other).dtype
                except TypeError:
                    continue
                checked.append((name, a.dtype, other, getattr(il, name)(a, b).dtype, expected))

    il.jit(trace)(*(np.ones(1, each) for each in (dtype, *NUMPY_TYPES)))
    assert len(checked) > 250
    assert [case for case in checked if case[-1] != case[-2]] == []


def test_bfloat16_promotes_as_float16_does():
    def trace(x, *others):
        return [x + other for other in (*others, 1, 1.5)]

    others = [np.ones(1, name) for name in ("bool", "int8", "int16", "int32", "float16", "float32")]
    results = il.jit(trace)(np.ones(1, BFLOAT16), *others)
    expected = ["bfloat16", "bfloat16", "float32", "float64", "float32", "float32", "bfloat16", "bfloat16"]
    assert [result.dtype.name for result in results] == expected


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "uint64", "float16", "float32"])
@pytest.mark.sweep
def test_python_numbers_written_out_or_passed_in(dtype):
    forms = ["x + {}", "{} - x", "x / {}", "x // {}", "x <= {}", "np.where(x, {}, x)", "np.maximum(x, {})"]
    lines = [form.format(number) for form in forms for number in ("3", "0.1", "whole", "fraction")]
    check_expressions(
        [*lines, "x * np.float32(2)", "x + np.int8(2)"], x=edge_values(dtype), whole=3, fraction=0.1
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
@pytest.mark.sweep
def test_comparisons_with_ints_out_of_range(dtype):
    x = edge_values(dtype)
    numbers = [-(2**70), -129, -1, 127, 256, 2**63, 2**64 - 1, 2**64]

    def compare(x, number):
        return [getattr(np, name)(*pair) for name in COMPARISONS for pair in ((x, number), (number, x))]

    passed_in = il.jit(compare)
    written_out = il.jit(lambda x: compare(x, -129) + compare(x, 2**64))(x)
    results = [*written_out, *(result for number in numbers for result in passed_in(x, number))]
    expected = [result for number in (-129, 2**64, *numbers) for result in compare(x, number)]
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted)


def test_a_number_that_does_not_fit():
    x = np.array([1, 2], "uint8")
    for call in (lambda: il.add(x, 256), lambda: il.jit(lambda x: x * -1)(x), lambda: il.power(x, -1)):
        with pytest.raises(il.ArgumentError, match="does not fit uint8"):
            call()
    assert_same(il.add(x.astype("float16"), 1e6), np.full(2, np.inf, "float16"))
    assert_same(il.divide(x, 1000), x / 1000)


def test_an_exponent_gives_the_same_bits_however_it_is_passed():
    x, exponents = edge_values("float32"), (2, 3, 1, 0.5, -1, 0, 2.5)
    passed_in = il.jit(lambda x, exponent: x**exponent)
    for exponent, result in zip(exponents, il.jit(lambda x: [x**each for each in exponents])(x), strict=True):
        assert_same(passed_in(x, exponent), result, exponent)
        assert_same(result, (x.astype("float64") ** exponent).astype("float32"), exponent, ulps=4)


@pytest.mark.parametrize("dtype", ["int32", "float16", "float32", "float64"])
def test_round_and_clip(dtype):
    x = (np.arange(-60, 61) * 4.125).astype(dtype)
    lines = [f"np.round(x, {decimals})" for decimals in (-2, -1, 0, 1, 2)]
    lines += [
        "np.clip(x, 3, 1)",
        "np.clip(x, None, 2)",
        "np.clip(x, 0.5, None)",
        "np.clip(x, -x, 9)",
        "x.clip()",
    ]
    check_expressions([*lines, "np.clip(x, np.nan, 1)", "np.full_like(x, 2.5)"], x=x)


def nearest_float(value, dtype):
    """A Python number rounded once, in exact arithmetic."""
    if value == 0 or not math.isfinite(value):
        return float(value)
    limits = ml_dtypes.finfo(dtype)
    exponent = abs(value).bit_length() - 1 if isinstance(value, int) else math.frexp(value)[1] - 1
    spacing = Fraction(2) ** (max(exponent, int(limits.minexp)) - int(limits.nmant))
    size = round(abs(Fraction(value)) / spacing) * spacing
    return math.copysign(math.inf if size > float(limits.max) else size, value)


def exact_cast(values, dtype):
    numbers = values.astype("float64").tolist() if is_float(values.dtype) else values.tolist()
    if dtype == "bool":
        return np.array([number != 0 for number in numbers])
    if is_float(dtype):
        return np.array([nearest_float(number, dtype) for number in numbers]).astype(dtype)
    if not is_float(values.dtype):
        return wrapped(numbers, dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return np.array([0 if math.isnan(each) else int(min(max(each, low), high)) for each in numbers], dtype)


@pytest.mark.parametrize("source", TYPES, ids=str)
@pytest.mark.sweep
def test_cast_to_every_type(source, target):
    # Powers of two, and the ties of each float type after them, each with its neighbours.
    marks = [
        sign * (2**power + 2**power // 2**bit + nudge)
        for power in (7, 8, 15, 16, 25, 31, 32, 54, 62, 63, 64)
        for bit in (8, 11, 24, 53, 99)
        for nudge in (-1, 0, 1)
        for sign in (1, -1)
    ]
    extra = (
        np.array([*map(float, marks), 65519.99, 65520, -0.9]) if is_float(source) else wrapped(marks, source)
    )
    x = np.concatenate([edge_values(source), extra.astype(source)])
    for dtype, result in zip(TYPES, il.jit(lambda x: [il.cast(x, each) for each in TYPES])(x), strict=True):
        assert_same(result, exact_cast(x, dtype), dtype)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_every_16_bit_float_widens_and_narrows(dtype, target):
    every = np.arange(65536, dtype="uint16").view(dtype)
    assert_same(il.cast(every, "float32"), every.astype("float32"))
    finite = int(np.array(np.inf, dtype).view("uint16"))
    steps = every[: finite + 1].astype("float64")
    steps[-1] = 2 * steps[-2] - steps[-3]
    below = np.arange(finite, dtype="uint16")
    expected = np.concatenate([below, below, below + (below & 1), below + 1])
    for source in ("float32", "float64"):
        ties = ((steps[:-1] + steps[1:]) / 2).astype(source)
        x = np.concatenate(
            [steps[:-1].astype(source), np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)]
        )
        assert_same(il.cast(x, dtype).view("uint16"), expected)
        assert_same(il.cast(-x, dtype).view("uint16"), expected | 0x8000)
