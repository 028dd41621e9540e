"""The gradients of a convolution, from `incoming`, the gradient with respect to its result."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base import guards
from inloco._base.symbolic import Integer, product
from inloco._graph import build, nodes
from inloco._operators.convolution import transposed_terms
from inloco._operators.matmuls import matmul
from inloco._operators.phases import Phases
from inloco._operators.reductions import reduce
from inloco._operators.views import moveaxis, transpose
from inloco._operators.windows import WindowAxis, window_positions
from inloco._tracing.tensor import Tensor

# With fewer channels in a group, one tap would leave most of a matmul's panel idle.
_MANY_CHANNELS = 16
# With fewer in a chunk, adding up the chunks would cost more than they save.
_CHUNK_PIXELS = 384


def input_gradient(incoming: Tensor, w: Tensor, geometry: Sequence[WindowAxis], group: int) -> Tensor:
    axes = [Phases.of(each.length, each.stride, each.dilation, each.before, each.size) for each in geometry]
    first, *others = transposed_terms(incoming, w, group, axes)
    return sum(others, first)


def weight_gradient(x: Tensor, incoming: Tensor, geometry: Sequence[WindowAxis], group: int) -> Tensor:
    """A matmul whose depth is the pixels. The windows are its right side, which it packs piece by piece."""
    window = [each.length for each in geometry]
    outputs, channels = (guards.specialise(each.sizes[1]) // group for each in (incoming, x))
    shape = (group * outputs, channels, *window)
    if build.is_empty((*x.sizes, *incoming.sizes)):
        return Tensor(build.full(shape, 0, x.dtype))
    seen, pixels = _windows(x, geometry), product((x.sizes[0], *incoming.sizes[2:]))
    if channels == outputs == 1:
        spread = Tensor(build.view(incoming.node, seen.sizes, nodes.axes(x.ndim)))
        return reduce("add", seen * spread, [0, *range(2, x.ndim)]).reshaped(shape)
    taps, chunks = product(window), _chunks(x.sizes[0] * geometry[0].count, pixels)
    depth = pixels // chunks
    left = transpose(moveaxis(incoming, 1, -1).reshaped((chunks, depth, 1, group, outputs)), (0, 2, 3, 4, 1))
    left = Tensor(nodes.Arranged(left.dtype, left.sizes, (left.node,), "copy", 4))
    right = moveaxis(seen, 1, -1).reshaped((chunks, depth, taps, group, channels))
    if channels >= _MANY_CHANNELS:
        sums = moveaxis(matmul(left, moveaxis(right, 1, 3)), 1, 3)
    else:
        columns = moveaxis(right, 3, 1).reshaped((chunks, 1, group, depth, taps * channels))
        sums = matmul(left, columns).reshaped((chunks, group, outputs, taps, channels))
    return moveaxis(reduce("add", sums, 0), 3, 4).reshaped(shape)


def _chunks(lines: Integer, pixels: Integer) -> int:
    """Equal runs of lines of pixels. Each is a matmul of its own, whose operands stay in the cache."""
    count = 1
    while guards.is_at_most(2 * count * _CHUNK_PIXELS, pixels) and guards.is_equal(lines % (2 * count), 0):
        count *= 2
    return count


def _windows(x: Tensor, geometry: Sequence[WindowAxis]) -> Tensor:
    """(batch, channels, *windows, *taps), as a view of a padded copy whose channels are innermost."""
    pads = [each.before for each in geometry]
    space = [each.before + each.size + each.after for each in geometry]
    padded = build.embed(x.node, (0, 0, *pads), build.full((*x.sizes[:2], *space), 0, x.dtype))
    copy = nodes.Arranged(x.dtype, padded.shape, (padded,), "copy", 1)
    shape = (*x.sizes[:2], *(each.count for each in geometry), *(each.length for each in geometry))
    positions = (position + pad for position, pad in zip(window_positions(geometry), pads, strict=True))
    return Tensor(build.view(copy, shape, (*nodes.axes(2), *positions)))
