"""Repetitions. Their stages only show what they read; `_compiler/repeats.py` puts a body in their place."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._compiler.groups import Access, Expansion
from inloco._compiler.whole.rule import Rule
from inloco._graph.nodes import Node
from inloco._graph.repetition import Outcome, Repeat
from inloco._kernel.machine import Machine
from inloco._schedule.stage import Method, Term, plain, term


def _expand(node: Node, access: Access) -> Expansion:
    group = access.group
    indices = [tuple(map(group.new_variable, operand.shape)) for operand in node.operands]
    bound = tuple(variable for index in indices for variable in index)
    return Expansion(tuple(Access(group, index, index, "stored") for index in indices), bound)


def _lower(node: Node, _: Access, expansion: Expansion, operands: Sequence[Term], __: Machine) -> Term:
    return term("whole", node.dtype, plain(operands), Method("repetition"), bound=expansion.bound)


RULES: dict[type[Node], Rule] = {Repeat: Rule(_expand, _lower), Outcome: Rule(_expand, _lower)}
