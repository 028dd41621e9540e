"""Value numbering: nodes with one number are the same steps of the same operators on the same data."""

from __future__ import annotations

from inloco._graph import nodes
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import Node
from inloco._graph.sequences import Compaction, Determinant, Ranking, Scan

SWEEPING = nodes.Reduce | nodes.Matmul | Convolution | Scan | Ranking | Compaction | Determinant
_PURE = SWEEPING | nodes.Map | nodes.View | nodes.Choose | nodes.Gather | nodes.Formula
# Each use of a number makes a constant of its own, so short ones are compared by their bytes.
_SHORT_BYTES = 64


class ValueNumbers:
    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}
        self._known: dict[object, int] = {}

    def __getitem__(self, root: Node) -> int:
        pending = [root]
        while pending:
            node = pending[-1]
            operands = node.operands if isinstance(node, _PURE) else ()
            if missing := [each for each in operands if each not in self._numbers]:
                pending += missing
            elif pending.pop() not in self._numbers:
                self._numbers[node] = self._known.setdefault(self._key(node), len(self._known))
        return self._numbers[root]

    def _key(self, node: Node) -> object:
        if isinstance(node, _PURE):
            own = nodes.own_fields(node).values()
            operator = node.origin and node.origin.operator
            return type(node), operator, *own, *map(self._numbers.__getitem__, node.operands)
        if isinstance(node, nodes.Constant):
            is_short = getattr(node.stored, "nbytes", _SHORT_BYTES + 1) <= _SHORT_BYTES
            contents = node.values.tobytes() if is_short else id(node.stored)
            return node.dtype, node.shape, node.has_overflowed, contents
        return node
