"""Keeping weights in the few bits that they came in. Constant folding would widen them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from inloco._base.symbolic import dot, packed_strides
from inloco._compiler.movement import moved, peel, source_index, varies_along
from inloco._compiler.passes import constant_values, is_constant
from inloco._compiler.program_order import in_place_of, placed_before
from inloco._graph import build, nodes
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import Graph, Node, beneath_views, is_map
from inloco._graph.packing import unpacked
from inloco._graph.weight import LARGE_BYTES, PackedWeight, releasable, remembered

BYTES = (INT8, UINT8)
# A dequantisation is one or two casts, a difference, a product and perhaps another cast.
_DECODING = ("cast", "subtract", "multiply")
_DECODING_DEPTH = 5


def is_narrow_weight(node: Node) -> bool:
    """Whether it is a large constant of a narrow type."""
    is_narrow = isinstance(node, nodes.Constant) and dtypes.is_narrow(node.dtype)
    return is_narrow and math.prod(map(guards.example, node.shape)) >= LARGE_BYTES


def decoded_in_kernels(graph: Graph) -> set[Node]:
    """The narrow weights that folding must leave as they are."""
    weights = set(filter(is_narrow_weight, graph.nodes))
    expanded = [node.operands[1] for node in graph.nodes if weights and _wants_floats(node)]
    return weights.difference(nodes.ancestors(expanded))


def _wants_floats(node: Node) -> bool:
    """Whether it is a convolution, or a product with several matrices. Decoding is too slow for those."""
    if isinstance(node, nodes.Matmul):
        weights = node.operands[1]
        return is_constant(weights, or_computed=True) and any(size != 1 for size in weights.shape[:-2])
    return isinstance(node, Convolution)


def pack_weights(graph: Graph) -> Graph:
    """Gives kernels the large constants of 2 or 4 bits as bytes that hold several."""

    def rule(node: Node) -> Node:
        if not is_narrow_weight(node) or (bits := dtypes.bit_width(node.dtype)) == 8:
            return node
        assert isinstance(node, nodes.Constant)
        weight = releasable(node.stored)
        assert isinstance(weight, PackedWeight)
        codes = unpacked(build.constant(weight.packed), bits)
        place = dot(nodes.axes(len(node.shape)), packed_strides(node.shape))
        decoded = build.apply("bitcast", build.view(codes, node.shape, [place]), dtype=node.dtype)
        return placed_before(node, decoded)

    return graph.rewritten(rule) if any(map(is_narrow_weight, graph.nodes)) else graph


def keep_weights_narrow(graph: Graph) -> Graph:
    def rule(node: Node) -> Node:
        if isinstance(node, nodes.Gather):
            return _gather_first(node)
        if isinstance(node, nodes.Matmul | Convolution):
            return _with_stored_integers(node) if node.dtype == INT32 else _with_stored_halves(node)
        return node

    return graph.rewritten(rule)


def _with_weights(product: Node, weights: Node) -> Node:
    return replace(product, operands=(product.operands[0], weights))


def _with_stored_halves(product: Node) -> Node:
    views, weights = peel(product.operands[1])
    if product.dtype == FLOAT32 and is_map(weights, "cast"):
        (stored,) = weights.operands
        if dtypes.is_half(stored.dtype) and is_constant(stored):
            return _with_weights(product, moved(views, stored))
    return product


def _with_stored_integers(product: Node) -> Node:
    views, weights = peel(product.operands[1])
    wide, zero = weights.operands if is_map(weights, "subtract") else (weights, None)
    is_widened = is_map(wide, "cast") and wide.operands[0].dtype in BYTES
    if (
        product.operands[0].dtype != INT16
        or not is_widened
        or not (zero is None or is_constant(zero, or_computed=True))
    ):
        return product
    stored = _as_bytes(wide.operands[0])
    raw = _with_weights(product, moved(views, stored))
    if zero is None:
        return raw
    zero_views, zero_source = peel(zero)
    points = constant_values(zero_source)
    if not points.any():
        return raw
    low, high = dtypes.integer_range(stored.dtype)
    if points.min() < low or points.max() > high:
        return product
    views_of_zero = [*views, *zero_views]
    if isinstance(product, nodes.Matmul) and not varies_along(views_of_zero, product.operands[1], -2):
        return less_zero_point(raw, views_of_zero, zero_source)
    if is_constant(stored):
        values = constant_values(weights)
        if np.array_equal(narrow := values.astype(INT8, order="C"), values):
            signed = nodes.Constant(INT8, weights.shape, (), narrow, **in_place_of(weights))
            return _with_weights(product, moved(views, signed))
    return product


def _as_bytes(integers: Node) -> Node:
    """The integer kernels take nothing narrower. All plans share the bytes, and so their panels."""
    views, source = peel(integers.operands[0]) if is_map(integers, "cast") else ([], integers)
    if not is_narrow_weight(source) or integers.dtype != dtypes.widened(source.dtype):
        return integers
    assert isinstance(source, nodes.Constant)
    stored = remembered(source.stored, "bytes", lambda: releasable(source.values.astype(integers.dtype)))
    return moved(views, replace(source, dtype=integers.dtype, stored=stored))


def less_zero_point(raw: Node, views_of_zero: list[Node], zero: Node) -> Node:
    """`left @ (weights - zero)` as `left @ weights - row sums of left * zero`, which copies no weights."""
    left, shape, place = raw.operands[0], raw.shape, in_place_of(raw)
    wide = nodes.Map(INT32, left.shape, (left,), "cast", **place)
    sums = nodes.Reduce(INT32, (*left.shape[:-1], 1), (wide,), "add", (len(left.shape) - 1,), **place)
    by_row = nodes.broadcast_index(sums.shape, nodes.axes(len(shape)))
    rows = nodes.View(INT32, shape, (sums,), by_row, **place)
    index = source_index(views_of_zero, column_index(raw))
    points = nodes.Map(INT32, zero.shape, (zero,), "cast", **place)
    columns = nodes.View(INT32, shape, (points,), index, **place)
    share = nodes.Map(INT32, shape, (rows, columns), "multiply", **place)
    return nodes.Map(INT32, shape, (raw, share), "subtract", **place)


def column_index(product: Node) -> nodes.Index:
    """For each element of a product or convolution, the index of the first weight in its sum."""
    weights = product.operands[1]
    if isinstance(product, Convolution):
        channel, width = nodes.axis(1), weights.shape[-1]
        is_one_group = product.is_depthwise or weights.shape[0] == 1
        return (
            (*[0] * (len(weights.shape) - 1), channel)
            if is_one_group
            else (channel // width, 0, channel % width)
        )
    *batch, _, column = nodes.broadcast_index(weights.shape, nodes.axes(len(product.shape)))
    return (*batch, 0, column)


def _gather_first(gather: nodes.Gather) -> Node:
    """Looks rows up in a table as it is stored, and widens only those."""
    table, *positions = gather.operands
    if not _is_decoded(table, _DECODING_DEPTH):
        return gather

    def looked_up(node: Node, depth: int) -> Node:
        if depth and _is_decoding_step(node):
            operands = tuple(looked_up(each, depth - 1) for each in node.operands)
            return replace(node, shape=gather.shape, operands=operands, number=gather.number)
        source = beneath_views(node)
        if all(size == 1 for size in source.shape):
            index = (0,) * len(source.shape)
            return nodes.View(
                node.dtype, gather.shape, (source,), index, origin=node.origin, number=gather.number
            )
        return replace(gather, dtype=node.dtype, operands=(node, *positions))

    return looked_up(table, _DECODING_DEPTH)


def _is_decoding_step(node: Node) -> bool:
    return isinstance(node, nodes.Map) and node.operation in _DECODING


def _is_decoded(table: Node, depth: int) -> bool:
    """Whether it is a constant table of a narrower type, widened and perhaps scaled."""
    stored = table
    for _ in range(depth):
        stored = stored.operands[0] if _is_decoding_step(stored) else stored
    return (
        isinstance(stored, nodes.Constant)
        and any(size != 1 for size in stored.shape)
        and stored.dtype.itemsize < table.dtype.itemsize
        and is_constant(table, or_computed=True)
    )
