"""Finding float matmuls by dequantised weights, which a block-quantised matmul reads as they are packed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT32, FLOAT64, INT16, UINT8, Array, DType
from inloco._base.symbolic import ceiling_divide, loop_variable, product, variables_of
from inloco._base.target import Machine
from inloco._compiler.movement import moved, peel, source_index
from inloco._compiler.narrow import BYTES
from inloco._compiler.passes import constant_values, is_constant
from inloco._compiler.program_order import in_place_of
from inloco._compiler.weights import peak_of, release_for, spelling_of
from inloco._graph import nodes
from inloco._graph.block_matmul import BlockMatmul
from inloco._graph.nodes import Graph, Node, axis, bounded_axes, is_map
from inloco._graph.weight import LARGE_BYTES, releasable, remembered, values_of

_BLOCK_SIZES = (512, 256, 128, 64, 32, 16)


class _Stored(NamedTuple):
    """A constant, and the views that lead down to it from a matmul's weights."""

    views: list[Node]
    constant: nodes.Constant

    def matrix(self, weights: Node, step: int = 1) -> Node:
        """Its elements for every `step`th row of the weights."""
        *batch, depth, columns = weights.shape
        source, shape = self.constant, (ceiling_divide(depth, step), columns)
        index = source_index(self.views, (*[0] * len(batch), axis(0) * step, axis(1)))
        if (shape, index) == (source.shape, nodes.axes(2)):
            return source
        return nodes.View(source.dtype, shape, (source,), index, **in_place_of(source))

    def varies_within(self, weights: Node, rows: int) -> bool:
        """Whether it may change within a block of so many rows, or from one matrix to the next."""
        *batch, _, column = bounded_axes(weights.shape)
        block, row = (
            loop_variable("block", ceiling_divide(weights.shape[-2], rows)),
            loop_variable("row", rows),
        )
        index = source_index(self.views, (*batch, block * rows + row if rows > 1 else block, column))
        return not variables_of(index).isdisjoint([*batch, row])


def use_block_matmuls(graph: Graph, machine: Machine) -> Graph:
    if machine.is_gpu or not any(node.dtype.itemsize == 1 for node in graph.nodes):
        return graph
    return graph.rewritten(_in_blocks)


def _stored(node: Node, above: list[Node]) -> _Stored | None:
    """Looks through views, and through casts that widen."""
    views, source = peel(node)
    views = [*above, *views]
    if is_map(source, "cast") and (inner := source.operands[0]).dtype != FLOAT64:
        return _stored(inner, views) if source.dtype in (FLOAT32, dtypes.widened(inner.dtype)) else None
    return _Stored(views, source) if isinstance(source, nodes.Constant) else None


def _unrounded(weights: Node) -> tuple[list[Node], Node, DType]:
    """The views over a float32 tensor, that tensor, and the float type that it passes through on the way."""
    views, source = peel(weights)
    if is_map(source, "cast") and source.dtype == FLOAT32 and dtypes.is_half(source.operands[0].dtype):
        inner, source = peel(source.operands[0])
        views += inner
    if is_map(source, "cast") and dtypes.is_half(source.dtype):
        return views, source.operands[0], source.dtype
    return views, source, FLOAT32


def _parts(weights: Node) -> list[_Stored] | None:
    """Recognises `(codes - zero_points) * scales`. Gives the codes, the scales, and any zero points."""
    views, scaled, real = _unrounded(weights)
    if not (
        is_map(scaled, "multiply") and scaled.dtype == FLOAT32 and is_constant(weights, or_computed=True)
    ):
        return None
    difference, factor = scaled.operands
    first, *others = difference.operands if is_map(difference, "subtract") else (difference,)
    parts = [part for each in (first, factor, *others) if (part := _stored(each, views))]
    if len(parts) < 2 + len(others):
        return None
    codes, scales, *_ = parts
    dtype, depth = codes.constant.dtype, guards.example(weights.shape[-2])
    # Bytes are left to folding if they have one scale for each column, or make 16-bit floats.
    is_apt = (dtypes.is_narrow(dtype) and dtypes.is_integer(dtype)) or (
        dtype in BYTES and real == FLOAT32 and scales.varies_within(weights, depth)
    )
    count = guards.example(depth * weights.shape[-1])
    if not (is_apt and LARGE_BYTES <= count <= guards.example(product(codes.constant.shape))):
        return None
    if codes.varies_within(weights, 1) or not (
        scales.constant.dtype == FLOAT32 or dtypes.is_half(scales.constant.dtype)
    ):
        return None
    # A weight that overflows must be made, for its Inf and for a checked run's report.
    reach = peak_of(scales.constant) * 2 ** dtypes.bit_width(dtype)
    return parts if reach < float(dtypes.float_facts(real).max) else None


