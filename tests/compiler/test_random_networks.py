"""Random convolutional graphs against the interpreter: whatever layout is chosen, the values stay."""

from random import Random

import numpy as np
import pytest

import inloco as il
from inloco._base.target import runnable_targets
from inloco._graph.interpreter import interpret
from tests.helpers.buffers import fenced
from tests.helpers.environment import seeds

SEEDS = seeds(16)


def weights(*shape):
    """Mostly zeros, and small whole numbers, so that every sum is exact in any order."""
    shape = tuple(map(int, shape))
    return np.random.default_rng(sum(shape)).choice(np.float32([-1, 0, 0, 0, 1]), shape)


def convolved(x, outputs, window, stride, depthwise):
    channels = int(x.shape[1])
    w = weights(channels, 1, window, window) if depthwise else weights(outputs, channels, window, window)
    return il.conv(x, w, strides=(stride, stride), pads=[window // 2] * 4, group=channels if depthwise else 1)


def written(x, other):
    x = il.copy(x)
    x[:, ::2, 1:] = other.max()
    return x


def attended(x):
    """Equal scores make the softmax a mean, which the rounding leaves a whole number."""
    rows = x.reshape(x.shape[0], x.shape[1], -1).mT
    mixed = il.softmax(rows @ (rows * 0).mT) @ rows
    return il.rint(mixed * rows.shape[1]).mT.reshape(x.shape)


def random_step(random):
    outputs, window = random.choice([1, 3, 8, 12, 24, 40]), random.choice([1, 1, 3, 3, 5])
    stride, depthwise = random.choice([1, 1, 2]), random.random() < 0.3
    return random.choice(
        [
            *[lambda x, y: convolved(x, outputs, window, stride, depthwise)] * 6,
            lambda x, y: il.conv_transpose(x, weights(x.shape[1], outputs, 2, 2), strides=(2, 2))[
                :, :, :9, :9
            ],
            lambda x, y: il.relu(x + weights(x.shape[1], 1, 1)),
            lambda x, y: x + y if x.shape == y.shape else x - y.max(),
            lambda x, y: x * il.sign(x.sum((2, 3), keepdims=True)),
            lambda x, y: x - x.max(1, keepdims=True),
            lambda x, y: il.max_pool(x, (3, 3), (stride, stride), (1, 1, 1, 1)),
            lambda x, y: il.concatenate([x, -x, x + 1, x, x * 2][: window + 1], 1)[:, :50],
            lambda x, y: il.pad(
                x, ((0, 0), (0, 1), (1, 0), (2, 1)), mode="reflect" if depthwise else "constant"
            ),
            lambda x, y: il.resize(x, (2, 2), axes=(2, 3))[:, :, :11, :10],
            lambda x, y: x.transpose(0, 2, 1, 3) if depthwise else x.transpose(0, 3, 2, 1),
            lambda x, y: x.reshape(x.shape[0], x.shape[1], x.shape[3], -1),
            lambda x, y: x[:, ::-1, ::stride],
            lambda x, y: x[:, :1] + il.zeros_like(x),
            lambda x, y: x @ weights(x.shape[3], outputs) + (x[..., :1] if depthwise else 0),
            lambda x, y: (x.reshape(x.shape[0], -1) @ weights(x.size // x.shape[0], outputs))[
                :, :, None, None
            ],
            lambda x, y: il.take(x, [0, -1, 0], window // 2 + 1),
            lambda x, y: attended(x),
            lambda x, y: il.relu(convolved(x, outputs, window, 1, depthwise).transpose(0, 2, 3, 1) + 1),
            lambda x, y: (
                convolved(x, x.shape[1] + 13, 1, 1, False) + il.pad(x, ((0, 0), (0, 13), (0, 0), (0, 0)))
            ),
            lambda x, y: convolved(x, outputs, window, 1, depthwise)[:, :5, :3] * 2,
            written,
        ]
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep(one_in=8)
def test_random_networks(seed, use_target):
    random, targets = Random(seed), runnable_targets()
    use_target(targets[seed % len(targets)])
    steps = [(random_step(random), random.random(), random.random()) for _ in range(random.randint(2, 6))]

    def network(x):
        values = [x]
        for step, first, second in steps:
            source = values[-1] if first < 0.8 else values[int(second * len(values))]
            values.append(
                il.clip(step(source, values[int(second * len(values))]), -9, 9)
                if second < 0.7
                else step(source, source)
            )
        return values[-1], *[
            each for each, (_, _, kept) in zip(values[1:-1], steps, strict=False) if kept < 0.25
        ]

    shape = (
        random.choice([1, 1, 2]),
        random.choice([1, 3, 8, 17]),
        random.randint(2, 12),
        random.randint(2, 12),
    )
    x = np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)
    graph = il.jit(network).compile(x)._first.graph
    expected = interpret(graph.outputs, [x], {})
    function = il.jit(network, check_numerics=seed % 3 == 0)
    order = random.choice([(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)])
    given, *outs = (
        fenced(np.ascontiguousarray(each.transpose(order))).transpose(np.argsort(order))
        for each in (x, *expected)
    )
    for each in outs:
        each[...] = np.nan
    function(given, out=tuple(outs))
    for result, wanted in zip(outs, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)
