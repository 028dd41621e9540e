"""A routine for Fourier transforms of one length, with a signal in each lane.

An element is a vector of real parts and then one of imaginary parts. Stockham's algorithm goes back and forth
between two buffers, once for each radix, and leaves the frequencies in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from inloco._base.dtypes import DType
from inloco._base.target import Machine
from inloco._graph.fourier import radices_of, turns, twiddles
from inloco._graph.pairs import as_pairs
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Kernel, Operand, Value


class _Point(NamedTuple):
    real: Value
    imaginary: Value

    def plus(self, other: _Point) -> _Point:
        return _Point(self.real + other.real, self.imaginary + other.imaginary)

    def minus(self, other: _Point) -> _Point:
        return _Point(self.real - other.real, self.imaginary - other.imaginary)

    def times(self, real: Operand, imaginary: Operand) -> _Point:
        fma = self.real.builder.fma
        return _Point(
            fma(self.real, real, -(self.imaginary * imaginary)),
            fma(self.imaginary, real, self.real * imaginary),
        )

    def turned(self) -> _Point:
        """Times -1j."""
        return _Point(self.imaginary, -self.real)

    def plus_scaled(self, other: _Point, factor: float) -> _Point:
        return _Point(*(own.builder.fma(each, factor, own) for own, each in zip(self, other, strict=True)))


def transform(
    builder: Builder, dtype: DType, lanes: int, length: int, signal: Buffer, spare: Buffer
) -> Buffer:
    """Gives the one of the two buffers that then holds the result."""
    builder.call(_routine(builder.machine, dtype, lanes, length), [signal, spare])
    return spare if len(radices_of(length) or ()) % 2 else signal


@lru_cache(maxsize=64)
def _routine(machine: Machine, dtype: DType, lanes: int, length: int) -> Kernel:
    builder = Builder(machine, is_routine=True)
    source, target = builder.buffer_parameter(), builder.buffer_parameter()
    vector, stride = lanes * dtype.itemsize, 1
    for radix in radices_of(length) or ():
        groups, step = length // stride // radix, stride * 2 * vector
        factors = builder.table(as_pairs(twiddles(groups, radix)).astype(dtype).reshape(-1))
        with builder.loop(0, groups) as group, builder.loop(0, step, 2 * vector) as offset:
            first = builder.moved(source, group * step + offset)
            legs = [
                _Point(*(builder.load(first, leg * groups * step + at, dtype, lanes) for at in (0, vector)))
                for leg in range(radix)
            ]
            own = builder.moved(factors, group * (radix * 2 * dtype.itemsize))
            place = builder.moved(target, group * (radix * step) + offset)
            for number, point in enumerate(_butterfly(legs)):
                if number and groups > 1:
                    parts = (2 * number, 2 * number + 1)
                    point = point.times(*(builder.load(own, each * dtype.itemsize, dtype) for each in parts))
                builder.store(place, number * step, point.real)
                builder.store(place, number * step + vector, point.imaginary)
        source, target, stride = target, source, stride * radix
    return builder.kernel


def _butterfly(points: Sequence[_Point]) -> list[_Point]:
    """Their transform, in registers."""
    count = len(points)
    if count % 2:
        return _odd_butterfly(points)
    even, odd = _butterfly(points[::2]), _butterfly(points[1::2])
    for number, root in enumerate(turns(np.arange(1, count // 2), count).tolist(), 1):
        odd[number] = odd[number].turned() if root == -1j else odd[number].times(root.real, root.imag)
    return [*map(_Point.plus, even, odd), *map(_Point.minus, even, odd)]


def _odd_butterfly(points: Sequence[_Point]) -> list[_Point]:
    """Opposite frequencies share their sums of cosines, and of sines."""
    count, half = len(points), range(1, len(points) // 2 + 1)
    sums, differences = (
        [join(points[at], points[-at]) for at in half] for join in (_Point.plus, _Point.minus)
    )
    results = [points[0]] * count
    for frequency in half:
        roots = turns(np.array(half) * frequency, count).tolist()
        cosines, sines = points[0], _Point(*(each * -roots[0].imag for each in differences[0]))
        for root, each in zip(roots, sums, strict=True):
            cosines = cosines.plus_scaled(each, root.real)
        for root, each in zip(roots[1:], differences[1:], strict=True):
            sines = sines.plus_scaled(each, -root.imag)
        results[0] = results[0].plus(sums[frequency - 1])
        results[frequency], results[-frequency] = cosines.plus(sines.turned()), cosines.minus(sines.turned())
    return results
