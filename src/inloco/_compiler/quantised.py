"""Finding products of dequantised integers, and doing them in integers."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT32, FLOAT64, INT16, INT32, Array
from inloco._compiler.movement import moved, peel, source_index, varies_along
from inloco._compiler.narrow import BYTES, column_index, keep_weights_narrow
from inloco._compiler.passes import constant_values, is_constant
from inloco._compiler.program_order import in_place_of
from inloco._graph import nodes
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import Graph, Node, is_map

# The greatest difference of two bytes.
_SPAN = 255
_FLOATS = np.finfo(np.float32)


def use_integer_matmuls(graph: Graph) -> Graph:
    """Also leaves the weights of products and look-ups in the narrow types that they came in."""
    if not any(is_map(node, "cast") and node.operands[0].dtype.itemsize <= 2 for node in graph.nodes):
        return graph
    return keep_weights_narrow(_share_widening(graph.rewritten(_in_integers)))


@dataclass(frozen=True)
class _Dequantised:
    """A float32 tensor as int16 values times a scale."""

    integers: Node
    # No integer has a greater magnitude.
    reach: int
    scale: Node
    # From the tensor down to `scale`, outermost first.
    moves: list[Node]


def _dequantised(node: Node, pads: bool) -> _Dequantised | None:
    """Recognises `(bytes - zero_point) * scale`, under views and, with `pads`, borders of zeros."""
    moves, scaled = peel(node, pads)
    if not is_map(scaled, "multiply"):
        return None
    difference, factor = scaled.operands
    wide, zero = difference.operands if is_map(difference, "subtract") else (difference, None)
    if not is_map(wide, "cast") or (stored := wide.operands[0]).dtype not in BYTES:
        return None
    integers: Node = replace(wide, dtype=INT16)
    low, high = dtypes.integer_range(stored.dtype)
    reach = max(-low, high)
    if zero is not None:
        views, point = peel(zero)
        if is_constant(point, or_computed=True):
            values = constant_values(point)
            if not np.array_equal(values, np.clip(np.rint(values), low, high)):
                return None
            reach = int(max(values.max() - low, high - values.min()))
            point = nodes.Constant(
                INT16, point.shape, (), np.array(values, INT16, order="C"), **in_place_of(point)
            )
        elif is_map(point, "cast") and point.operands[0].dtype == stored.dtype:
            reach, point = _SPAN, replace(point, dtype=INT16)
        else:
            return None
        integers = replace(difference, dtype=INT16, operands=(integers, moved(views, point)))
    views, scale = peel(factor)
    return _Dequantised(moved(moves, integers), reach, scale, [*moves, *views])


def _in_integers(product: Node) -> Node:
    if not isinstance(product, nodes.Matmul | Convolution) or product.dtype != FLOAT32:
        return product
    source, weights = product.operands
    if weights.dtype != FLOAT32 or (left := _dequantised(source, pads=True)) is None:
        return product
    right = _dequantised(weights, pads=False)
    if right is None or any(size != 1 for size in left.scale.shape):
        return product
    if not is_constant(weights, or_computed=True):
        return product
    depth = guards.example(weights.shape[-2])
    if varies_along(right.moves, weights, -2) or depth * left.reach * right.reach >= 1 << 31:
        return product
    known = [each.scale for each in (left, right) if is_constant(each.scale, or_computed=True)]
    scales = [constant_values(each).astype(FLOAT64) for each in known]
    # If only the weights' scale is known, its square is tested, which leaves room for the sums.
    with np.errstate(all="ignore"):
        if not all(map(_is_ordinary, [*scales, scales[0] * scales[-1]])):
            return product

    shape, place = product.shape, in_place_of(product)

    def times(node: Node, factor: Node, index: nodes.Index) -> Node:
        spread = nodes.View(FLOAT32, node.shape, (factor,), index, **place)
        return nodes.Map(FLOAT32, node.shape, (node, spread), "multiply", **place)

    sums = replace(product, dtype=INT32, operands=(left.integers, right.integers))
    real = nodes.Map(FLOAT32, shape, (sums,), "cast", **place)
    columns, first = source_index(right.moves, column_index(product)), (0,) * len(left.scale.shape)
    if len(scales) == 2:
        return times(real, times(right.scale, left.scale, first), columns)
    # The product of the two scales might leave the range of floats, unseen.
    return times(times(real, right.scale, columns), left.scale, first)


def _is_ordinary(scale: Array) -> bool:
    """Whether it has its full precision in float32, and takes no byte to an Inf."""
    size = np.abs(scale)
    return bool(np.all((size == 0) | ((size >= _FLOATS.tiny) & (size <= _FLOATS.max / (_SPAN + 1)))))


def _share_widening(graph: Graph) -> Graph:
    """Products that read one narrow tensor each widen it, and subtract its zero point. Once is enough."""
    seen: dict[Hashable, Node] = {}

    def shared(node: Node, detail: Hashable) -> Node:
        return seen.setdefault((node.dtype, node.shape, node.operands, detail), node)

    def rule(node: Node) -> Node:
        if isinstance(node, nodes.Matmul | Convolution) and node.dtype == FLOAT32:
            # Other readers of a 16-bit float widen it in registers, and must not be made to share.
            left, right = node.operands
            if is_map(left, "cast") and dtypes.is_half(left.operands[0].dtype):
                return replace(node, operands=(shared(left, "cast"), right))
        if node.dtype != INT16:
            return node
        if isinstance(node, nodes.View):
            return shared(node, node.index)
        if isinstance(node, nodes.Constant) and all(size == 1 for size in node.shape):
            return shared(node, node.values.item())
        if isinstance(node, nodes.Map) and node.operation in ("cast", "subtract"):
            return shared(node, node.operation)
        return node

    return graph.rewritten(rule)
