"""Pools that go by tiles, against NumPy."""

import re
from random import Random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import inloco as il
from inloco._base.target import TARGETS
from tests.helpers.buffers import fenced, scattered
from tests.helpers.environment import seeds
from tests.helpers.kernels import kernel_texts
from tests.helpers.onnx_models import reference
from tests.onnx.test_vision import one_node

SEEDS = seeds(6)


def windows(x, border, lengths, strides, pads, dilations):
    """(batch, channels, *windows, taps)"""
    rank = len(lengths)
    widths = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
    extents = [(length - 1) * gap + 1 for length, gap in zip(lengths, dilations, strict=True)]
    seen = sliding_window_view(np.pad(x, widths, constant_values=border), extents, range(2, x.ndim))
    seen = seen[(..., *(slice(None, None, each) for each in (*strides, *dilations)))]
    return seen.reshape(*seen.shape[: x.ndim], -1)


def random_pool(dice):
    rank = dice.choice([1, 2, 2, 2, 3])
    longest, slack = {1: (300, 5000), 2: (dice.choice([4, 24, 60]), 70), 3: (7, 20)}[rank]
    lengths = [dice.randint(1, longest) for _ in range(rank)]
    strides, dilations = ([dice.choice([1, 1, 1, 2, 3]) for _ in range(rank)] for _ in range(2))
    pads = [dice.choice([0, dice.randrange(length)]) for length in lengths * 2]
    space = [
        (length - 1) * gap + dice.randint(1, slack) for length, gap in zip(lengths, dilations, strict=True)
    ]
    return (dice.choice([1, 2]), dice.choice([1, 3, 9]), *space), (lengths, strides, pads, dilations)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_random_pools(target, seed):
    dice = Random(f"{target} {seed}")
    shape, geometry = random_pool(dice)
    dtype = dice.choice(["float32", "float32", "float64", "uint8"])
    x = np.random.default_rng(seed).uniform(1, 200, shape).astype(dtype)
    if dtype != "uint8":
        x.flat[[dice.randrange(x.size) for _ in range(2)]] = np.nan, np.inf
    is_average = dtype != "uint8" and dice.random() < 0.6
    if is_average:
        counts = windows(np.ones(shape), counts_pads := dice.choice([False, True]), *geometry).sum(-1)
        expected = windows(x.astype(float), 0, *geometry).sum(-1) / np.maximum(counts, 1)
    else:
        expected = windows(x, 0 if dtype == "uint8" else -np.inf, *geometry).max(-1)
    there = 1, dice.choice([1, 1, -1])

    @il.jit
    def pool(x):
        x = np.moveaxis(x, *there[::-1])
        y = (
            il.average_pool(x, *geometry, count_include_pad=counts_pads)
            if is_average
            else il.max_pool(x, *geometry)
        )
        return np.moveaxis(y, *there)

    x = np.moveaxis(x, *there)
    if dice.random() < 0.5:
        result = pool.compile(il.TensorDesc(x.shape, dtype))(fenced(x))
    else:
        result = pool(scattered(x, dice))
    np.testing.assert_allclose(
        result, np.moveaxis(expected, *there), 5e-7 * is_average, err_msg=f"{shape} {geometry}"
    )


@pytest.mark.parametrize(("length", "stride", "pad"), [(2, 2, 0), (3, 2, 1), (19, 1, 4)])
def test_a_checked_pool_names_the_element(length, stride, pad):
    def pool(x):
        return il.average_pool(il.sqrt(x.transpose(1, 0, 2, 3)), length, stride, pad)

    x = np.random.default_rng(0).uniform(1, 2, (3, 2, 22, 38)).astype("float32")
    program = il.jit(pool, check_numerics=True).compile(il.TensorDesc(x.shape, x.dtype))
    np.testing.assert_array_equal(program(x), il.jit(pool).compile(il.TensorDesc(x.shape, x.dtype))(x))
    for value, operator, index in ((-1, "sqrt", (1, 2, 21, 17)), (np.nan, "input", (2, 1, 21, 17))):
        x[2, 1, 21, 17] = value
        with pytest.raises(il.NumericsError) as caught:
            program(x)
        assert (caught.value.operator, caught.value.index) == (operator, index)


@pytest.mark.parametrize("storage_order", [0, 1])
def test_indices_of_a_wide_pool(storage_order):
    feeds = {"x": np.random.default_rng(0).integers(0, 30, (2, 3, 17, 23)).astype("float32")}
    window = {"kernel_shape": [5, 6], "strides": [1, 2], "pads": [2, 3, 4, 0], "storage_order": storage_order}
    model = one_node("MaxPool", feeds, outputs=["y", "indices"], **window)
    np.testing.assert_equal(il.load(model).run(feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("space", "length", "stride"),
    [((90_000,), 20_000, 10_001), ((900, 9000), (2, 1000), (2, 1000)), ((600, 600), 45, 1)],
)
def test_a_huge_window_takes_little_stack(monkeypatch, space, length, stride):
    x = il.TensorDesc((1, 1, *space), "float32")
    for text in kernel_texts(monkeypatch, TARGETS["avx512"], lambda x: il.max_pool(x, length, stride), x):
        assert sum(map(int, re.findall(r"alloca \[(\d+) x i8", text))) <= 200 << 10
