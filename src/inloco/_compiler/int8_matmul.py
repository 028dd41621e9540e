"""Integer products with constant weights, in the quickest form that is exact on the processor.

That is four bytes to a lane, or else two 16-bit integers, and floats for a depthwise convolution. The left
side's zero point cannot be subtracted within a byte, so its share of the sums is taken off after.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from inloco._base.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, Array, DType
from inloco._base.symbolic import Integer
from inloco._base.target import Machine
from inloco._compiler.movement import moved, peel
from inloco._compiler.narrow import BYTES, less_zero_point
from inloco._compiler.passes import constant_values, is_constant
from inloco._compiler.program_order import in_place_of, placed_before
from inloco._compiler.weights import fact_of
from inloco._graph import build, nodes
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import Graph, Node, axis, beneath_views, is_map
from inloco._schedule.excess import STEP, excess_of
from inloco._schedule.panels import tile_for
from inloco._schedule.stage import typical

# No byte is further from a zero point, even from one of the other type.
_REACH = 383
# Every integer up to this is a float32.
_EXACT_FLOATS = 1 << 24


def use_int8_matmul(graph: Graph, machine: Machine) -> Graph:
    flipped: dict[Node, Node] = {}

    def rule(node: Node) -> Node:
        if not isinstance(node, nodes.Matmul | Convolution) or node.dtype != INT32:
            return node
        if node.operands[0].dtype != INT16 or not is_constant(node.operands[1]):
            return node
        if isinstance(node, Convolution) and node.is_depthwise:
            return _with_float_weights(node)
        node, zero = _with_byte_weights(node)
        sums = _on_bytes(_in_whole_steps(node, STEP), machine, flipped) or _in_whole_steps(node, 2)
        if zero is None:
            return sums
        difference = less_zero_point(node, [zero], beneath_views(zero))
        return replace(difference, operands=(sums, difference.operands[1]))

    has_work = not machine.is_gpu and any(node.dtype == INT16 for node in graph.nodes)
    return graph.rewritten(rule) if has_work else graph


def _with_byte_weights(node: Node) -> tuple[Node, Node | None]:
    """A loop's body gets its weights centred already. Gives them as bytes, with a zero point if need be."""
    left, right = node.operands
    if not isinstance(node, nodes.Matmul) or right.dtype != INT16:
        return node, None
    values = constant_values(right)
    low, high = int(values.min()), int(values.max())
    if high - low > 255:
        return node, None
    point = min(max(0, -128 - low), 127 - high)
    weights = placed_before(node, build.constant(np.array(values + np.int32(point), INT8, order="C")))
    zero = placed_before(node, build.full(right.shape, point, INT16)) if point else None
    return replace(node, operands=(left, weights)), zero


def _on_bytes(node: Node, machine: Machine, flipped: dict[Node, Node]) -> Node | None:
    """None if the instruction does not suit. `flipped` has the tensors that were moved to the other type."""
    left, right = node.operands
    moves, centred = peel(left, pads=True)
    parts = _bytes_and_zero_point(centred)
    if machine.int8_matmul is None or parts is None or right.dtype != INT8 or _run(node) % STEP != 0:
        return None
    if machine.int8_matmul == "saturating" and not _hardly_saturates(right, machine):
        return None
    (stored, zero), wanted = parts, INT8 if machine.int8_matmul == "signed" else UINT8
    # Flipping the top bit moves a byte into the other type, by 128.
    shift, filler = 0 if stored.dtype == wanted else 128 if wanted == UINT8 else -128, 0
    if isinstance(zero, nodes.Constant | None):
        filler = (0 if zero is None else int(zero.values.item())) + shift
    elif beneath_views(left) is not centred or (isinstance(node, Convolution) and not _is_pointwise(node)):
        return None
    if shift:
        # A shared flip must come before each of its readers in program order.
        if stored not in flipped or flipped[stored].number > centred.number:
            flipped[stored] = _flip(stored, wanted, centred)
        stored = flipped[stored]
    sums = replace(node, operands=(moved(moves, stored, filler), right))
    sums = replace(sums, filler=filler) if isinstance(sums, Convolution) else sums
    return sums if zero is None and not shift else _corrected(sums, zero, shift)


def _in_whole_steps(node: Node, steps: int) -> Node:
    """Gives a convolution channels of zeros, until an instruction can take so many at a time."""
    (source, weights), run = node.operands, _run(node)
    if (
        not isinstance(node, Convolution)
        or weights.shape[0] != 1
        or not isinstance(run, int)
        or run % steps == 0
    ):
        return node
    taps = constant_values(weights).reshape(-1, run, typical(node.shape[1]))
    values = np.pad(taps, [(0, 0), (0, -run % steps), (0, 0)]).reshape(1, -1, taps.shape[2])
    zeros = build.full((source.shape[0], run + -run % steps, *source.shape[2:]), 0, source.dtype)
    operands = build.embed(source, [0] * len(source.shape), zeros), build.constant(values)
    return replace(node, operands=tuple(placed_before(node, each) for each in operands))


def _with_float_weights(node: Convolution) -> Node:
    """A depthwise sum is short enough to be exact in floats, which multiply and add in one instruction."""
    source, weights = node.operands
    values = np.array(constant_values(weights), FLOAT32, order="C")
    is_bounded = _bytes_and_zero_point(peel(source, pads=True)[1]) is not None
    if not is_bounded or _REACH * np.abs(values).sum(0).max() >= _EXACT_FLOATS:
        return node
    return replace(node, operands=(source, placed_before(node, build.constant(values))))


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


def _run(node: Node) -> Integer:
    """The steps of the depth that lie side by side in the left operand."""
    left, right = node.operands
    return left.shape[1] // right.shape[0] if isinstance(node, Convolution) else right.shape[-2]


def _hardly_saturates(weights: Node, machine: Machine) -> bool:
    excess, (depth, columns) = fact_of(weights, excess_of), map(typical, weights.shape[-2:])
    width = tile_for(machine, INT32, columns, True, STEP).columns
    return excess is not None and excess.is_worthwhile(depth, columns, width)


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
    columns = nodes.broadcast_index(totals.shape, index)
    if zero is None or isinstance(zero, nodes.Constant):
        point = shift + (0 if zero is None else int(zero.values.item()))
        return combined("subtract", sums, spread(constant(totals * point), columns))
    points = spread(combined("cast", zero), (0,) * len(zero.shape))
    points = combined("add", points, spread(constant(shift), ())) if shift else points
    return combined("subtract", sums, combined("multiply", points, spread(constant(totals), columns)))
