"""Loops. Their stages only show what they read; the plan puts a body in their place."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base.target import Machine
from inloco._compiler.groups import Access, Expansion
from inloco._compiler.opaque.rule import Rule
from inloco._graph.in_place_loop import InPlaceLoop
from inloco._graph.nodes import Node
from inloco._graph.scan_loop import BranchScan, ScanLoop, ScanResult, WhileScan
from inloco._schedule.stage import Template, Term, plain, term


def _expand(node: Node, access: Access) -> Expansion:
    group = access.group
    indices = [tuple(map(group.new_variable, operand.shape)) for operand in node.operands]
    bound = tuple(variable for index in indices for variable in index)
    return Expansion(tuple(Access(group, index, index, "stored") for index in indices), bound)


def _lower(node: Node, _: Access, expansion: Expansion, operands: Sequence[Term], __: Machine) -> Term:
    return term("opaque", node.dtype, plain(operands), Template("loop"), bound=expansion.bound)


RULES: dict[type[Node], Rule] = dict.fromkeys(
    (ScanLoop, WhileScan, BranchScan, InPlaceLoop, ScanResult), Rule(_expand, _lower)
)
