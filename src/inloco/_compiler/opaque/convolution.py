"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.symbolic import Integer, Shape, Symbol, clamp, extent_of, is_below
from inloco._base.target import Machine
from inloco._compiler.groups import Access, Expansion
from inloco._compiler.opaque.matmul import with_tile
from inloco._compiler.opaque.rule import Rule
from inloco._compiler.passes import is_constant
from inloco._compiler.weights import fact_of
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import Node, beneath_views
from inloco._schedule.stage import Template, Term, plain, substituted, term
from inloco._schedule.windows import Window, unravelled


def _expand(node: Convolution, access: Access) -> Expansion:
    """The input is read at positions of its own, which the schedule ties to pixels and taps."""
    (source, weights), group = node.operands, access.group
    batch, output = access.index[:2]
    members = source.shape[1] if node.is_depthwise else weights.shape[0]
    depth, channel = group.new_variable(weights.shape[-2]), group.new_variable(source.shape[1] // members)
    positions = tuple(map(group.new_variable, source.shape[2:]))
    bound = (depth, channel, *positions)
    if node.is_depthwise:
        channels, factor = output, (depth, output)
    else:
        member = output // weights.shape[2]
        channels, factor = member * extent_of(channel) + channel, (member, depth, output % weights.shape[2])  # type: ignore[assignment]
    # Packing takes constant weights through any view.
    is_packed = is_constant(weights) and not node.is_depthwise
    return Expansion(
        (
            Access(group, (batch, channels, *positions), bound, "stored"),
            Access(group, factor, bound, "copied" if is_packed else "stored"),
        ),
        bound,
    )


def _corner(node: Convolution, access: Access) -> list[Integer]:
    return [
        each * stride - pad
        for each, stride, pad in zip(access.index[2:], node.strides, node.pads, strict=True)
    ]


def _crossings(node: Convolution, corner: Sequence[Integer], sizes: Shape) -> tuple[bool, ...]:
    """For each axis, whether some tap may fall outside its size."""
    return tuple(
        not (is_below(first, size) and is_below(first + (length - 1) * gap, size))
        for first, size, length, gap in zip(corner, sizes, node.window, node.dilations, strict=True)
    )


def _is_finite(values: Array) -> bool:
    return bool(np.isfinite(values).all())


def _needed_support(node: Convolution, corner: Sequence[Integer]) -> Shape:
    """Nothing, if no tap leaves the support or no weight could make anything of a zero."""
    if not node.support:
        return ()
    weights, starts, sizes = node.operands[1], node.support[: len(corner)], node.support[len(corner) :]
    if not any(_crossings(node, [first - start for first, start in zip(corner, starts, strict=True)], sizes)):
        return ()
    return () if is_constant(weights) and fact_of(beneath_views(weights), _is_finite) else node.support


def _lower(
    node: Convolution, access: Access, expansion: Expansion, operands: Sequence[Term], machine: Machine
) -> Term:
    source, weights = plain(operands)
    corner = _corner(node, access)
    padded = tuple(
        not node.is_inside and each for each in _crossings(node, corner, node.operands[0].shape[2:])
    )
    support = _needed_support(node, corner)
    window = partial(Window, node.window, node.dilations, padded, has_support=bool(support))
    if node.is_depthwise:
        template = Template("depthwise", window(1, None))
    else:
        groups, _, outputs = node.operands[1].shape
        assert isinstance(groups, int)
        tile, weights = with_tile(node, outputs, expansion, [source, weights], expansion.bound[1], machine)
        template = Template("convolution", window(groups, tile, node.filler))
    integers = [access.index[1], *corner, *support, access.index[0], *access.index[2:]]
    return term("opaque", node.dtype, [source, weights], template, integers, expansion.bound)


def _tied(
    node: Convolution, access: Access, value: Term, bound: Sequence[Symbol]
) -> tuple[Term, list[Symbol]]:
    depth, channel, *positions = bound
    *taps, inner = unravelled(depth, [*node.window, extent_of(channel)])
    read = {
        variable: clamp(first + tap * gap, extent_of(variable))
        for variable, first, tap, gap in zip(
            positions, _corner(node, access), taps, node.dilations, strict=True
        )
    }
    return substituted([value], {channel: inner, **read})[0], [depth]


RULES: dict[type[Node], Rule] = {Convolution: Rule(_expand, _lower, tied=_tied)}
