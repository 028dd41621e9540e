"""Rewrites of the graph that come before fusion."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from inloco._base import guards
from inloco._base.dtypes import Array, unsigned_like
from inloco._base.symbolic import dot, evaluate, packed_strides, slope, symbols_of
from inloco._compiler.program_order import copy_of
from inloco._graph import nodes
from inloco._graph.interpreter import interpret
from inloco._graph.nodes import Graph, Node, beneath_views

# The fields of nodes that hold one integer, and those that hold several.
_FORMULAS = ("value", "condition")
_TUPLES = ("shape", "index", "inverse", "limits", "pads", "support", "destination", "final_sizes", "needed")
# Exporters of trained quantisation leave float weights, which the model quantises and dequantises.
_CONSTANT_STEPS = 32


def resolve_sizes(graph: Graph) -> Graph:
    """Gives sizes that tracing found to be equal one spelling."""

    def rule(node: Node) -> Node:
        if isinstance(node, nodes.Update) and 0 in node.operands[1].shape:
            return node.operands[0]
        changes = {
            name: guards.resolve(old) if name in _FORMULAS else tuple(map(guards.resolve, old))
            for name in (*_FORMULAS, *_TUPLES)
            if (old := getattr(node, name, None)) is not None
        }
        is_same = all(getattr(node, name) == new for name, new in changes.items())
        return node if is_same else replace(node, **changes)  # type: ignore[arg-type]

    return graph.rewritten(rule)


def is_fixed(node: Node) -> bool:
    """Whether the node's own sizes and formulas are the same in every call."""
    formulas = (*getattr(node, "index", ()), getattr(node, "value", 0), getattr(node, "condition", 0))
    positions = nodes.axes(len(node.shape))
    return all(isinstance(size, int) for size in node.shape) and all(
        symbol in positions for formula in formulas for symbol in symbols_of(formula)
    )


def is_constant(node: Node, or_computed: bool = False) -> bool:
    """Whether this is a constant, or a view of one that is the same in every call.

    With `or_computed`, the result of a few element-wise steps over such ones counts too.
    """
    pending, steps = [node], _CONSTANT_STEPS * or_computed
    while pending:
        if not isinstance(each := pending.pop(), nodes.Constant):
            steps -= isinstance(each, nodes.Map)
            if steps < 0 or not (isinstance(each, nodes.View | nodes.Map) and is_fixed(each)):
                return False
            pending += each.operands
    return True


def constant_values(node: Node) -> Array:
    """For a node whose operands are constant. Views get strides where they can, which is far quicker."""
    if isinstance(node, nodes.Constant):
        return node.values
    operands = [constant_values(each) for each in node.operands]
    if isinstance(node, nodes.View) and (strided := _strided(node, operands[0])) is not None:
        return strided
    stand_ins = tuple(nodes.Constant(each.dtype, each.shape, (), each) for each in operands)
    return interpret([replace(node, operands=stand_ins, number=nodes.next_number())], (), {})[0]


def _strided(view: nodes.View, source: Array) -> Array | None:
    corner = dict.fromkeys(map(nodes.axis, range(len(view.shape))), 0)
    for strides in (source.strides, packed_strides(source.shape, source.itemsize)):
        offset = dot(view.index, strides)
        rates = [slope(offset, each) for each in corner]
        if all(isinstance(rate, int) for rate in rates):
            source = source if strides == source.strides else np.ascontiguousarray(source)
            starts: Any = (*(slice(evaluate(entry, corner), None) for entry in view.index), ...)
            first = source[starts]
            bits = as_strided(first.view(unsigned_like(source.dtype)), view.shape, rates, writeable=False)  # type: ignore[arg-type]
            return bits.view(source.dtype)
    return None


def store_loop_operands(graph: Graph) -> Graph:
    """A body reads whole blocks of memory, but earlier rewrites may have turned its operands into views."""

    def rule(node: Node) -> Node:
        if not isinstance(node, nodes.Loop):
            return node
        stored = tuple(
            copy_of(each, node) if isinstance(each, nodes.View) else each for each in node.operands
        )
        return node if stored == node.operands else replace(node, operands=stored)

    return graph.rewritten(rule)


def copy_on_write(graph: Graph, writable_inputs: Collection[int]) -> Graph:
    """Leaves every update a base that it may overwrite: one that nothing reads afterwards."""
    last_use: dict[Node, float] = {beneath_views(output): math.inf for output in graph.outputs}
    for node in graph.nodes:
        for operand in () if isinstance(node, nodes.View) else map(beneath_views, node.operands):
            last_use[operand] = max(last_use.get(operand, 0), node.number)

    def is_writable(base: Node, writer: Node) -> bool:
        is_foreign = isinstance(base, nodes.Input) and base.position not in writable_inputs
        is_shared = last_use.get(base, 0) > writer.number or writer.operands.count(base) > 1
        return not (is_foreign or is_shared or isinstance(base, nodes.Constant | nodes.View))

    must_copy = {
        (node.number, at)
        for node in graph.nodes
        for at, base in enumerate(node.overwritten)
        if not is_writable(base, node)
    }

    def rule(node: Node) -> Node:
        bases = tuple(
            copy_of(base, node) if (node.number, at) in must_copy else base
            for at, base in enumerate(node.overwritten)
        )
        return (
            node if bases == node.overwritten else replace(node, operands=bases + node.operands[len(bases) :])
        )

    return graph.rewritten(rule) if must_copy else graph
