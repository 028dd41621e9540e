"""Integer products on bytes, four to a lane, for processors that have an instruction for that.

The left side's zero point cannot be subtracted within a byte, so its share of the sums is taken off after.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from inloco._base.dtypes import INT8, INT16, INT32, UINT8, Array, DType
from inloco._base.target import Machine
from inloco._compiler.movement import moved, peel
from inloco._compiler.narrow import BYTES, in_place_of, is_map
from inloco._compiler.passes import is_constant
from inloco._compiler.weights import fact_of
from inloco._graph import nodes
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import Graph, Node, axis, beneath_views


def use_int8_matmul(graph: Graph, machine: Machine) -> Graph:
    if machine.int8_matmul is None:
        return graph
    wanted = INT8 if machine.int8_matmul == "signed" else UINT8
    flipped: dict[Node, Node] = {}

    def rule(node: Node) -> Node:
        if not isinstance(node, nodes.Matmul | Convolution) or node.operands[0].dtype != INT16:
            return node
        left, right = node.operands
        parts = _bytes_and_zero_point(beneath_views(left))
        if parts is None or right.dtype != INT8 or not is_constant(right) or not _has_fours(node):
            return node
        stored, zero = parts
        if machine.int8_matmul == "saturating" and not fact_of(right, _cannot_saturate):
            return node
        # Flipping the top bit moves a byte into the other type, by 128.
        shift = 0 if stored.dtype == wanted else 128 if wanted == UINT8 else -128
        if isinstance(node, Convolution):
            if isinstance(zero, nodes.Constant | None):
                node = replace(node, filler=(0 if zero is None else int(zero.values.item())) + shift)
            elif not _is_pointwise(node):
                return node
        if shift:
            centred = beneath_views(left)
            # A shared flip must come before each of its readers in program order.
            if stored not in flipped or flipped[stored].number > centred.number:
                flipped[stored] = _flip(stored, wanted, centred)
            stored = flipped[stored]
        sums = replace(node, operands=(moved(peel(left)[0], stored), right))
        return sums if zero is None and not shift else _corrected(sums, zero, shift)

    return graph.rewritten(rule) if any(node.dtype == INT16 for node in graph.nodes) else graph


def _bytes_and_zero_point(centred: Node) -> tuple[Node, Node | None] | None:
    wide, zero = centred.operands if is_map(centred, "subtract") else (centred, None)
    if not is_map(wide, "cast") or (stored := wide.operands[0]).dtype not in BYTES:
        return None
    if zero is None:
        return stored, None
    zero = beneath_views(zero)
    if any(size != 1 for size in zero.shape):
        return None
    if isinstance(zero, nodes.Constant) and zero.values.astype(stored.dtype) != zero.values:
        return None
    return stored, zero


def _is_pointwise(node: Convolution) -> bool:
    """Whether each pixel reads just its own, so that no tap falls outside."""
    is_plain = all(each == 1 for each in (*node.window, *node.strides)) and all(pad == 0 for pad in node.pads)
    return is_plain and node.shape[2:] == node.operands[0].shape[2:]


def _has_fours(node: Node) -> bool:
    left, right = node.operands
    if isinstance(node, Convolution):
        return not node.is_depthwise and left.shape[1] // right.shape[0] % 4 == 0
    return right.shape[-2] % 4 == 0


def _cannot_saturate(weights: Array) -> bool:
    """The instruction sums each two products in 16 bits."""
    sizes = np.abs(weights, dtype=INT16)
    return bool((sizes[..., ::2, :] + sizes[..., 1::2, :]).max() <= 128)


def _column_sums(weights: Array) -> Array:
    sums: Array = weights.sum(-2, dtype=INT32)
    return sums


def _flip(stored: Node, dtype: DType, at: Node) -> Node:
    place = in_place_of(at)
    top = nodes.Constant(dtype, (), (), np.array(128).astype(dtype), **place)
    bits = nodes.Map(dtype, stored.shape, (stored,), "bitcast", **place)
    return nodes.Map(
        dtype, stored.shape, (bits, nodes.View(dtype, stored.shape, (top,), (), **place)), "xor", **place
    )


def _corrected(sums: Node, zero: Node | None, shift: int) -> Node:
    place, rank = in_place_of(sums), len(sums.shape)

    def spread(source: Node, index: nodes.Index) -> Node:
        return nodes.View(INT32, sums.shape, (source,), index, **place)

    def combined(operation: str, *operands: Node) -> Node:
        return nodes.Map(INT32, operands[0].shape, operands, operation, **place)

    def constant(values: Any) -> Node:
        array = np.array(values, INT32, order="C")
        return nodes.Constant(INT32, array.shape, (), array, **place)

    totals = fact_of(sums.operands[1], _column_sums)
    if isinstance(sums, Convolution):
        totals, index = totals.ravel(), [axis(1)]
    else:
        first = rank - 1 - totals.ndim
        index = [*(axis(first + number) for number in range(totals.ndim - 1)), axis(rank - 1)]
    columns = tuple(0 if size == 1 else entry for size, entry in zip(totals.shape, index, strict=True))
    if zero is None or isinstance(zero, nodes.Constant):
        point = shift + (0 if zero is None else int(zero.values.item()))
        return combined("subtract", sums, spread(constant(totals * point), columns))
    points = spread(combined("cast", zero), (0,) * len(zero.shape))
    points = combined("add", points, spread(constant(shift), ())) if shift else points
    return combined("subtract", sums, combined("multiply", points, spread(constant(totals), columns)))
