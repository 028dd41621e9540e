"""Dense matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._compiler.groups import Access, Expansion
from inloco._compiler.passes import is_constant
from inloco._compiler.weights import packed_place
from inloco._compiler.whole.rule import Rule, broadcast_index
from inloco._graph import nodes
from inloco._kernel.machine import Machine
from inloco._schedule.matmul import schedule_matmul, tile_for
from inloco._schedule.stage import Method, Term, plain, term


def _expand(node: nodes.Matmul, access: Access) -> Expansion:
    (left, right), group = node.operands, access.group
    depth = group.new_variable(left.shape[-1])
    *batch, row, column = access.index
    return Expansion(
        (
            Access(group, broadcast_index(left, tuple(batch), row, depth), (depth,), "stored"),
            Access(group, broadcast_index(right, tuple(batch), depth, column), (depth,), "copied"),
        ),
        (depth,),
    )


def _lower(
    node: nodes.Matmul, _: Access, expansion: Expansion, operands: Sequence[Term], machine: Machine
) -> Term:
    left, right = plain(operands)
    matrix, width = node.operands[1], 0
    if is_constant(matrix) and node.shape[-1] != 1:
        width = tile_for(machine, node.dtype, node.shape[-1]).columns
        right = packed_place(matrix, width).load(matrix.dtype, expansion.operands[1].index)
    return term("whole", node.dtype, [left, right], Method(schedule_matmul, width), bound=expansion.bound)


RULES: dict[type[nodes.Node], Rule] = {nodes.Matmul: Rule(_expand, _lower)}
