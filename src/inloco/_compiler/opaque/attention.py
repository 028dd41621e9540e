"""Attention."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base.target import Machine
from inloco._compiler.groups import Access, Expansion
from inloco._compiler.opaque.rule import Rule, broadcast_index
from inloco._graph.attention import Attention
from inloco._graph.nodes import Node
from inloco._schedule.stage import Template, Term, term


def _expand(node: Attention, access: Access) -> Expansion:
    (scores, values, _), group = node.operands, access.group
    key = group.new_variable(scores.shape[-1])
    *batch, query, column = access.index
    group.scores_of = query, key, node.dtype
    return Expansion(
        (
            Access(group, (*batch, query, key), (key,), "scores"),
            Access(group, broadcast_index(values, tuple(batch), key, column), (key,), "stored"),
            Access(group, (*batch, query, 0)),
        ),
        (key,),
    )


def _lower(
    node: Attention, access: Access, expansion: Expansion, operands: Sequence[Term], _: Machine
) -> Term:
    """The scores and the probe keep their tests, since each of their elements is computed once."""
    scores, values, probe = operands
    template = Template("attention", node.drops_nan)
    return term(
        "opaque", node.dtype, [scores, values.plain, probe], template, access.index[-2:], expansion.bound
    )


RULES: dict[type[Node], Rule] = {Attention: Rule(_expand, _lower, judged=slice(1, 2))}
