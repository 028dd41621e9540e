"""Moving blocks of space into the channels of (batch, channels, *space), and back."""

from __future__ import annotations

from inloco._graph import build
from inloco._tracing.tensor import Tensor


def _order(channels_first: bool) -> tuple[int, ...]:
    """The axes of (batch, channels, rows, block, columns, block), as they lie once the blocks are depth."""
    return (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)


def depth_to_space(x: Tensor, block: int, channels_first: bool) -> Tensor:
    """The count of channels must be a multiple of `block * block`."""
    (batch, depth, height, width), order = x.sizes, _order(channels_first)
    sizes = (batch, depth // block**2, height, block, width, block)
    blocks = build.transpose(
        build.reshape(x.node, [sizes[axis] for axis in order]), [*map(order.index, range(6))]
    )
    return Tensor(build.reshape(blocks, (*sizes[:2], height * block, width * block)))


def space_to_depth(x: Tensor, block: int, channels_first: bool) -> Tensor:
    """The height and width must be multiples of `block`."""
    batch, channels, height, width = *x.sizes[:2], x.sizes[2] // block, x.sizes[3] // block
    blocks = build.reshape(x.node, (batch, channels, height, block, width, block))
    moved = build.transpose(blocks, _order(channels_first))
    return Tensor(build.reshape(moved, (batch, channels * block**2, height, width)))
