"""Maps and reductions, at the sizes where their loops change, against NumPy."""

import random
from itertools import cycle

import numpy as np
import pytest

import inloco as il
from tests.helpers.buffers import fenced, scattered


def numbers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_first_extreme_is_found_in_any_vector_and_piece(dtype):
    found = il.jit(lambda x: (x.argmax(1), x.max(1)))
    for length in (1, 63, 64, 65, 256, 700, 32769, 40960):
        places = {0, 15, 16, 63, 64, 255, 8191, 8192, length - 8193, length - 8192, length - 65, length - 1}
        places = sorted(place for place in places if 0 <= place < length)
        x = numbers((len(places), length), dtype)
        for row, place in enumerate(places):
            x[row, place :: 4099 + row] = np.nan if dtype == "float32" and row % 2 else 101
            x[row, -1] = x[row, place]
        positions, peaks = found(fenced(x))
        assert positions.tolist() == places
        assert_same(peaks, x.max(1))


@pytest.mark.parametrize("shape", [(300, 301), (3, 40001), (30001, 3)])
def test_the_first_extreme_of_a_whole_matrix(shape):
    x, found = numbers(shape, "float64"), il.jit(lambda x: x.argmin())
    for place in (x.size - 1, x.size // 2, 8192, 7):
        x.flat[place] = -np.inf
        assert found(fenced(x)) == place


@pytest.mark.parametrize("length", [500, 50_000])
def test_a_search_skips_no_check(length):
    x = numbers(length, "float32") + 1
    x[-1] = 0
    for function in (lambda x: np.log(x).argmax(), lambda x: (np.log(x) >= 0).any()):
        with pytest.raises(il.NumericsError) as caught:
            il.jit(function, check_numerics=True)(x)
        assert caught.value.index == (length - 1,)


def test_one_element_decides_any_and_all():
    decided = il.jit(
        lambda x: (x.any(1), (~x).all(1), x.astype(np.int8).max(1), (~x).astype(np.float32).min(1))
    )
    for length in (1, 256, 257, 512, 33_000):
        x = np.zeros((4, length), bool)
        x[1, 0] = x[2, length // 2] = x[3, -1] = True
        assert [each.tolist() for each in decided(fenced(x))] == [[0, 1, 1, 1], [1, 0, 0, 0]] * 2


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64"])
def test_integer_division_is_exact(dtype):
    limits, draw = np.iinfo(dtype), np.random.default_rng(0)
    divisors = (7, 64, limits.max)
    x, y = draw.integers(limits.min, limits.max, (2, 4096), dtype, endpoint=True)
    y >>= draw.integers(0, limits.bits, y.shape, dtype)
    x[1000:2000] = y[1000:2000] * draw.integers(0, 100, 1000, dtype) - np.arange(1000).astype(dtype) % 2
    edges = np.array([limits.min, limits.min + 1, -1, 0, 1, limits.max - 1, limits.max]).astype(dtype)
    x[:49], y[:49] = np.repeat(edges, 7), np.tile(edges, 7)

    def divided(x, y):
        return [result for each in (y, *divisors) for result in (x // each, x % each)]

    with np.errstate(all="ignore"):
        assert_same(np.stack(il.jit(divided)(x, y)), np.stack(divided(x, y)))


MOVES = {
    "concatenate": lambda x: np.concatenate([x, x[::-1], x[:, ::-1]], 1),
    "stack of rows": lambda x: np.concatenate([x, x + 1], 0),
    "pad": lambda x: np.pad(x, ((1, 2), (3, 1), (0, 0))),
    "mirror": lambda x: np.pad(x, ((1, 1), (2, 2), (0, 0)), mode="reflect"),
    "swap": lambda x: x.transpose(1, 0, 2).copy(),
    "turn": lambda x: x.transpose(2, 1, 0).copy(),
    "take": lambda x: np.take(x, (x[0, 0] % 2).astype(np.int64) - 1, 2),
}


@pytest.mark.parametrize(("name", "dtype"), [*zip(MOVES, cycle(["uint8", "float32", "int16"]))])
@pytest.mark.sweep
def test_moves_of_narrow_and_wide_rows(name, dtype):
    moved = il.jit(MOVES[name])
    for shape in ((4, 1500, 3), (5, 4, 3), (4, 900, 5), (7, 130, 9), (18, 4, 67), (33, 5, 16)):
        x = numbers(shape, dtype)
        assert_same(moved(fenced(x, shape[0] % 2 == 0)), MOVES[name](x))


@pytest.mark.parametrize(("width", "dtype"), [(8, "int32"), (8, "uint8"), (32, "uint8")])
def test_fixed_rows_that_fill_a_narrow_register(width, dtype):
    def work(x):
        return x[::2] + x[1], x.max(0), x.sum(1), x.argmax(1), x.cumsum(0), x.cumsum(1)

    x = numbers((37, width), dtype)
    program = il.jit(work).compile(il.TensorDesc(x.shape, dtype))
    for actual, expected in zip(program(fenced(x)), work(x), strict=True):
        assert_same(actual, expected)


def test_long_rows_are_looked_up_in_parts():
    x, places = numbers((5, 3, 100), "float32"), numbers(9000, "int64") - 50
    for table in (x, x[::2, ::2]):
        assert_same(il.take(table, places, 2), np.take(table, places, 2))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16"])
def test_narrow_elements_are_transposed(dtype):
    turned = il.jit(lambda x: x.T.copy())
    for shape in ((2, 300), (16, 16), (70, 33), (129, 80)):
        x = (numbers(shape, "int8") % 3).astype(dtype)
        assert_same(turned(fenced(x)), x.T)


@pytest.mark.cpu_only
@pytest.mark.parametrize("order", [(2, 1, 0), (1, 2, 0)])
def test_element_wise_results_keep_the_order_of_their_inputs(order):
    def results(x, y):
        return (
            np.sqrt(x) * y,
            x.astype(np.int16),
            x.copy(),
            np.ascontiguousarray(x + 1),
            np.add(x, x, order="C"),
        )

    x, y = numbers((5, 6, 7), "float32").transpose(order), np.float32([2])
    for actual, expected in zip(il.jit(results)(x, y), results(x, y), strict=True):
        assert_same(actual, expected)
        assert actual.strides == expected.strides


def test_a_variable_lies_by_rows_beside_an_input_that_does_not():
    x, state = np.asfortranarray(numbers((5, 6), "float32")), numbers((5, 6), "float32", 1)

    def results(x, state):
        return np.copy(state), np.zeros_like(state) + x, x + state

    variable = il.Variable(state)
    for actual, expected in zip(il.jit(lambda x: results(x, variable))(x), results(x, state), strict=True):
        assert_same(actual, expected)
        assert actual.strides == expected.strides


def test_results_of_inputs_in_any_layout():
    added, draw = il.jit(lambda x, y: x + y), random.Random(0)
    for shape in ((1, 9, 6), (6, 5, 1), (5, 6, 7)):
        x, y = (scattered(numbers(shape, "int32", seed), draw) for seed in (0, 1))
        assert_same(added(np.asfortranarray(x), y[0]), x + y[0])
        assert_same(added(x, y), x + y)
