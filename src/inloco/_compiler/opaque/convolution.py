"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from inloco._base.dtypes import FLOAT32, Array
from inloco._base.symbolic import Integer, Shape, Symbol, clamp, extent_of, is_below, slope
from inloco._base.target import Machine
from inloco._compiler.groups import Access, Expansion, Place
from inloco._compiler.opaque.matmul import with_tile
from inloco._compiler.opaque.rule import Rule
from inloco._compiler.passes import is_constant
from inloco._compiler.weights import fact_of, row_major_place, winograd_weights
from inloco._graph.convolution import Convolution, Correlation, PlanarConvolution
from inloco._graph.nodes import Input, Node, beneath_views
from inloco._schedule.panels import tile_for
from inloco._schedule.stage import Storage, Template, Term, plain, substituted, term, typical
from inloco._schedule.windows import Window, unravelled
from inloco._schedule.winograd import PIECE, Winograd, fastest_winograd


def _expand(node: Correlation, access: Access) -> Expansion:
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
    # Packing takes constant weights through any view, and an argument's as they have been arranged.
    is_given = isinstance(node, Convolution) and isinstance(beneath_views(weights), Input)
    is_packed = (is_constant(weights) or is_given) and not node.is_depthwise
    return Expansion(
        (
            Access(group, (batch, channels, *positions), bound, "stored"),
            Access(group, factor, bound, "copied" if is_packed else "stored"),
        ),
        bound,
    )


def _corner(node: Correlation, access: Access) -> list[Integer]:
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


def has_finite_weights(node: Convolution) -> bool:
    weights = node.operands[1]
    return is_constant(weights) and fact_of(beneath_views(weights), _is_finite)


def _needed_support(node: Convolution, corner: Sequence[Integer]) -> Shape:
    """Nothing, if no tap leaves the support or no weight could make anything of a zero."""
    if not node.support:
        return ()
    starts, sizes = node.support[: len(corner)], node.support[len(corner) :]
    if not any(_crossings(node, [first - start for first, start in zip(corner, starts, strict=True)], sizes)):
        return ()
    return () if has_finite_weights(node) else node.support


def _look_learned(values: Array) -> bool:
    """Whole weights give exact sums, and those of one sign keep signs and zeros. A model may rely on both."""
    is_mixed = -np.inf < values.min() < 0 < values.max() < np.inf
    return bool(is_mixed) and any((each % 1).any() for each in values)


def winograd_for(node: Convolution, machine: Machine) -> Winograd | None:
    """Only for a model, whose nodes have names. A jitted function's sums stay as accurate as NumPy's."""
    weights = node.operands[1]
    is_possible = (
        not machine.is_gpu
        and node.origin is not None
        and node.origin.name is not None
        and (node.window, node.strides, node.dilations) == ((3, 3), (1, 1), (1, 1))
        and node.dtype == weights.dtype == FLOAT32
        and weights.shape[0] == 1
        and is_constant(weights)
    )
    if not is_possible:
        return None
    # A batch of unknown size is most often one image.
    shape = [node.shape[0] if isinstance(node.shape[0], int) else 1, *map(typical, node.shape[1:])]
    channels = typical(node.operands[0].shape[1])
    tile = tile_for(
        machine, FLOAT32, shape[1], is_packed=True, depth=min(channels, PIECE), may_pair=channels % 2 == 0
    )
    way = fastest_winograd(shape, channels, tile)
    return way if way and fact_of(beneath_views(weights), _look_learned) else None


def _winograd_weights(node: Convolution, way: Winograd, weights: Term, output: Integer) -> list[Term]:
    """Those for a direct sum, which are read from the model's own array, and the transformed ones."""
    if node.scales is not None:
        scales = Place.strided(Storage(constant=np.array(node.scales)), (FLOAT32.itemsize,))
        weights = term("map", FLOAT32, [weights, scales.load(FLOAT32, (output,))], "multiply")
    transformed = Storage(constant=winograd_weights(node.operands[1], way, node.scales))
    return [weights, term("load", FLOAT32, detail=transformed, integers=[0])]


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
    factors = [weights]
    if node.is_depthwise:
        template = Template("depthwise", window(1, None))
    elif slope(source.integers[0], expansion.bound[1]) == FLOAT32.itemsize and (
        way := winograd_for(node, machine)
    ):
        template, factors = Template("winograd", way), _winograd_weights(node, way, weights, access.index[1])
    else:
        groups, _, outputs = node.operands[1].shape
        assert isinstance(groups, int)
        tile, factors = with_tile(node, outputs, expansion, [source, weights], expansion.bound[1], machine)
        template = Template("convolution", window(groups, tile, node.filler))
    integers = [access.index[1], *corner, *support, access.index[0], *access.index[2:]]
    return term("opaque", node.dtype, [source, *factors], template, integers, expansion.bound)


def _lower_planar(
    node: PlanarConvolution, access: Access, expansion: Expansion, operands: Sequence[Term], machine: Machine
) -> Term:
    (source, weights), matrix = plain(operands), node.operands[1]
    if is_constant(matrix):
        weights = row_major_place(matrix, node.dtype, node.scales).load(
            node.dtype, expansion.operands[1].index
        )
    window = Window(node.window, node.dilations, (False,) * len(node.window), typical(matrix.shape[0]), None)
    integers = [access.index[1], *_corner(node, access), access.index[0], *access.index[2:]]
    return term(
        "opaque", node.dtype, [source, weights], Template("planar", window), integers, expansion.bound
    )


def _tied(
    node: Correlation, access: Access, value: Term, bound: Sequence[Symbol]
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


RULES: dict[type[Node], Rule] = {
    Convolution: Rule(_expand, _lower, tied=_tied),
    PlanarConvolution: Rule(_expand, _lower_planar, tied=_tied),
}
