"""The first few writes into a new array of one value, as a choice for each element.

One fused kernel then writes each element once, where an update would first fill them all.
"""

from __future__ import annotations

from inloco._base import guards
from inloco._base.symbolic import Integer, slope, symbols_of
from inloco._graph import build, nodes
from inloco._graph.nodes import Index, Node

# More blocks would leave the kernel too many cases.
_FUSED_BLOCKS = 4


def overlaid(base: Node, value: Node, index: Index) -> Node | None:
    """`build.update` of the same, if the base is such an array and the value lies in one block of it."""
    if not _has_room(base) or any(map(guards.has_counts, (*base.shape, *value.shape, *index))):
        return None
    axes, sizes = nodes.axes(len(value.shape)), build.shape_of(value)
    starts, block = [], []
    # Where each element of the block lies in the value.
    inner: list[Integer] = [0] * len(axes)
    for number, entry in enumerate(index):
        moving = [at for at, axis in enumerate(axes) if axis in symbols_of(entry)]
        if len(moving) > 1 or any(slope(entry, nodes.axis(at)) != 1 or inner[at] != 0 for at in moving):
            return None
        starts.append(entry - sum(axes[at] for at in moving))
        block.append(sizes[moving[0]] if moving else 1)
        for at in moving:
            inner[at] = nodes.axis(number)
    if any(entry == 0 and size != 1 for entry, size in zip(inner, sizes, strict=True)):
        return None
    return build.embed(build.view(value, block, inner), starts, base)


def _has_room(node: Node) -> bool:
    for _ in range(_FUSED_BLOCKS - 1):
        node = node.operands[1] if isinstance(node, nodes.Choose) else node
    source = nodes.beneath_views(node)
    return source is not node and isinstance(source, nodes.Constant) and not source.shape
