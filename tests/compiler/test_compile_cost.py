"""Like layers share their code, and the compiler's work grows with a graph and no faster."""

import sys

import numpy as np
import pytest

import inloco as il
from inloco._base.target import TARGETS
from tests.helpers.kernels import kernel_texts

pytestmark = pytest.mark.cpu_only

IMAGES, ROWS = il.TensorDesc(("n", 64, "h", "w"), "float32"), il.TensorDesc(("n", 16), "float32")
SQUARE = np.eye(16, dtype=np.float32)


def distinct_texts(monkeypatch, function, description, **options):
    return set(kernel_texts(monkeypatch, TARGETS["avx2"], function, description, **options))


@pytest.mark.parametrize("window", [1, 3])
def test_layers_that_differ_in_sizes_and_numbers_share_their_code(monkeypatch, window):
    def network(widths):
        shapes = zip(widths, [64, *widths], strict=False)
        weights = [np.ones((*each, window, window), np.float32) for each in shapes]

        def run(x):
            for number, w in enumerate(weights):
                x = il.relu(il.conv(x, w, pads=[window // 2] * 4) * (number + 0.5))
            return x

        return distinct_texts(monkeypatch, run, IMAGES)

    assert network([64, 128, 320, 192, 64, 256, 64]) == network([64, 128, 64])


def test_matmuls_with_other_epilogues_share_their_inner_loops(monkeypatch):
    first, second = (
        distinct_texts(monkeypatch, lambda x, last=last: last(x @ SQUARE), ROWS)
        for last in (il.relu, il.tanh)
    )
    assert sum(map(len, first & second)) > 2 * sum(map(len, first - second))


def chain(x, length):
    for number in range(length):
        x = x * (number + 2.0) + 1
    return x


def outputs(x, length):
    return [x * (number + 2.0) for number in range(2 * length)]


def sums(x, length):
    return sum(il.sum(x * (number + 2.0)) for number in range(length // 4))


def layers(x, length):
    values = [x]
    for _ in range(length // 2):
        values.append(values[-1] @ SQUARE)
    return sum(values)


def dense(x, length):
    for _ in range(length // 4):
        x = il.concatenate([x, il.tanh(x[:, -16:])], 1)
    return x


@pytest.mark.parametrize("function", [chain, outputs, sums, layers, dense])
@pytest.mark.sweep
def test_a_checked_graph_takes_linear_work_and_code(monkeypatch, function):
    def costs(length):
        calls = 0

        def count(*_):
            nonlocal calls
            calls += 1

        earlier = sys.getprofile()
        sys.setprofile(count)
        try:
            texts = distinct_texts(monkeypatch, lambda x: function(x, length), ROWS, check_numerics=True)
        finally:
            sys.setprofile(earlier)
        return np.array([calls, sum(text.count("\n") for text in texts)])

    assert (costs(96) < 4.4 * costs(24)).all()
