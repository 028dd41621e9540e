"""Dense matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from inloco._base.dtypes import FLOAT32, INT32
from inloco._base.symbolic import Integer, Symbol, extent_of, slope
from inloco._base.target import Machine
from inloco._compiler.groups import Access, Expansion
from inloco._compiler.opaque.rule import Rule
from inloco._compiler.passes import is_constant
from inloco._compiler.weights import fact_of, packed_place
from inloco._graph import nodes
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import broadcast_index
from inloco._schedule.excess import STEP, Excess, excess_of
from inloco._schedule.panels import Tile, gpu_tile, tile_for
from inloco._schedule.stage import Storage, Template, Term, plain, term, typical


def _expand(node: nodes.Matmul, access: Access) -> Expansion:
    (left, right), group = node.operands, access.group
    depth = group.new_variable(left.shape[-1])
    *batch, row, column = access.index
    # Attention makes its own copy of the queries, and reads the keys where they lie.
    sides: Any = ("copied", "stored") if access.side == "scores" else ("stored", "copied")
    group.scores_of = None
    return Expansion(
        (
            Access(group, broadcast_index(left.shape, batch, row, depth), (depth,), sides[0]),
            Access(group, broadcast_index(right.shape, batch, depth, column), (depth,), sides[1]),
        ),
        (depth,),
    )


def with_tile(
    node: nodes.Opaque,
    columns: Integer,
    expansion: Expansion,
    operands: Sequence[Term],
    run: Symbol,
    machine: Machine,
) -> tuple[Tile, list[Term]]:
    """The tile for a product whose left side is read along `run`, and its right side, packed if constant.

    The tables of its excess follow, if it has any.
    """
    (left, right), matrix = operands, node.operands[1]
    is_packed = is_constant(matrix) or isinstance(nodes.beneath_views(matrix), nodes.Panels)
    steps = INT32.itemsize // left.dtype.itemsize
    is_adjacent = is_packed and slope(left.integers[0], run) == left.dtype.itemsize
    has_instruction = is_adjacent and node.dtype == INT32 and steps > 1 and extent_of(run) % steps == 0
    if machine.is_gpu:
        tile = gpu_tile(columns, is_packed)
    else:
        # A matmul's steps may be adjacent only at some sizes, and its bits must not depend on knowing those.
        is_even = is_adjacent and isinstance(node, Convolution) and extent_of(run) % 2 == 0
        may_pair = is_even and node.dtype == left.dtype == FLOAT32
        depth = matrix.shape[-2] if isinstance(matrix.shape[-2], int) else None
        tile = tile_for(
            machine, node.dtype, columns, is_packed, steps if has_instruction else 1, depth, may_pair
        )
    if not is_constant(matrix):
        return tile, [right]
    scales = getattr(node, "scales", None)
    scales = None if scales is None else scales.reshape(-1, 1, matrix.shape[-1])
    excess = _excess(matrix) if (tile.steps, machine.int8_matmul) == (STEP, "saturating") else None
    right = packed_place(matrix, tile, scales, excess).load(matrix.dtype, expansion.operands[1].index)
    tables = excess.in_panels(typical(matrix.shape[-2]), typical(columns), tile.columns) if excess else ()
    return tile, [right, *(term("load", each.dtype, [], Storage(constant=each), [0]) for each in tables)]


def _excess(matrix: nodes.Node) -> Excess | None:
    excess = fact_of(matrix, excess_of)
    assert excess is not None, "weights with much excess get no bytes to multiply"
    return excess if excess.values.size else None


def _lower(
    node: nodes.Matmul, access: Access, expansion: Expansion, operands: Sequence[Term], machine: Machine
) -> Term:
    left, right = plain(operands)
    if access.side == "scores":
        return term("contract", node.dtype, [left, right], integers=access.index[-2:], bound=expansion.bound)
    tile, factors = with_tile(node, node.shape[-1], expansion, [left, right], expansion.bound[0], machine)
    template = Template("matmul", tile)
    return term("opaque", node.dtype, [left, *factors], template, access.index[-1:], expansion.bound)


RULES: dict[type[nodes.Node], Rule] = {nodes.Matmul: Rule(_expand, _lower)}
