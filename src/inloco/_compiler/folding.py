"""Doing the work on constants while compiling, so that no run repeats it."""

from __future__ import annotations

import math

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT64, Array
from inloco._base.errors import BoundsError
from inloco._compiler.faults import is_checked
from inloco._compiler.passes import constant_values, is_constant, is_fixed
from inloco._graph import nodes
from inloco._graph.convolution import Convolution
from inloco._graph.elements import OPERATIONS
from inloco._graph.nodes import Graph, Node, beneath_views
from inloco._graph.origin import NAN, kinds_in
from inloco._graph.sequences import Ranking, Scan

_PRODUCTS = nodes.Matmul | Convolution
_SWEEPING = _PRODUCTS | nodes.Reduce | Scan | Ranking
# In elements: of a table that follows from positions, such as a resize's weights; and of all that the
# products of one graph may add to its constants.
_TABLE_ELEMENTS, _GROWTH = 1 << 16, 1 << 24
# Multiplications that NumPy does in under a second, in floats and in integers.
_FLOAT_WORK, _INTEGER_WORK = 1 << 34, 1 << 29


def fold_constants(graph: Graph, rounds: bool = False) -> Graph:
    """Folds what NumPy computes to the kernels' bits. If it `rounds`, also what float64 does more exactly."""
    return graph.rewritten(_Folder(is_checked(graph), rounds).folded)


def _elements(node: Node) -> int:
    return math.prod(map(guards.example, node.shape))


def _is_table(node: Node) -> bool:
    """Whether it shows a short formula that is the same in every call."""
    while isinstance(node, nodes.View) and is_fixed(node):
        node = node.operands[0]
    return isinstance(node, nodes.Formula) and is_fixed(node) and _elements(node) <= _TABLE_ELEMENTS


def _is_exact(node: Node) -> bool:
    if isinstance(node, nodes.Map):
        return OPERATIONS[node.operation].exact
    return not isinstance(node, _SWEEPING) or not dtypes.is_float(node.dtype)


class _Folder:
    def __init__(self, keeps_faults: bool, rounds: bool) -> None:
        self.keeps_faults, self.rounds, self.room = keeps_faults, rounds, _GROWTH
        # Constants that were folded from a formula, from a NaN or Inf, and from a sweep over an array.
        self.tables: set[Node] = set()
        self.faulty: set[Node] = set()
        self.aggregates: set[Node] = set()

    def folded(self, node: Node) -> Node:
        if not (
            isinstance(node, nodes.Map | nodes.Choose | nodes.Gather | _SWEEPING) and self._is_known(node)
        ):
            return node
        sources = [beneath_views(each) for each in node.operands]
        is_table = any(isinstance(each, nodes.Formula) or each in self.tables for each in sources)
        if not (_is_exact(node) or self._may_round(node, sources)) or not self._fits(node, sources, is_table):
            return node
        try:
            values = np.array(constant_values(node), order="C")
        except BoundsError:
            # It may lie in a branch that is never taken, so the kernel is left to report it.
            return node
        kinds = kinds_in(values)
        if kinds and not _is_exact(node):
            return node
        # A checked run must see who made a NaN or Inf; only a mask's own may pass.
        if (
            kinds
            and self.keeps_faults
            and (kinds & NAN or not any(kinds_in(constant_values(each)) for each in sources))
        ):
            return node
        if isinstance(node, _PRODUCTS):
            self.room -= max(values.size - sum(map(_elements, sources)), 0)
        is_aggregate = isinstance(node, _SWEEPING) or not self.aggregates.isdisjoint(sources)
        made = _constant(node, values, is_aggregate)
        for kept, belongs in (
            (self.tables, is_table),
            (self.faulty, kinds or not self.faulty.isdisjoint(sources)),
            (self.aggregates, is_aggregate),
        ):
            kept.update([beneath_views(made)] if belongs else [])
        return made

    def _is_known(self, node: Node) -> bool:
        # Positions that are only narrowed are cheaper to count than to load.
        takes_formulas = isinstance(node, nodes.Map) and (
            node.operation != "cast" or dtypes.is_float(node.dtype)
        )
        if not all(is_constant(each) or (takes_formulas and _is_table(each)) for each in node.operands):
            return False
        return is_fixed(node) and getattr(node, "innermost", len(node.shape) - 1) == len(node.shape) - 1

    def _may_round(self, node: Node, sources: list[Node]) -> bool:
        """The answer is the same with checks, which leave a NaN or Inf unfolded, so they change no bits."""
        # A jitted function's element-wise results stay the kernels'. Only a model's nodes have names.
        if isinstance(node, nodes.Map) and (node.origin is None or node.origin.name is None):
            return False
        if not self.rounds or node.dtype == FLOAT64 or not self.faulty.isdisjoint(sources):
            return False
        return not any(kinds_in(constant_values(each)) for each in sources)

    def _fits(self, node: Node, sources: list[Node], is_table: bool) -> bool:
        """Cheap work is not worth more memory than its sources take."""
        sizes = list(map(_elements, sources))
        if not isinstance(node, _SWEEPING):
            return _elements(node) <= max(sum(sizes), min(math.prod(sizes), _TABLE_ELEMENTS) * is_table)
        # NumPy would write out a broadcast operand.
        if max(_elements(node), sum(map(_elements, node.operands))) > sum(sizes) + self.room:
            return False
        depth = guards.example(node.operands[1].shape[-2]) if isinstance(node, _PRODUCTS) else 1
        return _elements(node) * depth <= (_FLOAT_WORK if dtypes.is_float(node.dtype) else _INTEGER_WORK)


def _constant(node: Node, values: Array, is_aggregate: bool) -> Node:
    if not (is_aggregate and values.size == 1):
        return nodes.Constant(node.dtype, node.shape, (), values, origin=node.origin, number=node.number)
    # A single element would be written into the code, and the cache must learn nothing of an array from that.
    pair = nodes.Constant(node.dtype, (2,), (), np.repeat(values, 2), origin=node.origin, number=node.number)
    return nodes.View(node.dtype, node.shape, (pair,), (0,), origin=node.origin, number=node.number)
