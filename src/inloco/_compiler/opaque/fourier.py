"""Fourier transforms. Their kernel reads each element once, so what makes the signal fuses into it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from inloco._base.symbolic import dot, packed_strides
from inloco._base.target import Machine
from inloco._compiler.groups import Access, Expansion
from inloco._compiler.opaque.rule import Rule
from inloco._compiler.program_order import placed_before
from inloco._graph import build, nodes
from inloco._graph.fourier import Fourier, radices_of, turns
from inloco._graph.nodes import Graph, Node
from inloco._graph.origin import originating_from
from inloco._graph.pairs import interleaved
from inloco._schedule.stage import Template, Term, term


def _expand(node: Fourier, access: Access) -> Expansion:
    group, index = access.group, list(access.group.index[:-1])
    index[node.axis] = time = group.new_variable(node.operands[0].shape[node.axis])
    return Expansion((Access(group, tuple(index), (time,)),) * len(node.operands), (time,))


def _lower(node: Fourier, access: Access, expansion: Expansion, operands: Sequence[Term], _: Machine) -> Term:
    """Its integers are the frequency, the part, and the number of the row, whose loops may thus be merged."""
    *index, part = access.group.index
    frequency, sizes = index.pop(node.axis), node.shape[: node.axis] + node.shape[node.axis + 1 : -1]
    integers = frequency, part, dot(index, packed_strides(sizes))
    return term(
        "opaque",
        node.dtype,
        operands,
        Template("fourier", (node.length, node.is_inverse)),
        integers,
        expansion.bound,
    )


RULES: dict[type[Node], Rule] = {Fourier: Rule(_expand, _lower, tests_operands=True)}


def decompose_transforms(graph: Graph, machine: Machine) -> Graph:
    """For a GPU, which takes a kernel for each radix, with a short sum for each element."""

    def rule(node: Node) -> Node:
        if not isinstance(node, Fourier):
            return node
        with originating_from(node.origin):
            return placed_before(node, _by_sums(node))

    return graph.rewritten(rule) if machine.is_gpu else graph


def _by_sums(node: Fourier) -> Node:
    """Stockham's algorithm, as in `_schedule/cpu/butterflies.py`, with the twiddles in each sum's weights."""
    length, rank, stride = node.length, len(node.shape), 1
    whole = (*node.shape[: node.axis], length, *node.shape[node.axis + 1 :])
    parts = (*node.operands, build.full(node.operands[0].shape, 0, node.dtype))[:2]
    pairs = build.embed(interleaved(*parts), [0] * rank, build.full(whole, 0, node.dtype))
    *index, part, leg, given_part = nodes.axes(rank + 2)
    position = index[node.axis]
    for radix in radices_of(length) or ():
        rest, shape = length // stride, (*whole, radix, 2)
        groups, outputs, legs = np.ogrid[: rest // radix, :radix, :radix]
        factors = turns((groups + legs * (rest // radix)) * outputs * (-1 if node.is_inverse else 1), rest)
        weights = np.array([[factors.real, -factors.imag], [factors.imag, factors.real]], node.dtype)
        table, slot = build.constant(weights.reshape(2, 2, rest, radix)), position // stride
        index[node.axis] = position % stride + stride * (slot // radix + leg * (rest // radix))
        terms = (
            build.view(pairs, shape, (*index, given_part)),
            build.view(table, shape, (part, given_part, slot, leg)),
        )
        sums = build.reduce("add", build.apply("multiply", *terms), [rank, rank + 1])
        pairs, stride = build.reshape(sums, whole), stride * radix
    return build.view(pairs, node.shape, nodes.axes(rank))
