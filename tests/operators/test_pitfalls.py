"""Wrong results that users of other runtimes have reported."""

import numpy as np
import pytest

import inloco as il
from tests.helpers.edge_values import assert_same

# Odd, and long enough for the vector loop, its tail and the split among threads.
LONG = 600_001
MIN = -(2**31)
NAN, INF = np.nan, np.inf


def floats(*values):
    return np.array(values, "float32")


def ints(*values, dtype="int32"):
    return np.array(values, dtype)


DIVISION = [ints(-7, 7, MIN, 5), ints(2, -2, -1, 0)]
# The function, its inputs, its results, and their tolerance in last places.
ELEMENT_WISE = {
    "an overflow that a later operator hides": (
        lambda x: [1 / (1 + il.exp(x))],
        [floats(0, 100)],
        [floats(0.5, 0)],
        0,
    ),
    "a discarded NaN": (lambda x: [il.where(x > 0, il.log(x), 0)], [floats(1, -1, 0)], [floats(0, 0, 0)], 0),
    "a pair of casts": (
        lambda x: [il.cast(il.cast(x, "float16"), "float32")],
        [floats(2049, 70000, 1e-8)],
        [floats(2048, INF, 0)],
        0,
    ),
    "a cast that must round once": (
        lambda x: [il.cast(x, "float16")],
        [np.array([1 + 2.0**-11 + 2.0**-30])],
        [np.array([1.0009765625], "float16")],
        0,
    ),
    "a scalar that must not widen": (lambda x: [1.0 - x], [floats(0.25)], [floats(0.75)], 0),
    "NaN in clip and relu": (
        lambda x: [il.clip(x, -1, 1), il.relu(x)],
        [floats(NAN, -5, 5)],
        [floats(NAN, -1, 1), floats(NAN, 0, 5)],
        0,
    ),
    "bounds that cross": (lambda x: [il.clip(x, 3, 1)], [floats(0, 5)], [floats(1, 1)], 0),
    "softplus at both ends": (
        lambda x: [il.softplus(x)],
        [floats(-30, 0, 90, 1e4)],
        [floats(9.357623e-14, 0.6931472, 90, 1e4)],
        4,
    ),
    "elu near 0": (lambda x: [il.elu(x)], [floats(-1e-9)], [floats(-1e-9)], 4),
    "large angles": (
        lambda x: [il.tan(x), il.cos(x)],
        [floats(1e6, 1e10)],
        [floats(-0.37362444, -0.5583496), floats(0.93675214, 0.87311965)],
        4,
    ),
    "truncating division": (
        lambda a, b: [il.truncate_divide(a, b), il.fmod(a, b)],
        DIVISION,
        [ints(-3, -3, MIN, 0), ints(-1, 1, 0, 0)],
        0,
    ),
    "flooring division": (
        lambda a, b: [a // b, a % b],
        DIVISION,
        [ints(-4, -4, MIN, 0), ints(1, -1, 0, 0)],
        0,
    ),
    "an integer that no float holds": (
        lambda x: [x % 2],
        [ints(2**53 + 1, dtype="int64")],
        [ints(1, dtype="int64")],
        0,
    ),
    "floats to uint8": (
        lambda x: [il.cast(x, "uint8")],
        [floats(-3.7, 2.9, 300, NAN)],
        [ints(0, 2, 255, 0, dtype="uint8")],
        0,
    ),
}


def repeated(values, length):
    return np.tile(values, -(-length // values.size))[:length].copy()


@pytest.mark.parametrize("case", ELEMENT_WISE)
def test_element_wise(case, target):
    function, inputs, expected, ulps = ELEMENT_WISE[case]
    function = il.jit(function)
    for length in (inputs[0].size, LONG):
        results = function(*(repeated(each, length) for each in inputs))
        for result, wanted in zip(results, expected, strict=True):
            assert_same(result, repeated(wanted, length), ulps=ulps)


def test_a_float16_sum_overflows(target):
    normalise = il.jit(lambda x: (il.sum(x * x), x / il.sqrt(il.sum(x * x))))
    for length in (2, LONG):
        total, result = normalise(np.full(length, 200, "float16"))
        assert total == INF
        assert_same(result, np.zeros(length, "float16"))


def test_a_shift_reads_the_old_values(target):
    @il.jit
    def shift(x):
        x[1:] = x[:-1]

    for length in (5, LONG):
        x = np.arange(1, length + 1, dtype="float32")
        shift(x)
        assert_same(x, np.maximum(np.arange(length, dtype="float32"), 1))


def test_an_output_is_not_scratch(target):
    function = il.jit(lambda x: x * x - x)
    for length in (3, LONG):
        x = repeated(floats(1, 2, 3), length)
        assert function(x, out=x) is x
        assert_same(x, repeated(floats(0, 2, 6), length))


def test_assignment_to_a_reversed_slice(target):
    @il.jit
    def assign(v):
        v[:, 3:0:-2] = [1, 2]

    for rows in (2, LONG):
        v = np.zeros((rows, 4), "float32")
        assign(v)
        assert_same(v, np.tile(floats(0, 2, 0, 1), (rows, 1)))


def test_a_negative_step(target):
    function = il.jit(lambda x: x[-2:1:-2])
    assert function(np.arange(8, dtype="float32")).tolist() == [6, 4, 2]
    x = np.arange(LONG, dtype="float32")
    assert_same(function(x), x[-2:1:-2])


@pytest.mark.parametrize(
    ("values", "amounts", "mode", "expected"),
    [
        ([1, 2, 3], (5, 0), "reflect", [2, 1, 2, 3, 2, 1, 2, 3]),
        ([1, 2, 3], (5, 0), "symmetric", [2, 3, 3, 2, 1, 1, 2, 3]),
        ([1, 2, 3], (5, 0), "wrap", [2, 3, 1, 2, 3, 1, 2, 3]),
        ([7], (2, 2), "reflect", [7, 7, 7, 7, 7]),
        ([1, 2, 3, 4], (-2, 2), "reflect", [3, 4, 3, 4]),
    ],
)
def test_padding(values, amounts, mode, expected, target):
    assert il.pad(floats(*values), amounts, mode).tolist() == expected
    rows = np.arange(LONG // 5 + 1, dtype="float32")[:, None]
    assert_same(il.pad(rows + floats(*values), ((0, 0), amounts), mode), rows + floats(*expected))


@pytest.mark.parametrize(
    ("function", "taken", "refused"),
    [
        (lambda n: np.arange(n, 300, dtype="u1"), 254, -3),
        (lambda n: np.arange(n, 257, 2, dtype="u1"), 255, 254),
        (lambda b: np.maximum.at(a := np.zeros(1, "i1"), [0, 0], b) or a, [-300, 100], [300, 100]),
        (lambda bins: np.digitize(np.arange(4), bins), [1, 2, np.nan], [1, np.nan, 2, 3]),
    ],
)
@pytest.mark.sweep
def test_values_at_the_edge_of_what_numpy_takes(function, taken, refused):
    taken, refused = (np.array(each) if isinstance(each, list) else each for each in (taken, refused))
    np.testing.assert_array_equal((jitted := il.jit(function))(taken), function(taken), strict=True)
    with pytest.raises(il.ArgumentError):
        jitted(refused)


@pytest.mark.sweep
def test_deviations_from_an_integer_mean_wrap_round():
    x, mean = np.int8([100, -100, 3]), np.int8([1])
    assert il.jit(lambda x, mean: np.var(x, mean=mean))(x, mean) == np.var(x, mean=mean)
