"""The gradients of a convolution, from `incoming`, the gradient with respect to its result."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base import guards
from inloco._base.symbolic import product
from inloco._graph import build, nodes
from inloco._operators.convolution import transposed_terms
from inloco._operators.matmuls import matmul
from inloco._operators.phases import Phases
from inloco._operators.reductions import reduce
from inloco._operators.views import moveaxis
from inloco._operators.windows import WindowAxis, window_positions
from inloco._tracing.tensor import Tensor

# With fewer channels in a group, one tap would leave most of a matmul's panel idle.
_MANY_CHANNELS = 16


def input_gradient(incoming: Tensor, w: Tensor, geometry: Sequence[WindowAxis], group: int) -> Tensor:
    axes = [Phases.of(each.length, each.stride, each.dilation, each.before, each.size) for each in geometry]
    first, *others = transposed_terms(incoming, w, group, axes)
    return sum(others, first)


def weight_gradient(x: Tensor, incoming: Tensor, geometry: Sequence[WindowAxis], group: int) -> Tensor:
    """A matmul whose depth is the pixels. The windows are its right side, which it packs piece by piece."""
    rank, window = len(geometry), [each.length for each in geometry]
    outputs, channels = (guards.specialise(each.sizes[1]) // group for each in (incoming, x))
    shape = (group * outputs, channels, *window)
    if build.is_empty((*x.sizes, *incoming.sizes)):
        return Tensor(build.full(shape, 0, x.dtype))
    seen, pixels = _windows(x, geometry), product((x.sizes[0], *incoming.sizes[2:]))
    if channels == outputs == 1:
        spread = Tensor(build.view(incoming.node, seen.sizes, nodes.axes(x.ndim)))
        return reduce("add", seen * spread, [0, *range(2, x.ndim)]).reshaped(shape)
    taps = product(window)
    left = moveaxis(incoming, 1, 0).reshaped((group, outputs, pixels))
    # As (taps, groups, pixels, channels of a group).
    order = [*range(x.ndim, x.ndim + rank), 0, *range(2, x.ndim), 1]
    right = moveaxis(
        Tensor(build.transpose(seen.node, order)).reshaped((taps, pixels, group, channels)), 2, 1
    )
    if channels >= _MANY_CHANNELS:
        return moveaxis(matmul(left, right), 0, -1).reshaped(shape)
    return matmul(left, moveaxis(right, 0, -1).reshaped((group, pixels, channels * taps))).reshaped(shape)


def _windows(x: Tensor, geometry: Sequence[WindowAxis]) -> Tensor:
    """(batch, channels, *windows, *taps), as a view of a padded copy whose channels are innermost."""
    pads = [each.before for each in geometry]
    space = [each.before + each.size + each.after for each in geometry]
    padded = build.embed(x.node, (0, 0, *pads), build.full((*x.sizes[:2], *space), 0, x.dtype))
    copy = nodes.Arranged(x.dtype, padded.shape, (padded,), "copy", 1)
    shape = (*x.sizes[:2], *(each.count for each in geometry), *(each.length for each in geometry))
    positions = (position + pad for position, pad in zip(window_positions(geometry), pads, strict=True))
    return Tensor(build.view(copy, shape, (*nodes.axes(2), *positions)))
