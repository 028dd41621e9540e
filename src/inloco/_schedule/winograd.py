"""Winograd's algorithm for 3x3 convolutions: where it pays, and the weights that it multiplies by.

A tile of the result, with its patch of the input and the weights, is a product of polynomials. Their values
at a few points give it with 16 multiplications for 2x2 pixels, or 36 for 4x4, in place of 36 or 144.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from inloco._base.dtypes import FLOAT32, Array
from inloco._base.memory import aligned_empty
from inloco._schedule.panels import Tile, pack

# By the side of a tile. The points are 0, each of these with either sign, and infinity. The usual 1 and 2
# give five times the error of this pair, whose powers are still exact in float32.
ROOTS = {2: (1.0,), 4: (0.625, 1.5)}
# The input channels that are transformed and summed at a time.
PIECE = 64
# The output channels that share one transform of the input.
_CHUNK = 64
# Cycles to transform one vector to or from the points.
_TRANSFORM_CYCLES = 4
# Of weights. They come from memory, which all cores share.
_BYTES_PER_CYCLE = 4
# Tiles of 4x4 take four times the memory for their weights, which a very wide layer is spared.
_MOST_BYTES = 16 << 20


@dataclass(frozen=True)
class Winograd:
    """The settings of a term, whose operands are the input, the weights, and the transformed weights.

    Its integers and bound variables are those of a `Window`.
    """

    side: int
    tile: Tile
    # The panels in a chunk of output channels.
    panels: int
    # As in a `Window`.
    groups, lengths, dilations = 1, (3, 3), (1, 1)

    @property
    def points(self) -> int:
        return (self.side + 2) ** 2


def fastest_winograd(shape: Sequence[int], channels: int, tile: Tile) -> Winograd | None:
    """For a result of this shape. None if the direct convolution would take hardly longer."""
    images, outputs, height, width = shape
    lanes = tile.lanes * tile.steps
    if channels < lanes:
        return None
    panels = -(-outputs // tile.columns)
    chunk = min(-(-_CHUNK // tile.columns), panels)
    vectors, chunks = panels * tile.vectors, -(-panels // chunk)

    def weight_bytes(matrices: int) -> int:
        return matrices * channels * panels * tile.columns * FLOAT32.itemsize

    def products(matrices: int, rows: int) -> float:
        return (
            matrices * rows * channels // tile.steps * vectors / 2 + weight_bytes(matrices) / _BYTES_PER_CYCLE
        )

    def cycles(way: Winograd) -> float:
        tiles = images * -(-height // way.side) * -(-width // way.side)
        transformed = tiles * way.points * (-(-channels // lanes) * chunks + vectors)
        return products(way.points, tiles) + transformed * _TRANSFORM_CYCLES

    small, large = (Winograd(side, tile, chunk) for side in ROOTS)
    best = min(small, large, key=cycles) if weight_bytes(large.points) <= _MOST_BYTES else small
    return best if cycles(best) < 0.95 * products(9, images * height * width) else None


def _at_points(taps: Array, roots: Sequence[float], out: Array) -> None:
    """Along the first axis: the taps' polynomial, over the product of a point's distances to the rest."""
    points = [0.0, *(sign * root for root in roots for sign in (1, -1))]
    factors = [1 / math.prod(each - other for other in points if other != each) for each in points]
    out[0], out[-1] = taps[0] * factors[0], taps[2]
    for number in range(1, len(points), 2):
        root, factor = points[number], factors[number]
        even, odd = (taps[0] + taps[2] * root**2) * factor, taps[1] * (root * factor)
        np.add(even, odd, out=out[number])
        np.subtract(even, odd, out=out[number + 1])


def transformed_weights(weights: Array, way: Winograd, scales: Array | None) -> Array:
    """(9 * channels, outputs) at the points, in the order of use: chunk, piece, point, panel, step, column.

    It goes piece by piece, since touching fresh memory takes longer than the arithmetic.
    """
    taps, width = weights.reshape(3, 3, -1, weights.shape[-1]), way.panels * way.tile.columns
    channels, outputs = taps.shape[2:]
    columns = -(-outputs // way.tile.columns) * way.tile.columns
    result, done, count = aligned_empty((way.points * channels * columns,), FLOAT32), 0, way.side + 2
    # A weight that overflows spoils its sums, and the kernel then takes those directly.
    with np.errstate(all="ignore"):
        for first, start in product(range(0, outputs, width), range(0, channels, PIECE)):
            piece = taps[:, :, start : start + PIECE, first : first + width]
            piece = piece if scales is None else piece * scales[first : first + width]
            piece = pack(piece, way.tile).reshape(3, 3, -1)
            half = np.empty((count, *piece.shape[1:]), FLOAT32)
            whole = result[done : done + way.points * piece.shape[2]].reshape(count, count, -1)
            _at_points(piece, ROOTS[way.side], half)
            _at_points(half.swapaxes(0, 1), ROOTS[way.side], whole.swapaxes(0, 1))
            done += whole.size
    return result