def _block_size(weights: Node, parameters: list[_Stored]) -> int | None:
    """The longest within which the parameters stay the same, and that pads the depth by little."""
    depth = guards.example(weights.shape[-2])
    for size in _BLOCK_SIZES:
        is_snug = -depth % size < max(depth // 8, _BLOCK_SIZES[-1])
        if is_snug and not any(each.varies_within(weights, size) for each in parameters):
            return size
    return None


def _in_blocks(node: Node) -> Node:
    if not isinstance(node, nodes.Matmul) or node.dtype != FLOAT32:
        return node
    left, weights = node.operands
    parts = _parts(weights) if left.shape[:-1] == node.shape[:-1] else None
    if parts is None or (size := _block_size(weights, parts[1:])) is None:
        return node
    codes, scales, *zero_points = parts
    dtype, steps = codes.constant.dtype, scales.matrix(weights, size)
    bits, (low, high) = dtypes.bit_width(dtype), dtypes.integer_range(dtype)
    zeros = zero_points[0].matrix(weights, size) if zero_points else _zeros_like(steps)
    points = constant_values(zeros).astype(FLOAT32)
    if not np.array_equal(points, np.clip(np.rint(points), low, high)):
        return node
    packed = _packed(codes.matrix(weights), dtype, size)
    _release(moved(codes.views, codes.constant), packed)
    is_centred = np.all(points - low == 2 ** (bits - 1))
    operands = (
        (left, packed, steps) if is_centred else (left, packed, steps, _packed(zeros, dtype, 8 // bits))
    )
    return BlockMatmul(FLOAT32, node.shape, operands, bits, size, False, **in_place_of(node))


def _zeros_like(matrix: Node) -> Node:
    zero = nodes.Constant(UINT8, (), (), np.zeros((), UINT8), **in_place_of(matrix))
    return nodes.View(UINT8, matrix.shape, (zero,), (), **in_place_of(matrix))


def _packed(matrix: Node, dtype: DType, multiple: int) -> nodes.Constant:
    """Values of `dtype` as codes from 0 up, packed along columns that are padded to a `multiple`."""
    bits, low, source = dtypes.bit_width(dtype), dtypes.integer_range(dtype)[0], nodes.beneath_views(matrix)
    assert isinstance(source, nodes.Constant)

    def packed() -> Array:
        values = constant_values(matrix)
        codes = np.zeros((len(values) + -len(values) % multiple, values.shape[1]), UINT8)
        codes[: len(values)] = values.astype(INT16) - low
        shifted: Array = codes.reshape(-1, 8 // bits, codes.shape[1]) << _shifts(bits)
        return np.asarray(shifted.sum(1, UINT8))

    key = dtype, multiple, spelling_of(peel(matrix)[0])
    stored = remembered(source.stored, key, lambda: releasable(packed()))
    return nodes.Constant(UINT8, stored.shape, (), stored, **in_place_of(source))


def _shifts(bits: int) -> Array:
    return np.arange(0, 8, bits, dtype=UINT8)[:, None]


def _release(weights: Node, packed: nodes.Constant) -> None:
    """The packed codes can give the weights back, so these need not be held too."""
    dtype, shape, stored = weights.dtype, weights.shape, packed.stored
    bits, low = dtypes.bit_width(dtype), dtypes.integer_range(dtype)[0]

    def restore() -> Array:
        codes = values_of(stored)[:, None] >> _shifts(bits) & 2**bits - 1
        rows = codes.reshape(-1, codes.shape[-1])[: shape[-2]]
        return np.asarray(rows.astype(INT16) + low).astype(dtype).reshape(shape)

    release_for(weights, restore)
