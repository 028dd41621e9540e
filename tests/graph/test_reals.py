"""Sizes that pass through floats, against Python's and NumPy's own arithmetic."""

import math
import operator
import random

import numpy as np
import pytest

import inloco as il
from inloco._base.guards import Guards
from inloco._base.symbolic import Symbol, evaluate
from inloco._graph import reals

OPERATIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
RATIO = 0.35


@pytest.mark.parametrize("seed", range(12))
def test_a_form_is_exact_wherever_its_guards_hold(seed):
    draw, size = random.Random(seed), Symbol("n")
    dtype, rounding = np.dtype(draw.choice(["f4", "f8"])), draw.choice(reals.ROUNDINGS)
    sizes = np.concatenate([np.arange(1, 3000), np.random.default_rng(seed).integers(1, 1 << 21, 30_000)])
    real, values = size, sizes.astype(dtype)
    for name in [draw.choice(["multiply", "divide"]), *draw.sample(["add", "subtract"], draw.randrange(2))]:
        constant = dtype.type(draw.randrange(1, 40) / 20)
        way = -1 if name != "divide" and draw.random() < 0.3 else 1
        real = reals.combined(name, dtype, [real, float(constant)][::way])
        values = OPERATIONS[name](*[values, constant][::way])
    with (guards := Guards({size: 100})).active():
        form = reals.rounded(real, rounding)
    is_served = np.all(
        [(evaluate(each, {size: sizes}) >= 0) == answer for each, answer in guards.signs.items()], 0
    )
    assert is_served[:2999].all()
    np.testing.assert_array_equal(
        evaluate(form, {size: sizes[is_served]}), getattr(np, rounding)(values)[is_served]
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[: int(x.shape[0] * 0.7)] * 2,
        lambda x: x[int(0.7 * len(x) + 0.5) :] + 1,
        lambda x: x[: math.ceil(len(x) / 3)] * 2,
        lambda x: x[: round(len(x) * RATIO)] * 2,
        lambda x: x[math.floor(float(x.size) * 0.9) - 1] * x[: max(1, int(len(x) * 0.3))],
        lambda x: x[: math.ceil(len(x) * 7 / (len(x) + 9))] * 2,
        lambda x: x * int(len(x) * 0.7),
    ],
)
@pytest.mark.sweep
def test_a_jitted_function_has_one_trace(function):
    jitted, before = il.jit(function), il.stats()["traces"]
    for length in [*range(8, 400), 10_010, 163_840, 1_000_000]:
        x = np.arange(length, dtype="f4")
        np.testing.assert_array_equal(jitted(x), function(x), strict=True)
    assert il.stats()["traces"] == before + 1


@pytest.mark.parametrize(
    "shrunk",
    [lambda n: int(n * 0.7), lambda n: round(n * 0.9), lambda n: int(n * n / (n + 9))],
)
@pytest.mark.sweep
def test_the_levels_of_a_pyramid_stay_short(shrunk):
    def function(x):
        for _ in range(14):
            x = x[: shrunk(len(x))] + 1
        return x

    jitted = il.jit(function)
    for length in (900, 901):
        x = np.arange(length, dtype="f4")
        np.testing.assert_array_equal(jitted(x), function(x), strict=True)


@pytest.mark.parametrize("example", [90, 1000, 30_000])
def test_a_form_of_a_form_is_exact_wherever_its_guards_hold(example):
    size, sizes = Symbol("n"), np.arange(1, 50_000)
    form, values = size, sizes
    with (guards := Guards({size: example})).active():
        for _ in range(3):
            form, values = reals.scaled(form, 0.7, np.dtype("f8")), (values * 0.7).astype(int)
    is_served = np.all(
        [(evaluate(each, {size: sizes}) >= 0) == answer for each, answer in guards.signs.items()], 0
    )
    assert is_served[example - 1] and is_served.sum() > example // 20
    np.testing.assert_array_equal(evaluate(form, {size: sizes[is_served]}), values[is_served])


def test_a_rounded_size_serves_as_a_plain_int():
    def function(x):
        count = int(len(x) * 0.3)
        assert isinstance(count, int)
        return sum(x[at] for at in range(count)) + len([0] * count) + len(str(count))

    jitted = il.jit(function)
    for length in (10, 11, 40, 10):
        x = np.arange(length, dtype="f4")
        assert jitted(x) == function(x)


def test_sizes_past_the_last_limit_are_fixed():
    function = il.jit(lambda x: x[int(len(x) * 0.7) :][:1] + len(x[: int(len(x) * 0.7)]))
    for length in (1 << 20, 10_000_090, 1 << 24, (1 << 30) + 6):
        assert function(np.broadcast_to(0, length)) == int(length * 0.7)
