"""Complex arrays in memory: real ones, with a last axis that holds the real and the imaginary part."""

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import Array
from inloco._graph import build, nodes
from inloco._graph.nodes import Node


def as_pairs(array: Array) -> Array:
    """A view of a complex array. A real one stays as it is."""
    return array[..., np.newaxis].view(dtypes.part_type(array.dtype)) if array.dtype.kind == "c" else array


def parts_of(pairs: Node) -> list[Node]:
    shape = build.shape_of(pairs)[:-1]
    return [build.view(pairs, shape, (*nodes.axes(len(shape)), part)) for part in (0, 1)]


def interleaved(real: Node, imaginary: Node) -> Node:
    """The inverse of `parts_of`. Like updates of both parts stay updates, which write only their slices."""
    updates, bases = [], (real, imaginary)
    while (pair := _like_updates(*bases)) is not None:
        updates.append(pair)
        bases = pair[0].operands[0], pair[1].operands[0]
    pairs = source_of(*bases)
    values = [each.operands[1] for pair in updates for each in pair]
    # A value that reads an earlier update would keep the updates of the parts alive as well.
    if pairs is None or not {each for pair in updates for each in pair}.isdisjoint(nodes.ancestors(values)):
        return _side_by_side(real, imaginary)
    for first, second in reversed(updates):
        value = _side_by_side(first.operands[1], second.operands[1])
        pairs = build.update(pairs, value, (*first.index, nodes.axis(len(value.shape) - 1)))
    return pairs


def _like_updates(real: Node, imaginary: Node) -> tuple[nodes.Update, nodes.Update] | None:
    if (
        type(real) is not nodes.Update
        or type(imaginary) is not nodes.Update
        or real.limits
        or imaginary.limits
    ):
        return None
    is_alike = real.index == imaginary.index and real.operands[1].shape == imaginary.operands[1].shape
    return (real, imaginary) if is_alike else None


def source_of(real: Node, imaginary: Node) -> Node | None:
    """The pairs whose parts they are, if any."""
    if not (isinstance(real, nodes.View) and isinstance(imaginary, nodes.View)):
        return None
    (source,), axes = real.operands, nodes.axes(len(real.shape))
    is_whole = build.shape_of(source) == (*build.shape_of(real), 2) and imaginary.operands[0] is source
    return source if is_whole and (real.index, imaginary.index) == ((*axes, 0), (*axes, 1)) else None


def _side_by_side(real: Node, imaginary: Node) -> Node:
    shape, axes = (*build.shape_of(real), 2), nodes.axes(len(real.shape) + 1)
    return build.choose(axes[-1], *(build.view(each, shape, axes[:-1]) for each in (imaginary, real)))
