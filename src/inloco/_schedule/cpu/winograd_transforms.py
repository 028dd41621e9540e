"""The routines that take one tile of a Winograd convolution to the points, and back.

Lanes run across channels. Each routine goes along one axis into a buffer, and from there along the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from inloco._base.dtypes import FLOAT32, UINT64
from inloco._base.target import Machine
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Kernel, Value
from inloco._schedule.winograd import PIECE, ROOTS

# The channels of one tile at one point.
LINE_BYTES = PIECE * FLOAT32.itemsize


def _combination(factors: Sequence[float], values: Sequence[Value]) -> Value:
    """A term whose factor is 1 comes first, since it needs no multiplication."""
    (factor, total), *others = sorted(zip(factors, values, strict=True), key=lambda pair: pair[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = value.builder.fma(value, factor, total)
    return total


def _at_points(pixels: Sequence[Value], roots: Sequence[float]) -> list[Value]:
    """Each point takes the coefficients of the polynomial that is zero at all the others."""

    def vanishing(roots: Sequence[float], values: Sequence[Value]) -> Value:
        return _combination(np.atleast_1d(np.poly(np.square(roots)))[::-1].tolist(), values)

    values = [vanishing(roots, pixels[::2])]
    for root in roots:
        others = [each for each in roots if each != root]
        halves = vanishing(others, pixels[2::2]), vanishing(others, pixels[1:-1:2])
        values += [_combination((1, sign * root), halves) for sign in (1, -1)]
    return [*values, vanishing(roots, pixels[1::2])]


def _from_points(values: Sequence[Value], roots: Sequence[float]) -> list[Value]:
    """Each pixel takes a power of the points."""
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    halves = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
    side, pixels = len(values) - 2, []
    for power in range(side):
        end = {0: values[:1], side - 1: values[-1:]}.get(power, [])
        factors = [*[1.0] * len(end), *(root**power for root in roots)]
        pixels.append(_combination(factors, [*end, *halves[power % 2]]))
    return pixels


@lru_cache(maxsize=8)
def input_transform(machine: Machine, side: int) -> Kernel:
    """Reads `length` bytes of each pixel of a patch, which may reach outside the image.

    The last vector is moved back to end with them. If they are less than a vector, it starts before them,
    in the image and in the result.
    """
    builder = Builder(machine, is_routine=True)
    image, result = builder.buffer_parameter(), builder.buffer_parameter()
    top, left, height, width, down, across, length, spacing = (builder.integer_parameter() for _ in range(8))
    size, lanes, count = machine.vector_bytes, machine.vector_bytes // FLOAT32.itemsize, side + 2
    zeros = builder.moved(builder.table(np.zeros(lanes + PIECE, FLOAT32)), size)
    half = builder.scratch(count * count * LINE_BYTES)
    rows = [(top + row).bitcast(UINT64) < height.bitcast(UINT64) for row in range(count)]
    with builder.loop(0, count) as column:
        is_inside = (left + column).bitcast(UINT64) < width.bitcast(UINT64)
        first = builder.moved(image, top * down + (left + column) * across)
        lines = [
            builder.either(is_inside & each, builder.moved(first, down * row), zeros)
            for row, each in enumerate(rows)
        ]
        with builder.loop(0, length, size) as place:
            inward, target = builder.lesser(place, length - size), builder.moved(half, column * LINE_BYTES)
            pixels = [builder.load(line, inward, FLOAT32, lanes) for line in lines]
            for line in lines:
                # For the next tile.
                builder.prefetch(builder.moved(line, across * side), inward)
            for point, value in enumerate(_at_points(pixels, ROOTS[side])):
                builder.store(target, place + point * count * LINE_BYTES, value)
    with builder.loop(0, count) as row, builder.loop(0, length, size) as place:
        source = builder.moved(half, row * (count * LINE_BYTES) + place)
        target = builder.moved(result, row * count * spacing + builder.lesser(place, length - size))
        pixels = [builder.load(source, column * LINE_BYTES, FLOAT32, lanes) for column in range(count)]
        for point, value in enumerate(_at_points(pixels, ROOTS[side])):
            builder.store(target, spacing * point, value)
    return builder.kernel


@lru_cache(maxsize=8)
def output_transform(machine: Machine, side: int, lanes: int) -> Kernel:
    """Writes `length` bytes for each pixel of a tile. The vector `probe` turns NaN if any is not finite."""
    builder = Builder(machine, is_routine=True)
    sums, result, probe = (builder.buffer_parameter() for _ in range(3))
    spacing, down, length = (builder.integer_parameter() for _ in range(3))
    size, count = lanes * FLOAT32.itemsize, side + 2
    half = builder.scratch(side * count * size)
    seen = builder.variable(builder.load(probe, 0, FLOAT32, lanes))
    with builder.loop(0, length, size) as place:
        with builder.loop(0, count) as column:
            source = builder.moved(sums, column * spacing + place)
            values = [builder.load(source, spacing * (row * count), FLOAT32, lanes) for row in range(count)]
            for pixel, value in enumerate(_from_points(values, ROOTS[side])):
                builder.store(half, column * size + pixel * count * size, value)
        with builder.loop(0, side) as row:
            source, target = (
                builder.moved(half, row * (count * size)),
                builder.moved(result, row * down + place),
            )
            values = [builder.load(source, column * size, FLOAT32, lanes) for column in range(count)]
            pixels = _from_points(values, ROOTS[side])
            for pixel, value in enumerate(pixels):
                builder.store(target, length * pixel, value)
            seen.set(builder.fma(_combination([1] * side, pixels), 0, seen.get()))
    builder.store(probe, 0, seen.get())
    return builder.kernel
