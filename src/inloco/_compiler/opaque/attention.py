"""Attention."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base.dtypes import INT64
from inloco._base.symbolic import Symbol
from inloco._base.target import Machine
from inloco._compiler.groups import Access, Expansion
from inloco._compiler.opaque.rule import Rule, over_box
from inloco._graph.attention import Attention
from inloco._graph.nodes import Node, broadcast_index
from inloco._schedule.stage import Template, Term, term


def _expand(node: Attention, access: Access) -> Expansion:
    (scores, values, *others), group = node.operands, access.group
    key = group.new_variable(scores.shape[-1])
    *batch, query, column = access.index
    group.scores_of = query, key, node.dtype
    return Expansion(
        (
            Access(group, (*batch, query, key), (key,), "scores"),
            Access(group, broadcast_index(values.shape, batch, key, column), (key,), "stored"),
            *[Access(group, (*batch, query, 0))] * len(others),
        ),
        (key,),
    )


def _lower(
    node: Attention, access: Access, expansion: Expansion, operands: Sequence[Term], _: Machine
) -> Term:
    """All but the values keep their tests, since each of their elements is computed once."""
    scores, values, *others = operands
    template = Template("attention", (node.roles, node.zeroed))
    return term(
        "opaque", node.dtype, [scores, values.plain, *others], template, access.index[-2:], expansion.bound
    )


def _over_keys_seen(value: Term, operands: Sequence[Term], bound: Sequence[Symbol]) -> Term:
    """What a cache holds beyond its end is to blame for nothing."""
    if ends := [each for each in operands if each.dtype == INT64]:
        return term("segment", value.dtype, [value, *ends], "maximum", bound=bound)
    return over_box(value, operands, bound)


RULES: dict[type[Node], Rule] = {Attention: Rule(_expand, _lower, _over_keys_seen, judged=slice(1, 2))}
