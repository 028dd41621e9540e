"""The vector sort: every length of its networks, and the inputs that a quicksort finds hard."""

import numpy as np
import pytest

import inloco as il
from inloco._schedule.cpu import quicksort, ranking
from tests.helpers.buffers import fenced

pytestmark = pytest.mark.cpu_only
LENGTHS = (2, 3, 4, 5, 8, 9, 16, 17, 31, 33, 64, 65, 128, 129, 256, 257, 512, 513, 1023, 1025, 6000)


def rows_of(dtype, length):
    """Any bits, so NaNs of every kind; few values; values that differ in their last bits; and runs."""
    random, size = np.random.default_rng(length), np.dtype(dtype).itemsize
    bits = np.frombuffer(random.bytes(length * size), f"i{size}")
    limits = np.iinfo(bits.dtype)
    few = random.choice(np.array([limits.min, limits.max, -1, 0, 1], bits.dtype), length)
    close = bits[random.integers(0, 2, length)] ^ (bits & 63)
    rows = [each.view(dtype) for each in (bits, few, close, bits * (bits % 50 == 0))]
    rising = np.sort(rows[0])
    return np.stack([*rows, rising, rising[::-1], np.roll(rising, 1), np.arange(length, 0, -1).astype(dtype)])


def assert_sorts(function, x, count):
    values, order, least = function(fenced(x), count)
    expected = np.argsort(x, kind="stable")
    np.testing.assert_array_equal(order, expected)
    np.testing.assert_array_equal(least, expected[:, :count])
    assert values.tobytes() == np.take_along_axis(x, expected, 1).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8"])
@pytest.mark.sweep
def test_hard_rows_of_any_length(dtype, target):
    function = il.jit(
        lambda x, like: (il.sort(x), il.argsort(x), il.top_k(x, like.shape[0], largest=False)[1])
    ).compile(il.TensorDesc((8, "length"), dtype), il.TensorDesc(("count",), "bool"))
    for length in LENGTHS:
        for count in (1, 1 + length // 5):
            assert_sorts(lambda x, count: function(x, np.ones(count, bool)), rows_of(dtype, length), count)


def test_a_descending_sort_keeps_the_order_of_zeros_and_nans():
    x = rows_of("float32", 3000)
    backwards = np.take_along_axis(x[:, ::-1], np.argsort(x[:, ::-1], kind="stable"), 1)
    assert il.sort(x, descending=True).tobytes() == backwards[:, ::-1].tobytes()


def test_what_only_hostile_or_vast_rows_need(monkeypatch):
    """Pivots that halve the keys' range, and positions that leave a record few bits for its key."""
    monkeypatch.setattr(quicksort, "_SAMPLED_DEPTH", 1)
    monkeypatch.setattr(ranking, "_LEAST_POSITION_BITS", 45)
    x = rows_of("int64", 2001)
    # No other test has kernels for these sizes.
    function = il.jit(lambda x: (il.sort(x), il.argsort(x), il.top_k(x, 77, largest=False)[1])).compile(x)
    assert_sorts(lambda x, _: function(x), x, 77)
