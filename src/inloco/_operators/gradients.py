"""Gradients with respect to an operator's input, from `incoming`, the gradient with respect to its result."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from inloco._base.symbolic import Integer, Shape, ceiling_divide, clamp, dot, packed_strides, product, step
from inloco._graph import build, nodes
from inloco._operators.arithmetic import maximum, power, square
from inloco._operators.channel_norms import local_axes, local_sums
from inloco._operators.formulas import formula
from inloco._operators.logic import where
from inloco._operators.placing import placed
from inloco._operators.pooling import maxima, positions_of_maxima, window_sizes
from inloco._operators.reductions import mean, reduce
from inloco._operators.windows import WindowAxis
from inloco._tracing.tensor import Tensor


def relu_gradient(x: Tensor, incoming: Tensor) -> Tensor:
    return where(x > 0, incoming, 0)


def clip_gradient(x: Tensor, incoming: Tensor, low: float, high: float) -> Tensor:
    """Nothing passes at the bounds themselves."""
    return where((x <= low) | (x >= high), 0, incoming)


def _spread(shares: Tensor, axis: int, slide: WindowAxis) -> Tensor:
    """For each position along `axis`, the sum over the windows that cover it. They have no gaps."""
    index, turn = list(nodes.axes(shares.ndim)), nodes.axis(shares.ndim)
    place = index[axis] + slide.before
    window = clamp(ceiling_divide(place + 1 - slide.length, slide.stride), slide.count) + turn
    tap = place - window * slide.stride
    covers = step(slide.count - 1 - window) * step(tap) * step(slide.length - 1 - tap)
    turns = _most_covering(slide)
    shape = [*shares.sizes, min(slide.count, turns) if isinstance(slide.count, int) else turns]
    shape[axis], index[axis] = slide.size, clamp(window, slide.count)
    terms = build.choose(covers, build.view(shares.node, shape, index), build.full(shape, 0, shares.dtype))
    return reduce("add", Tensor(terms), shares.ndim, keepdims=False)


def average_pool_gradient(incoming: Tensor, geometry: Sequence[WindowAxis], counts_pads: bool) -> Tensor:
    return window_sums_gradient(incoming / window_sizes(geometry, counts_pads, incoming.dtype), geometry)


def window_sums_gradient(shares: Tensor, geometry: Sequence[WindowAxis]) -> Tensor:
    # The last axis goes first, while there are few rows: only there are reads not whole vectors.
    for axis, slide in reversed(list(enumerate(geometry, 2))):
        shares = _spread(shares, axis, slide)
    return shares


def max_pool_gradient(x: Tensor, incoming: Tensor, geometry: Sequence[WindowAxis]) -> Tensor:
    """Of equal maxima, the first takes all."""
    positions = positions_of_maxima(x, maxima(x, geometry), geometry, is_column_major=False)
    # A window that is all padding has no position.
    sums = placed(where(positions < 0, 0, incoming), maximum(positions, 0), product(x.sizes), "add")
    return Tensor(build.reshape(sums.node, x.sizes))


def gathered_from_maxima(incoming: Tensor, places: Tensor, geometry: Sequence[WindowAxis]) -> Tensor:
    """Each element looks for its own flat position among the `places` of the windows that may cover it.

    They have no gaps. Unlike a scatter, this takes whole vectors where the channels are innermost.
    """
    space = tuple(each.size for each in geometry)
    shape, (batch, channel, *position) = (*incoming.sizes[:2], *space), nodes.axes(incoming.ndim)
    terms = []
    for turns in itertools.product(*(range(_most_covering(each)) for each in geometry)):
        index, exists = [batch, channel], []
        for slide, at, turn in zip(geometry, position, turns, strict=True):
            window = (at + slide.before) // slide.stride - turn
            index.append(clamp(window, slide.count))
            exists.append(step(window) * step(slide.count - 1 - window))
        own = formula((dot(position, packed_strides(space)) + 1) * product(exists) - 1, (1, 1, *space))
        place, share = (Tensor(build.view(each.node, shape, index)) for each in (places, incoming))
        terms.append(where(place == own, share, 0))
    return sum(terms[1:], terms[0])


def _most_covering(slide: WindowAxis) -> int:
    return -(-slide.length // slide.stride)


def slice_gradient(incoming: Tensor, shape: Shape, starts: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Zeros of `shape`, with `incoming` at the positions from `starts` on, `strides` apart."""
    index = []
    is_picked: Integer = 1
    for position, count, start, stride in zip(
        nodes.axes(len(shape)), incoming.sizes, starts, strides, strict=True
    ):
        distance = position - start if stride > 0 else start - position
        place = distance // abs(stride)
        is_picked = is_picked * step(distance) * step(count - 1 - place) * step(-(distance % abs(stride)))
        index.append(clamp(place, count))
    seen = build.view(incoming.node, shape, index)
    return Tensor(build.choose(is_picked, seen, build.full(shape, 0, incoming.dtype)))


def standardised_gradient(
    standardised: Tensor, incoming: Tensor, inverse_deviation: Tensor, axes: Sequence[int]
) -> Tensor:
    """For a norm whose mean and deviation over `axes` come from its input."""
    slope = mean(incoming * standardised, axes, keepdims=True)
    return (incoming - mean(incoming, axes, keepdims=True) - standardised * slope) * inverse_deviation


def local_response_norm_gradient(
    x: Tensor, incoming: Tensor, across_channels: bool, size: int, alpha: float, beta: float, bias: float
) -> Tensor:
    axes, before, after = local_axes(x, across_channels), (size - 1) // 2, size // 2
    factor = alpha / size ** len(axes)
    base = local_sums(square(x), axes, before, after) * factor + bias
    direct = incoming * power(base, -beta)
    # The windows that hold an element are those centred within its own window, mirrored.
    result: Tensor = direct - x * local_sums(direct * x / base, axes, after, before) * (2 * beta * factor)
    return result
