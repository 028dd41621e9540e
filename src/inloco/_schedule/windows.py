"""The loops of a product, and a convolution as one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inloco._base.symbolic import (
    Integer,
    Symbol,
    dot,
    extent_of,
    loop_variable,
    packed_strides,
    product,
    slope,
    substitute,
)
from inloco._base.target import Machine
from inloco._schedule.panels import Tile, usual_piece
from inloco._schedule.stage import Stage, Term, substituted

# Of channels. Starting a shorter one would cost more than a copy of the weights in the order of the sums.
_SHORTEST_RUN = 16


@dataclass(frozen=True)
class Loops:
    batch: Sequence[Symbol]
    row: Symbol
    column: Symbol
    depth: Symbol


@dataclass(frozen=True)
class Window:
    """The settings of a convolution's term.

    Its integers are the output channel, then along each axis the position of the first tap, then the
    support if it has one, then the other positions of the output. It binds the weights' depth, the input's
    channel and the input's positions.
    """

    lengths: tuple[int, ...]
    dilations: tuple[int, ...]
    # Whether some tap may fall outside the input, for each axis.
    padded: tuple[bool, ...]
    groups: int
    tile: Tile | None
    filler: int = 0
    has_support: bool = False


class Block(NamedTuple):
    """The channels, with all their taps, that a convolution packs at a time if its weights are live."""

    taps: int
    channels: int

    @property
    def steps(self) -> int:
        return self.taps * self.channels


def block_of(weights: Integer, depth: Symbol, taps: int, itemsize: int, machine: Machine) -> Block | None:
    """If at the offset `weights` each channel has its taps side by side, as PyTorch's and ONNX's have."""
    channels = extent_of(depth) // taps
    if not isinstance(channels, int) or 1 in (taps, channels):
        return None
    tap, channel = loop_variable("block's tap", taps), loop_variable("block's channel", channels)
    offset = substitute(weights, {depth: tap * channels + channel})
    if (slope(offset, tap), slope(offset, channel)) != (itemsize, taps * itemsize):
        return None
    counts = range(min(channels, _SHORTEST_RUN), usual_piece(machine) * 4 // 3 // taps + 1)
    return next((Block(taps, each) for each in reversed(counts) if channels % each == 0), None)


def unravelled(flat: Integer, extents: Sequence[Integer]) -> list[Integer]:
    strides = packed_strides(tuple(extents))
    return [
        flat // stride - (flat // (stride * extent) * extent if number else 0)
        for number, (stride, extent) in enumerate(zip(strides, extents, strict=True))
    ]


def as_product(stage: Stage, opaque: Term) -> tuple[list[Term], Term, Loops]:
    """The stores and the convolution over groups, pixels and the channels of a group."""
    window, channel = opaque.detail.settings, opaque.integers[0]
    pixels = [each for each in stage.variables if each != channel]
    row = loop_variable("pixel", product(map(extent_of, pixels)))
    outputs = extent_of(channel) if isinstance(channel, Symbol) else 1
    group, column = loop_variable("group", window.groups), loop_variable("column", outputs // window.groups)
    flat = dict(zip(pixels, unravelled(row, list(map(extent_of, pixels))), strict=True))
    if isinstance(channel, Symbol):
        moving = [each if extent_of(each) != 1 else 0 for each in (group, column)]
        flat[channel] = dot(moving, (extent_of(column), 1))
    flattened, *stores = substituted([opaque, *stage.stores], flat)
    return stores, flattened, Loops([group] * (window.groups > 1), row, column, opaque.bound[0])
