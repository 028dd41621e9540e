"""Choosing the convolutions whose lanes run along the pixels of a row, and not across the output channels.

Few outputs leave most lanes idle. And a small layer would spend longer on moving its channels innermost, and
back, than on its sums. The choice changes the order of the sums, so it does not look at a call's strides.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from inloco._base import dtypes
from inloco._base.memory import SHUFFLE_SPACING
from inloco._base.symbolic import Integer, ceiling_divide, is_nonnegative, slope
from inloco._base.target import Machine
from inloco._compiler.memory_formats import innermost_axes
from inloco._compiler.movement import peel, source_index
from inloco._compiler.opaque.convolution import has_finite_weights, winograd_for
from inloco._compiler.passes import is_constant
from inloco._compiler.program_order import in_place_of, placed_before
from inloco._graph import build, nodes
from inloco._graph.convolution import Convolution, PlanarConvolution
from inloco._graph.nodes import Graph, Node
from inloco._schedule.planar import DEEPEST, planar_tile
from inloco._schedule.stage import typical
from inloco._schedule.windows import unravelled

# The weights of a group are read where they lie, again for every few pixels.
_MOST_WEIGHTS = 16384
# Cycles to finish one vector of a pixel's channels, and to pad and start one row of a lone channel.
_EPILOGUE_CYCLES, _ROW_CYCLES = 4, 70
# In one row of all channels, if its width is not known: images of many channels tend to be small.
_USUAL_ROW_ELEMENTS = 2048


def use_planar_convolutions(graph: Graph, machine: Machine) -> Graph:
    if machine.is_gpu or not any(isinstance(node, Convolution) for node in graph.nodes):
        return graph
    innermost, interleaved = innermost_axes(graph), _wanted_interleaved(graph)
    chosen = {
        node.number
        for node in graph.nodes
        if isinstance(node, Convolution)
        and _is_possible(node)
        and _pays(node, _is_interleaved(node.operands[0], innermost), node in interleaved, machine)
    }

    def rule(node: Node) -> Node:
        return _planar(node, machine) if isinstance(node, Convolution) and node.number in chosen else node

    return graph.rewritten(rule) if chosen else graph


def _wanted_interleaved(graph: Graph) -> set[Node]:
    """The nodes that lead to a convolution, or to a view that moves their channels last."""
    wanted: set[Node] = set()
    for node in reversed(graph.nodes):
        is_moved = isinstance(node, nodes.View) and node.index[1:2] == nodes.axes(len(node.shape))[-1:]
        if isinstance(node, Convolution) or is_moved or node in wanted:
            wanted.update(node.operands)
    return wanted


def _is_interleaved(source: Node, innermost: Mapping[Node, int]) -> bool:
    """Whether its channels lie innermost, if the call's arrays are row-major."""
    while isinstance(source, nodes.Choose | nodes.Map) and source not in innermost:
        source = source.operands[0]
    views, base = peel(source)
    index = source_index(views, nodes.axes(len(source.shape)))
    return bool(index) and slope(index[innermost.get(base, -1)], nodes.axis(1)) == 1


def _sizes(node: Convolution) -> list[int]:
    """The groups, and the depth and outputs of each."""
    sizes = list(map(typical, node.operands[1].shape))
    return [*sizes[::-1], 1] if node.is_depthwise else sizes


def _is_possible(node: Convolution) -> bool:
    weights = node.operands[1]
    if not dtypes.is_float(node.dtype) or (node.support and not has_finite_weights(node)):
        return False
    _, depth, outputs = _sizes(node)
    is_small = depth <= DEEPEST and depth * outputs <= _MOST_WEIGHTS
    is_data = not isinstance(nodes.beneath_views(weights), nodes.Constant)
    return is_small and (weights.dtype == node.dtype if is_data else is_constant(weights))


def _phases(node: Convolution) -> int:
    """A long stride along the row, if the window is whole strides. Each place in one becomes a channel."""
    stride = node.strides[-1]
    return stride if stride > 2 and node.dilations[-1] == 1 and node.window[-1] % stride == 0 else 1


