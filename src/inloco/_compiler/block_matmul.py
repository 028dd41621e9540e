"""Block-quantised matmuls get their weights in panels, or else become a plain matmul by decoded weights."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from inloco._base import guards
from inloco._base.dtypes import FLOAT32, INT32, UINT8
from inloco._base.symbolic import Integer, ceiling_divide, product
from inloco._base.target import Machine
from inloco._compiler.passes import is_constant
from inloco._compiler.program_order import placed_before
from inloco._compiler.weights import peak_of, through_streams
from inloco._graph import build, nodes
from inloco._graph.block_matmul import (
    LARGEST_CODE,
    LEAST_PEAK,
    LONGEST_BLOCK,
    PANEL_COLUMNS,
    BlockFormat,
    BlockMatmul,
    PackedBlockMatmul,
    QuantisedRows,
)
from inloco._graph.nodes import Graph, Node, axis
from inloco._graph.origin import originating_from
from inloco._schedule.panels import Streams

# Scales and zero points below this make no weight overflow, so a checked run need not look at those.
_ORDINARY = 2.0**60


def lower_block_matmuls(graph: Graph, machine: Machine) -> Graph:
    if not any(isinstance(node, BlockMatmul) for node in graph.nodes):
        return graph
    packer = _Packer(machine)

    def rule(node: Node) -> Node:
        if not isinstance(node, BlockMatmul):
            return node
        suits = not machine.is_gpu and _suits_panels(node)
        with originating_from(node.origin):
            return placed_before(node, packer.packed(node) if suits else _decomposed(node))

    return graph.rewritten(rule).rewritten(packer.shared)


def _suits_panels(node: BlockMatmul) -> bool:
    codes, *others = weights = node.operands[1:]
    return (
        node.block_size % 16 == 0
        and all(map(is_constant, weights))
        and codes.shape[0] * 8 == others[0].shape[0] * node.block_size * node.bits
        and all(each.dtype == UINT8 or peak_of(each) < _ORDINARY for each in others)
    )


def _padded(x: Node, multiple: int) -> Node:
    """With zeros after each row."""
    shape = (*x.shape[:-1], ceiling_divide(x.shape[-1], multiple) * multiple)
    return x if shape == x.shape else build.embed(x, [0] * len(shape), build.full(shape, 0, x.dtype))


class _Packer:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        # Matmuls that read one tensor share its matrix and its records.
        self._left_sides: dict[Hashable, tuple[Node, Node]] = {}
        # By the identity of a constant's elements: the same, read from their panels.
        self._sources: dict[int, Node] = {}

    def packed(self, node: BlockMatmul) -> Node:
        left, codes, *others = node.operands
        form = BlockFormat(node.bits, node.block_size, self._steps(node))
        if (left, form) not in self._left_sides:
            matrix = placed_before(node, _as_matrix(left, form))
            self._left_sides[left, form] = matrix, placed_before(node, _as_records(matrix, form))
        weights = self._in_panels(codes, INT32.itemsize, form.words), *map(self._in_panels, others)
        return PackedBlockMatmul(FLOAT32, node.shape, (*self._left_sides[left, form], *weights), form)

    def shared(self, node: Node) -> Node:
        """Other readers use the panels too, so a table that is tied to a matmul is held once."""
        return self._sources.get(id(node.stored), node) if isinstance(node, nodes.Constant) else node

    def _steps(self, node: BlockMatmul) -> int:
        kind = self._machine.int8_matmul
        has_bytes = kind is not None and not (kind == "saturating" and node.bits == 8)
        return 1 if not node.quantises else 4 if has_bytes else 2

    def _in_panels(self, matrix: Node, steps: int = 1, streams: int = 1) -> Node:
        packed, source = through_streams(matrix, Streams(PANEL_COLUMNS, steps, streams))
        old = nodes.beneath_views(matrix)
        assert isinstance(old, nodes.Constant)
        if source is not None:
            self._sources.setdefault(id(old.stored), source)
        return packed


def _as_matrix(left: Node, form: BlockFormat) -> Node:
    rows = _padded(build.cast(left, FLOAT32), form.chunk)
    return build.reshape(rows, (product(rows.shape[:-1]), rows.shape[-1]))


def _as_records(matrix: Node, form: BlockFormat) -> Node:
    if form.steps == 1:
        return matrix
    rows, depth = matrix.shape
    return QuantisedRows(INT32, (rows, depth // form.chunk * form.record_words), (matrix,), form)


def _decomposed(node: BlockMatmul) -> Node:
    left, codes, scales, *given = node.operands
    shape, block = (guards.resolve(left.shape[-1]), node.shape[-1]), axis(0) // node.block_size

    def decoded(source: Node, row: Integer) -> Node:
        if source.dtype != UINT8:
            return build.cast(build.view(source, shape, (row, axis(1))), FLOAT32)
        shifts = np.arange(0, 8, node.bits, dtype=UINT8)
        packed = build.view(source, shape, (row // len(shifts), axis(1)))
        low = build.apply(
            "shift_right", packed, build.view(build.constant(shifts), shape, [row % len(shifts)])
        )
        return build.cast(build.apply("and", low, build.full(shape, 2**node.bits - 1, UINT8)), FLOAT32)

    zeros = decoded(given[0], block) if given else build.full(shape, 2 ** (node.bits - 1), FLOAT32)
    centred = build.apply("subtract", decoded(codes, axis(0)), zeros)
    weights, left = build.apply("multiply", centred, decoded(scales, block)), build.cast(left, FLOAT32)
    left = _rounded(left, min(node.block_size, LONGEST_BLOCK)) if node.quantises else left
    return build.matmul(left, weights, node.shape)


def _rounded(x: Node, block_size: int) -> Node:
    """The values that the quantised blocks of each row stand for."""
    padded, rank = _padded(x, block_size), len(x.shape)
    blocks = build.reshape(padded, (*x.shape[:-1], padded.shape[-1] // block_size, block_size))
    peaks = build.reduce("maximum", build.apply("absolute", blocks), [rank])
    peaks = build.apply("maximum", peaks, build.full(peaks.shape, LEAST_PEAK, FLOAT32))
    largest, index = build.full(peaks.shape, LARGEST_CODE, FLOAT32), nodes.axes(rank)
    inverses, scales = (
        build.view(build.apply("divide", *pair), x.shape, (*index[:-1], index[-1] // block_size, 0))
        for pair in ((largest, peaks), (peaks, largest))
    )
    return build.apply("multiply", build.apply("rint", build.apply("multiply", x, inverses)), scales)
