"""`out=` gives the bits of a call without it, whatever its strides and whatever it overlaps."""

from itertools import pairwise
from random import Random

import numpy as np
import pytest

import inloco as il
from inloco._dispatch.dispatcher import _copy_of
from inloco._runtime.stride_classes import classify
from tests.helpers.arrays import floats
from tests.helpers.buffers import scattered
from tests.helpers.device_arrays import get, put, view
from tests.helpers.environment import seeds

SEEDS = seeds(40)
# Each keeps the shape of `x` and `y`, or gives one that broadcasts to it.
STEPS = [
    "{x} + {y}",
    "{x} * {y}",
    "il.sigmoid({x}) - {y}",
    "il.arctan2({x}, {y})",
    "il.sum({x}, {axis}, keepdims=True) * 0.1",
    "il.mean({x} * {y}, {axis}, keepdims=True)",
    "il.var({x}, {axis}, keepdims=True) + {y}",
    "il.max({x}, {axis}, keepdims=True) + {y}",
    "il.softmax({x} + a, {axis})",
    "il.layer_norm({x} + b, axis={axis})",
    "il.cumsum({x}, {axis}) * 0.1",
    "il.flip({x}, {axis})",
    "({x} + a) @ b.mT @ ({y} + a) * 0.01",
    "il.softmax(({x} + a) @ b.mT) @ a",
]


def random_function(random, rank):
    names, lines = ["a", "b"], ["def function(a, b):"]
    for number in range(random.randint(2, 6)):
        step = random.choice(STEPS).format(x=names[-1], y=random.choice(names), axis=random.randrange(rank))
        lines.append(f"    v{number} = {step}")
        names.append(f"v{number}")
    results = [random.choice([f"{names[-1]} + a", f"{names[-1]}.sum({random.randrange(rank)})"])]
    results += random.choices(names[2:], k=random.randrange(3))
    if random.random() < 0.3:
        lines.append(f"    b[{random.choice(['...', '-1:'])}] += {names[-1]}[-1:]")
        results.append("b")
    source = "\n".join([*lines, f"    return {', '.join(results)},"])
    exec(source, scope := {"il": il})
    return il.jit(scope["function"]), source


def assert_same_bits(actual, expected, message):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one.view("uint32"), other.view("uint32"), message, strict=True)


# In the last two, a fused cast to the type of `out=` would reorder a sum.
@pytest.mark.parametrize("seed", dict.fromkeys([*SEEDS, 151, 246]))
@pytest.mark.sweep(one_in=8)
def test_random_functions(seed):
    random = Random(seed)
    shape = random.choices([1, 3, 17, 17, 40, 70], k=random.choice([2, 2, 3]))
    function, source = random_function(random, len(shape))
    values = np.random.default_rng(seed).standard_normal((2, *shape), "float32")

    def arguments():
        return [scattered(each, Random(seed)) for each in values]

    expected = function(*arguments())
    for is_in_place in (False, True):
        given, outs = arguments(), [scattered(np.zeros_like(each), random) for each in expected]
        fitting = [number for number, each in enumerate(expected) if each.shape == given[0].shape]
        if is_in_place and fitting:
            outs[random.choice(fitting)] = given[0]
        function(*given, out=tuple(outs))
        assert_same_bits(outs, expected, source)
    types = random.choices(["float64", "float64", "float32", "float16"], k=len(expected))
    with np.errstate(over="ignore"):
        wanted = list(map(np.ndarray.astype, expected, types))
    outs = function(*arguments(), out=tuple(scattered(np.zeros_like(each), random) for each in wanted))
    for one, other in zip(outs, wanted, strict=True):
        np.testing.assert_array_equal(one, other, source, strict=True)


@pytest.mark.parametrize(
    "operator", [il.sum, il.var, il.softmax, il.logsumexp], ids=lambda each: each.__name__
)
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.sweep
def test_operators_into_transposed_arrays(operator, axis):
    x = np.random.default_rng(0).standard_normal((40, 33, 24), "float32")
    expected = operator(x, axis)
    assert_same_bits([operator(x, axis, out=np.zeros_like(expected, order="F"))], [expected], "")


