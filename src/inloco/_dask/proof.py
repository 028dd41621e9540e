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
from inloco._dask.formulas import own_fields, substituted, symbols_in
from inloco._graph import nodes
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import Graph, Index, Node
from inloco._graph.repetition import Outcome, Repeat
from inloco._graph.sequences import Accumulation, Determinant, Ranking, Scan
from inloco._graph.sparse import SparseProduct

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
class Lane:
    """The axis that holds the members, with `width` positions for each.

    A reshape may have merged it with others. Position `p` then belongs to member `p // run % length`. `run`
    is None while the node is the same for all members, so that any would do.
    """

    axis: int
    width: int
    run: int | None


def prove(graph: Graph, length: Symbol, sizes: Mapping[Symbol, Integer]) -> dict[Node, Lane]:
    """The lane of each node that has one. `sizes` replace the symbols that are the same for all chunks."""
    proof = _Proof(length, sizes)
    proof.walk(graph)
    return proof.lanes


class _Proof:
    def __init__(self, length: Symbol, sizes: Mapping[Symbol, Integer]) -> None:
        self._length, self._sizes = length, sizes
        self._member = loop_variable("member", length)
        self.lanes: dict[Node, Lane] = {}

    def walk(self, graph: Graph) -> None:
        for node in graph.nodes:
            fields = {name: substituted(value, self._sizes) for name, value in own_fields(node).items()}
            if isinstance(node, Repeat):
                self._repeat(node, fields["steps"])
                continue
            lane = self._by_shape(node)
            if lane is not None:
                self.lanes[node] = self._checked(node, lane)
            elif not isinstance(node, Outcome) and any(each in self.lanes for each in node.operands):
                raise Unsplittable(node, _deed(node))
            others = [value for name, value in fields.items() if lane is None or name not in _FORMULA_FIELDS]
            if self._length in symbols_in(tuple(others)):
                raise Unsplittable(node, USES_SIZE)

    def _shape(self, node: Node) -> Shape:
        shape: Shape = substituted(node.shape, self._sizes)
        return shape

    def _by_shape(self, node: Node) -> Lane | None:
        shape = self._shape(node)
        found = [axis for axis, size in enumerate(shape) if self._length in symbols_of(size)]
        if not found:
            return None
        if len(found) > 1:
            raise Unsplittable(node, PAIRS)
        width = slope(shape[found[0]], self._length)
        if not isinstance(width, int) or shape[found[0]] != self._length * width:
            raise Unsplittable(node, _deed(node))
        return Lane(found[0], width, 1 if width == 1 else None)

    def _checked(self, node: Node, lane: Lane) -> Lane:
        """`lane`, with the run that the operands give it."""
        operands, rank = node.operands, len(node.shape)
        match node:
            case nodes.Input() | nodes.Blank() | Outcome():
                if isinstance(node, Outcome) and lane.width != 1:
                    raise Unsplittable(node, MERGES)
                return lane
            case nodes.Formula():
                return self._free(node, lane, [node.value], USES_POSITION)
            case nodes.Map() | nodes.Verify():
                return self._aligned(node, lane, operands)
            case nodes.Choose():
                return self._free(node, self._aligned(node, lane, operands), [node.condition], MOVES)
            case nodes.View():
                return self._reading(node, lane, node.index, node.inverse)
            case nodes.Gather():
                return self._reading(node, self._aligned(node, lane, operands[1:]), node.index, None)
            case nodes.Update() | Accumulation():
                return self._writing(node, self._aligned(node, lane, operands[:1]), node.index)
            case nodes.Reduce():
                return self._aligned(node, lane, operands)
            case Scan() | Ranking() if node.axis != lane.axis:
                return self._aligned(node, lane, operands)
            case Determinant():
                return self._aligned(node, lane, operands)
            case Convolution() if lane.axis == 0 and operands[1] not in self.lanes:
                return self._aligned(node, lane, operands[:1])
            case nodes.Matmul():
                for operand, depth, unrelated in zip(operands, (1, 2), (rank - 1, rank - 2), strict=True):
                    own = self.lanes.get(operand)
                    if own is not None and own.axis == len(operand.shape) - depth:
                        raise Unsplittable(node, COMBINES)
                    if own is not None or lane.axis != unrelated:
                        lane = self._aligned(node, lane, [operand], rank - len(operand.shape))
                return lane
            case SparseProduct() if node.has_width and lane.axis == rank - 1:
                if not any(each in self.lanes for each in operands[:4]):
                    return self._aligned(node, lane, operands[4:], rank - len(operands[4].shape))
        raise Unsplittable(node, COMBINES)

    def _aligned(self, node: Node, lane: Lane, operands: Sequence[Node], added: int = 0) -> Lane:
        """For operands that are read at the node's own position, less its first `added` axes."""
        for operand in operands:
            own, axis = self.lanes.get(operand), lane.axis - added
            if own is None:
                if axis >= 0 and self._shape(operand)[axis] != 1:
                    raise Unsplittable(node, USES_SIZE)
            elif (own.axis, own.width) != (axis, lane.width) or len({own.run, lane.run} - {None}) > 1:
                raise Unsplittable(node, PAIRS)
            elif lane.run is None:
                lane = Lane(lane.axis, lane.width, own.run)
        return lane

    def _reading(self, node: Node, lane: Lane, index: Index, inverse: Index | None) -> Lane:
        source = node.operands[0]
        if (own := self.lanes.get(source)) is None:
            return self._free(node, lane, index, MOVES)
        runs: list[Integer | None] = [lane.run] if lane.run else [own.run, lane.width, 1]
        if inverse is not None and not lane.run:
            runs.insert(0, slope(self._at(source, own, [inverse[lane.axis]])[0], self._member))
        for run in runs:
            if isinstance(run, int) and run > 0 and lane.width % run == 0:
                found = Lane(lane.axis, lane.width, run)
                if self._keeps_member(self._at(node, found, index), own):
                    return found
        raise Unsplittable(node, MOVES)

    def _writing(self, node: Node, lane: Lane, index: Index) -> Lane:
        value, *positions = node.operands[1:]
        if (own := self.lanes.get(value)) is None:
            raise Unsplittable(node, MOVES)
        own = self._aligned(node, own, positions)
        lane = Lane(lane.axis, lane.width, lane.run or lane.width)
        if not self._keeps_member(self._at(value, own, index), lane):
            raise Unsplittable(node, MOVES)
        return lane

    def _repeat(self, node: Repeat, steps: Integer) -> None:
        if self._length in symbols_of(steps):
            raise Unsplittable(node, COMBINES)
        for operand, way in zip(node.operands, node.reading, strict=True):
            if (lane := self.lanes.get(operand)) and (lane.width != 1 or (way and lane.axis == 0)):
                raise Unsplittable(node, COMBINES)
        # The shapes then settle the lanes of the body's inputs and outputs.
        self.walk(node.body)
        for operand, inner in zip(node.operands, node.body.inputs, strict=True):
            if (operand in self.lanes) != (self._by_shape(inner) is not None):
                raise Unsplittable(node, USES_SIZE)

    def _at(self, node: Node, lane: Lane, formulas: Sequence[Integer]) -> Index:
        """The formulas for any element of one member of the node."""
        run = lane.run or lane.width
        position = [_below(f"position {axis}", size) for axis, size in enumerate(self._shape(node))]
        outer = _below("outer", lane.width // run)
        position[lane.axis] = (outer * self._length + self._member) * run + _below("inner", run)
        return nodes.at(substituted(tuple(formulas), self._sizes), tuple(position))

    def _is_free(self, formulas: Sequence[Integer]) -> bool:
        return {self._member, self._length}.isdisjoint(symbols_in(tuple(formulas)))

    def _free(self, node: Node, lane: Lane, formulas: Sequence[Integer], deed: str) -> Lane:
        found = self._at(node, lane, formulas)
        if not self._is_free(found):
            raise Unsplittable(node, deed if self._member in symbols_in(found) else USES_SIZE)
        # A formula of the position within a member has settled how the axis is divided.
        is_settled = nodes.axis(lane.axis) in symbols_in(tuple(formulas))
        return Lane(lane.axis, lane.width, lane.run or lane.width) if is_settled else lane

    def _keeps_member(self, index: Index, lane: Lane) -> bool:
        """Whether an index from `_at` finds the same member, in a node with this lane."""
        run = lane.run or lane.width
        rest = index[lane.axis] - self._member * run
        outer = slope(rest, self._length)
        if outer is None:
            return False
        inner = rest - outer * self._length
        # With one run for each member, an index that is in range for the first and the last stays inside it.
        is_inside = outer == 0 if run == lane.width else outer % run == 0 and is_below(inner, run)
        return is_inside and self._is_free([outer, inner, *index[: lane.axis], *index[lane.axis + 1 :]])


def _below(name: str, size: Integer) -> Integer:
    return 0 if size == 1 else loop_variable(name, size)


def _deed(node: Node) -> str:
    return COMBINES if isinstance(node, nodes.Reduce | nodes.Whole) else MOVES