def _pays(node: Convolution, reads_interleaved: bool, gives_interleaved: bool, machine: Machine) -> bool:
    """Compares the cycles for one pixel of a group."""
    groups, depth, outputs = _sizes(node)
    lanes, width, phases = machine.vector_bytes // node.dtype.itemsize, node.shape[-1], _phases(node)
    if node.destination and 2 * typical(node.final_sizes[0]) > lanes:
        # A transposed convolution's sums are then moved into place faster by vectors of channels.
        return False
    stride = node.strides[-1] // phases
    tile, vectors = planar_tile(machine, outputs), -(-outputs // lanes)
    # A load takes two of a cycle's two turns, since it is not aligned, and a weight takes one.
    loads = tile.vectors * (stride if stride <= SHUFFLE_SPACING else lanes) + tile.outputs / 2
    sums = tile.vectors * tile.outputs
    # A row of unknown length may well be short.
    filled = width / (-(-width // lanes) * lanes) if isinstance(width, int) else 0.7
    planar = (depth * max(sums / 2, loads, 4) / sums + _EPILOGUE_CYCLES) * outputs / lanes / filled
    if node.is_depthwise:
        row = width if isinstance(width, int) else _USUAL_ROW_ELEMENTS / groups
        planar += _ROW_CYCLES * math.prod(node.strides) / row
        direct = (depth / 2 + _EPILOGUE_CYCLES) * -(-groups // lanes) / groups
    else:
        direct = depth * max(vectors / 2, 0.75) * (0.5 if winograd_for(node, machine) else 1)
        direct += vectors * _EPILOGUE_CYCLES
    channels = depth // math.prod(node.window)
    # An element takes about a cycle to change its layout.
    reading = channels * math.prod(node.strides) * (channels * groups > 1 or phases > 1)
    writing = outputs * (node.shape[1] != 1 and not node.destination)
    planar += reading * (reads_interleaved or phases > 1) + writing * gives_interleaved
    direct += reading * (not reads_interleaved) + writing * (not gives_interleaved)
    return planar < 0.85 * direct


def _planar(node: Convolution, machine: Machine) -> Node:
    """Its source has all the zeros that it reads, also for the idle lanes at the end of a row."""
    (source, weights), lanes = node.operands, machine.vector_bytes // node.dtype.itemsize
    if node.is_depthwise:
        weights = placed_before(node, build.view(weights, _sizes(node), nodes.axes(2)[::-1]))
    *space, width = node.shape[2:]
    reach = [
        (size - 1) * stride + (length - 1) * gap + 1
        for size, stride, length, gap in zip(
            (*space, ceiling_divide(width, lanes) * lanes),
            node.strides,
            node.window,
            node.dilations,
            strict=True,
        )
    ]
    has_room = (is_nonnegative(size - far) for size, far in zip(source.shape[2:], reach, strict=True))
    if any(pad != 0 for pad in node.pads) or not all(has_room):
        zeros = build.full((*source.shape[:2], *reach), 0, source.dtype)
        source = build.embed(source, (0, 0, *node.pads), zeros)
    if (phases := _phases(node)) > 1:
        source = _phases_as_channels(source, phases, reach[-1], typical(weights.shape[0]))
    window, strides = ((*each[:-1], each[-1] // phases) for each in (node.window, node.strides))
    geometry = window, strides, node.dilations, (0,) * len(reach)
    return PlanarConvolution(
        node.dtype,
        node.shape,
        (placed_before(node, source), weights),
        *geometry,
        True,
        scales=node.scales,
        destination=node.destination,
        final_sizes=node.final_sizes,
        **in_place_of(node),
    )


def _phases_as_channels(source: Node, phases: int, width: Integer, groups: int) -> Node:
    """In the order of the weights: in each group, all the channels of one phase, then those of the next."""
    batch, channel, *rows, pixel = nodes.axes(len(source.shape))
    members = typical(source.shape[1]) // groups
    group, phase, member = unravelled(channel, (groups, phases, members))
    shape = (source.shape[0], source.shape[1] * phases, *source.shape[2:-1], width // phases)
    return build.view(source, shape, (batch, group * members + member, *rows, pixel * phases + phase))
