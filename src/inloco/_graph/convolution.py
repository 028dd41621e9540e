"""The convolution primitive."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from inloco._base import guards
from inloco._base.dtypes import FLOAT64, Array, DType, is_float
from inloco._base.symbolic import Integer, Shape, Symbol, evaluate
from inloco._graph import build
from inloco._graph.nodes import Constant, Index, Node, Opaque, axes, beneath_views

# A kernel notes in one word which taps of a pixel fall outside the input.
_PADDED_TAP_LIMIT = 63
# With fewer channels, a tap is too short a run to pay for that test.
_FEW_CHANNELS = 8


@dataclass(frozen=True, eq=False, repr=False)
class Correlation(Opaque):
    """A cross-correlation of (batch, channels, *space) with zeros around it.

    The second operand is the weights, as (groups, taps * channels of a group, outputs of a group); if each
    group has one channel and one output, as (taps, groups). `pads` are those before each axis.
    """

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Shape
    # Whether the source has been padded already.
    is_inside: bool = False
    # What lies outside the source. Only for bytes is it ever other than 0.
    filler: int = 0
    # A factor on the weights of each output channel, which are then constant.
    scales: Array | None = None
    # If given, the start of a box of positions in the source along each axis, then its sizes. A tap outside
    # the box is left out of the sum, where a zero would make NaN of an infinite weight.
    support: Shape = ()
    # If the operator moves the sums, where each ends up: out of range if it is dropped. A checked run reports
    # that index. `final_sizes` are those of the result after its batch.
    destination: Index = ()
    final_sizes: Shape = ()

    @property
    def is_depthwise(self) -> bool:
        return len(self.operands[1].shape) == 2

    def meaning(
        self, operands: Sequence[Array], sizes: Mapping[Symbol, int], matmul: Callable[..., Array] = np.matmul
    ) -> Array:
        source, weights = (each.astype(FLOAT64 if is_float(self.dtype) else self.dtype) for each in operands)
        weights = weights.T[..., None] if self.is_depthwise else weights
        batch, _, *space = (evaluate(size, sizes) for size in self.shape)
        groups, depth, outputs = weights.shape
        taps = np.split(weights, math.prod(self.window), 1)
        # One element at the end of each axis stands for all that lies outside.
        padded = np.pad(source, [(0, 0), (0, 0), *[(0, 1)] * len(space)], constant_values=self.filler)
        result = np.zeros((batch, groups, outputs, math.prod(space)), weights.dtype)
        for tap, factors in zip(np.ndindex(*self.window), taps, strict=True):
            seen, counts = padded, np.array(True)
            for number, (offset, size) in enumerate(zip(tap, space, strict=True)):
                start = offset * self.dilations[number] - evaluate(self.pads[number], sizes)
                positions = start + np.arange(size) * self.strides[number]
                is_inside = (positions >= 0) & (positions < source.shape[2 + number])
                seen = seen.take(np.where(is_inside, positions, -1), 2 + number)
                if self.support:
                    first, length = (evaluate(each, sizes) for each in self.support[number :: len(space)])
                    counts = np.logical_and.outer(counts, (positions >= first) & (positions < first + length))
            terms = matmul(factors.mT, seen.reshape(batch, groups, depth // len(taps), -1))
            np.add(result, terms, out=result, where=counts.ravel())
        if self.scales is not None:
            result *= self.scales.reshape(groups, outputs, 1)
        return result.reshape(batch, -1, *space)


class Convolution(Correlation):
    """Its kernel wants the channels innermost, and gives them so."""

    @property
    def adjacent_axes(self) -> Mapping[int, int]:
        return {0: 1, 1: len(self.operands[1].shape) - 1}


class PlanarConvolution(Correlation):
    """Its kernel wants the last axis innermost. Only a pass makes it."""

    @property
    def adjacent_axes(self) -> Mapping[int, int]:
        # Constant weights are copied from wherever they lie.
        is_constant = isinstance(beneath_views(self.operands[1]), Constant)
        return {0: len(self.shape) - 1} | ({} if is_constant else {1: 2})


def convolution(
    source: Node,
    weights: Node,
    space: Sequence[Integer],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[Integer],
    dtype: DType,
    skips_pads: bool = False,
) -> Node:
    """`source` is (batch, channels, *space), and `weights` (outputs, channels of a group, *window).

    `space` is that of the result, and `pads`, which may be negative, are those before each axis. The sums
    are in `dtype`. That is float32 or float64, with a source of that type and float weights no wider; or
    int32, with an int16 source and weights of 8 or 16 bits. With `skips_pads`, no weight meets the zeros.
    """
    outputs, depth, *window = map(guards.specialise, weights.shape)
    channels = guards.specialise(source.shape[1])
    shape = build.settle((source.shape[0], outputs, *space))
    if build.is_empty(shape) or build.is_empty(source.shape) or build.is_empty(weights.shape):
        return build.full(shape, 0, dtype)
    groups, taps, rank = channels // depth, math.prod(window), len(window)
    geometry = tuple(window), tuple(strides), tuple(dilations)
    support = (*[0] * rank, *source.shape[2:]) if skips_pads else ()
    if depth == 1 and groups > 1:
        batch, channel, *others = axes(2 + rank)
        repeated = (source.shape[0], outputs, *source.shape[2:])
        source = build.view(source, repeated, (batch, channel // (outputs // groups), *others))
        weights = build.transpose(build.reshape(weights, (outputs, taps)), (1, 0))
        return Convolution(dtype, shape, (source, weights), *geometry, tuple(pads), support=support)
    is_inside = taps > _PADDED_TAP_LIMIT or (taps > 1 and channels < _FEW_CHANNELS)
    if is_inside:
        reach = [
            (size - 1) * stride + (length - 1) * dilation + 1
            for size, stride, length, dilation in zip(shape[2:], strides, window, dilations, strict=True)
        ]
        support = (*pads, *source.shape[2:]) if skips_pads else ()
        source, pads = _padded(source, pads, reach), [0] * rank
    grouped = build.reshape(weights, (groups, outputs // groups, depth, taps))
    weights = build.reshape(build.transpose(grouped, (0, 3, 2, 1)), (groups, taps * depth, outputs // groups))
    return Convolution(dtype, shape, (source, weights), *geometry, tuple(pads), is_inside, support=support)


def _padded(source: Node, pads: Sequence[Integer], reach: Sequence[Integer]) -> Node:
    sizes = build.shape_of(source)
    if all(
        pad == 0 and guards.is_at_most(far, size)
        for pad, far, size in zip(pads, reach, sizes[2:], strict=True)
    ):
        return source
    zeros = build.full((*sizes[:2], *reach), 0, source.dtype)
    return build.embed(source, (0, 0, *pads), zeros)
