"""Proving that a graph can be split along one axis, whose length is a symbol.

Call each position along that axis a *member*. A node either has nothing to do with the length, or has one
axis that holds the members. Each of its elements must come from the same member of its operands, by a formula
that knows neither which member that is nor how many there are. The graph then gives the same elements for any
run of members, whatever it was traced for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from inloco._base.symbolic import Integer, Shape, Symbol, is_below, loop_variable, slope, symbols_of
from inloco._dask.node_fields import substituted, symbols_in
from inloco._graph import nodes
from inloco._graph.attention import Attention
from inloco._graph.block_matmul import BlockMatmul
from inloco._graph.convolution import Convolution
from inloco._graph.fourier import Fourier
from inloco._graph.nodes import Graph, Index, Node, own_fields
from inloco._graph.scan_loop import ScanLoop, ScanResult
from inloco._graph.sequences import Accumulation, Determinant, Ranking, Scan, Search
from inloco._graph.sparse import SparseMatmul

COMBINES = "combines the elements along"
MOVES = "picks, moves or adds elements along"
USES_POSITION = "uses the position along"
USES_SIZE = "uses the size of"
PAIRS = "pairs different elements along"
MERGES = "merges another axis with"
# Those that the rules below look into.
_FORMULA_FIELDS = ("shape", "index", "inverse", "value", "condition")


class Unsplittable(Exception):
    def __init__(self, node: Node, deed: str) -> None:
        self.node, self.deed = node, deed


@dataclass(frozen=True)
class BatchAxis:
    """The axis that holds the members, with `width` positions for each.

    A reshape may have merged it with others. Position `p` then belongs to member `p // run % length`. `run`
    is None while the node is the same for all members, so that any would do.
    """

    axis: int
    width: int
    run: int | None


def prove(graph: Graph, length: Symbol, sizes: Mapping[Symbol, Integer]) -> dict[Node, BatchAxis]:
    """The batch axis of each node that has one. `sizes` replace the symbols that all chunks share."""
    proof = _Proof(length, sizes)
    proof.walk(graph)
    return proof.batch_axes


class _Proof:
    def __init__(self, length: Symbol, sizes: Mapping[Symbol, Integer]) -> None:
        self._length, self._sizes = length, sizes
        self._member = loop_variable("member", length)
        self.batch_axes: dict[Node, BatchAxis] = {}

    def walk(self, graph: Graph) -> None:
        for node in graph.nodes:
            fields = {name: substituted(value, self._sizes) for name, value in own_fields(node).items()}
            if isinstance(node, ScanLoop):
                self._repeat(node, fields["steps"])
                continue
            batch_axis = self._by_shape(node)
            if batch_axis is not None:
                self.batch_axes[node] = self._checked(node, batch_axis)
            elif not isinstance(node, ScanResult) and any(each in self.batch_axes for each in node.operands):
                raise Unsplittable(node, _deed(node))
            others = [
                value for name, value in fields.items() if batch_axis is None or name not in _FORMULA_FIELDS
            ]
            if self._length in symbols_in(tuple(others)):
                raise Unsplittable(node, USES_SIZE)

    def _shape(self, node: Node) -> Shape:
        shape: Shape = substituted(node.shape, self._sizes)
        return shape

    def _by_shape(self, node: Node) -> BatchAxis | None:
        shape = self._shape(node)
        found = [axis for axis, size in enumerate(shape) if self._length in symbols_of(size)]
        if not found:
            return None
        if len(found) > 1:
            raise Unsplittable(node, PAIRS)
        width = slope(shape[found[0]], self._length)
        if not isinstance(width, int) or shape[found[0]] != self._length * width:
            raise Unsplittable(node, _deed(node))
        return BatchAxis(found[0], width, 1 if width == 1 else None)

    def _checked(self, node: Node, batch_axis: BatchAxis) -> BatchAxis:
        """`batch_axis`, with the run that the operands give it."""
        operands, rank = node.operands, len(node.shape)
        match node:
            case nodes.Input() | nodes.Blank() | ScanResult():
                if isinstance(node, ScanResult) and batch_axis.width != 1:
                    raise Unsplittable(node, MERGES)
                return batch_axis
            case nodes.Formula():
                return self._free(node, batch_axis, [node.value], USES_POSITION)
            case nodes.Map() | nodes.Verify():
                return self._aligned(node, batch_axis, operands)
            case nodes.Choose():
                return self._free(node, self._aligned(node, batch_axis, operands), [node.condition], MOVES)
            case nodes.View():
                return self._reading(node, batch_axis, node.index, node.inverse)
            case nodes.Gather():
                return self._reading(node, self._aligned(node, batch_axis, operands[1:]), node.index, None)
            case nodes.Update() | Accumulation():
                return self._writing(node, self._aligned(node, batch_axis, operands[:1]), node.index)
            case nodes.Reduce():
                return self._aligned(node, batch_axis, operands)
            case Scan() | Ranking() | Fourier() if node.axis != batch_axis.axis:
                return self._aligned(node, batch_axis, operands)
            case Search() if operands[0] not in self.batch_axes:
                return self._aligned(node, batch_axis, operands[1:])
            case Determinant():
                return self._aligned(node, batch_axis, operands)
            case Attention() if batch_axis.axis < rank - 2:
                return self._aligned(node, batch_axis, operands)
            case Convolution() if batch_axis.axis == 0 and operands[1] not in self.batch_axes:
                return self._aligned(node, batch_axis, operands[:1])
            case nodes.Matmul():
                for operand, depth, unrelated in zip(operands, (1, 2), (rank - 1, rank - 2), strict=True):
                    own = self.batch_axes.get(operand)
                    if own is not None and own.axis == len(operand.shape) - depth:
                        raise Unsplittable(node, COMBINES)
                    if own is not None or batch_axis.axis != unrelated:
                        batch_axis = self._aligned(node, batch_axis, [operand], rank - len(operand.shape))
                return batch_axis
            case BlockMatmul() if batch_axis.axis < rank - 1:
                if not any(each in self.batch_axes for each in operands[1:]):
                    return self._aligned(node, batch_axis, operands[:1])
            case SparseMatmul() if node.has_width and batch_axis.axis == rank - 1:
                if not any(each in self.batch_axes for each in operands[:4]):
                    return self._aligned(node, batch_axis, operands[4:5], rank - len(operands[4].shape))
        raise Unsplittable(node, COMBINES)

    def _aligned(
        self, node: Node, batch_axis: BatchAxis, operands: Sequence[Node], added: int = 0
    ) -> BatchAxis:
        """For operands that are read at the node's own position, less its first `added` axes."""
        for operand in operands:
            own, axis = self.batch_axes.get(operand), batch_axis.axis - added
            if own is None:
                if axis >= 0 and self._shape(operand)[axis] != 1:
                    raise Unsplittable(node, USES_SIZE)
            elif (own.axis, own.width) != (axis, batch_axis.width) or len(
                {own.run, batch_axis.run} - {None}
            ) > 1:
                raise Unsplittable(node, PAIRS)
            elif batch_axis.run is None:
                batch_axis = BatchAxis(batch_axis.axis, batch_axis.width, own.run)
        return batch_axis

    def _reading(self, node: Node, batch_axis: BatchAxis, index: Index, inverse: Index | None) -> BatchAxis:
        source = node.operands[0]
        if (own := self.batch_axes.get(source)) is None:
            return self._free(node, batch_axis, index, MOVES)
        runs: list[Integer | None] = [batch_axis.run] if batch_axis.run else [own.run, batch_axis.width, 1]
        if inverse is not None and not batch_axis.run:
            runs.insert(0, slope(self._at(source, own, [inverse[batch_axis.axis]])[0], self._member))
        for run in runs:
            if isinstance(run, int) and run > 0 and batch_axis.width % run == 0:
                found = BatchAxis(batch_axis.axis, batch_axis.width, run)
                if self._keeps_member(self._at(node, found, index), own):
                    return found
        raise Unsplittable(node, MOVES)

    def _writing(self, node: Node, batch_axis: BatchAxis, index: Index) -> BatchAxis:
        value, *positions = node.operands[1:]
        if (own := self.batch_axes.get(value)) is None:
            raise Unsplittable(node, MOVES)
        own = self._aligned(node, own, positions)
        batch_axis = BatchAxis(batch_axis.axis, batch_axis.width, batch_axis.run or batch_axis.width)
        if not self._keeps_member(self._at(value, own, index), batch_axis):
            raise Unsplittable(node, MOVES)
        return batch_axis

    def _repeat(self, node: ScanLoop, steps: Integer) -> None:
        if self._length in symbols_of(steps):
            raise Unsplittable(node, COMBINES)
        for operand, way in zip(node.operands, node.reading, strict=True):
            if (batch_axis := self.batch_axes.get(operand)) and (
                batch_axis.width != 1 or (way and batch_axis.axis == 0)
            ):
                raise Unsplittable(node, COMBINES)
        # The shapes then settle the batch axes of the body's inputs and outputs.
        self.walk(node.body)
        for operand, inner in zip(node.operands, node.body.inputs, strict=True):
            if (operand in self.batch_axes) != (self._by_shape(inner) is not None):
                raise Unsplittable(node, USES_SIZE)

    def _at(self, node: Node, batch_axis: BatchAxis, formulas: Sequence[Integer]) -> Index:
        """The formulas for any element of one member of the node."""
        run = batch_axis.run or batch_axis.width
        position = [_below(f"position {axis}", size) for axis, size in enumerate(self._shape(node))]
        outer = _below("outer", batch_axis.width // run)
        position[batch_axis.axis] = (outer * self._length + self._member) * run + _below("inner", run)
        return nodes.at(substituted(tuple(formulas), self._sizes), tuple(position))

    def _is_free(self, formulas: Sequence[Integer]) -> bool:
        return {self._member, self._length}.isdisjoint(symbols_in(tuple(formulas)))

    def _free(self, node: Node, batch_axis: BatchAxis, formulas: Sequence[Integer], deed: str) -> BatchAxis:
        found = self._at(node, batch_axis, formulas)
        if not self._is_free(found):
            raise Unsplittable(node, deed if self._member in symbols_in(found) else USES_SIZE)
        # A formula of the position within a member has settled how the axis is divided.
        is_settled = nodes.axis(batch_axis.axis) in symbols_in(tuple(formulas))
        return (
            BatchAxis(batch_axis.axis, batch_axis.width, batch_axis.run or batch_axis.width)
            if is_settled
            else batch_axis
        )

    def _keeps_member(self, index: Index, batch_axis: BatchAxis) -> bool:
        """Whether an index from `_at` finds the same member, in a node with this batch axis."""
        run = batch_axis.run or batch_axis.width
        rest = index[batch_axis.axis] - self._member * run
        outer = slope(rest, self._length)
        if outer is None:
            return False
        inner = rest - outer * self._length
        # With one run for each member, an index that is in range for the first and the last stays inside it.
        is_inside = outer == 0 if run == batch_axis.width else outer % run == 0 and is_below(inner, run)
        return is_inside and self._is_free(
            [outer, inner, *index[: batch_axis.axis], *index[batch_axis.axis + 1 :]]
        )


def _below(name: str, size: Integer) -> Integer:
    return 0 if size == 1 else loop_variable(name, size)


def _deed(node: Node) -> str:
    return COMBINES if isinstance(node, nodes.Reduce | nodes.Opaque) else MOVES