def test_a_result_that_is_also_stored_in_a_variable():
    state = il.Variable(np.ones((17, 17), "float32"))

    @il.jit
    def step(a, b):
        value = il.sigmoid(il.var(il.arctan2(a, a), 0, keepdims=True) + b)
        state[...] = value = il.max(value, 1, keepdims=True) + value
        return value

    a, b = np.random.RandomState(0).randn(2, 17, 17).astype("float32")
    apart = step(a, b)
    assert_same_bits([step(a, b, out=a), state.read()], [apart, apart], "")


@pytest.mark.parametrize("step", [-1, 2])
def test_an_output_that_partly_overlaps_a_strided_input(step):
    block = np.random.default_rng(0).standard_normal((41, 140), "float32")
    x, function = block[:-1, ::step], il.jit(lambda x: x - x.sum(1, keepdims=True))
    expected = function(x)
    assert_same_bits([function(x, out=block[1:, ::step])], [expected], "")


@pytest.mark.parametrize(("shape", "index"), [((2, 0), np.array([0, -1])), ((2, 3), slice(0))])
def test_a_write_of_nothing(shape, index):
    def fill(a):
        a[index] = 3
        return a

    a = np.ones(shape, "float32")
    assert_same_bits([il.jit(fill)(a, out=np.zeros_like(a))], [a], "")


def test_the_copy_of_an_overlapped_input_keeps_its_class_and_drops_wide_gaps():
    block, random = np.arange(20**3, dtype="float32").reshape(20, 20, 20), Random(0)
    assert _copy_of(block[:, 0, 0]).base.nbytes < block.nbytes / 20
    assert _copy_of(np.lib.stride_tricks.sliding_window_view(block.ravel(), 99)).base.nbytes == block.nbytes
    parts = [slice(None, stop, step) for stop in (None, 1, 7) for step in (1, -1, 2, -3, 11)]
    for _ in range(500):
        x = block[tuple(random.choices(parts, k=3))].transpose(random.sample(range(3), 3))
        windows = np.lib.stride_tricks.sliding_window_view(x, (len(x) + 1) // 2, 0)
        for each in (x, windows, np.broadcast_to(x[:1], x.shape)):
            copy = _copy_of(each)
            np.testing.assert_array_equal(copy, each, strict=True)
            assert classify(copy) == classify(each) and not np.shares_memory(copy, block)


@pytest.mark.parametrize("strides", [(1, 70), (140, 2), (300, 7), (0, 9), (3, 1)], ids=str)
def test_an_output_that_partly_overlaps_a_strided_array_on_a_device(device, strides):
    flat, function = put(device, floats(15_000)), il.jit(lambda x: x - x.sum(1, keepdims=True))
    x, out = view(flat, 0, (40, 41), strides), view(flat, 9, (40, 41), (41, 1))
    expected = get(function(x))
    assert_same_bits([get(function(x, out=out))], [expected], "")


def test_a_checked_run_sees_a_sum_overflow_the_type_of_its_output():
    function = il.jit(lambda x: x.sum(1), check_numerics=True)
    with pytest.raises(il.NumericsError) as caught:
        function(np.float32([[1, 2], [6e4, 6e4]]), out=np.zeros(2, "float16"))
    assert (caught.value.index, caught.value.kind) == ((1,), "inf")


def test_the_order_of_an_einsum_does_not_depend_on_earlier_calls():
    def made():
        return il.jit(lambda a, b, c: il.einsum("ij,jk,kl->il", a, b, c))

    random = np.random.default_rng(0)
    calls = [
        [random.standard_normal(shape, np.float32) for shape in pairwise(sizes)]
        for sizes in ((40, 41, 42, 43), (43, 42, 41, 40))
    ]
    shared = made()
    for arrays in calls:
        np.testing.assert_array_equal(shared(*arrays), made()(*arrays))
    rows, *rest = calls[0]
    lazy = pytest.importorskip("dask.array").from_array(rows, (13, -1))
    result = shared(lazy[lazy[:, 0] > 0], *rest).compute()
    np.testing.assert_allclose(result, rows[rows[:, 0] > 0] @ rest[0] @ rest[1], atol=1e-3)
