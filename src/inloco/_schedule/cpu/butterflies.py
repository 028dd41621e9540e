"""A routine for Fourier transforms of one length, with a signal in each lane.

An element is a vector of real parts and then one of imaginary parts. Stockham's algorithm goes back and forth
between two buffers, once for each radix, and leaves the frequencies in order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from inloco._base.dtypes import Array, DType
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

    def conjugate(self) -> _Point:
        return _Point(self.real, -self.imaginary)

    def turned(self) -> _Point:
        """Times -1j."""
        return _Point(self.imaginary, -self.real)

    def plus_scaled(self, other: _Point, factor: float) -> _Point:
        return _Point(*(own.builder.fma(each, factor, own) for own, each in zip(self, other, strict=True)))


def transform(
    builder: Builder, dtype: DType, lanes: int, length: int, is_real: bool, signal: Buffer, spare: Buffer
) -> Buffer:
    """Gives the one of the two buffers that then holds the result. Two real samples count as one element."""
    count = length // 2 if is_real else length
    builder.call(_routine(builder.machine, dtype, lanes, count, is_real), [signal, spare])
    return spare if len(radices_of(count) or ()) % 2 else signal


@lru_cache(maxsize=64)
def _routine(machine: Machine, dtype: DType, lanes: int, count: int, is_real: bool) -> Kernel:
    routine, stride = _Routine(Builder(machine, is_routine=True), dtype, lanes, count), 1
    source, target = routine.builder.buffer_parameter(), routine.builder.buffer_parameter()
    for radix in radices_of(count) or ():
        routine.butterflies(source, target, radix, stride)
        source, target, stride = target, source, stride * radix
    if is_real:
        routine.untangle(source)
    return routine.builder.kernel


class _Routine:
    def __init__(self, builder: Builder, dtype: DType, lanes: int, count: int) -> None:
        self.builder, self.dtype, self.lanes, self.count = builder, dtype, lanes, count
        self.vector = lanes * dtype.itemsize

    def _from(self, buffer: Buffer, element: Value) -> Buffer:
        return self.builder.moved(buffer, element * (2 * self.vector))

    def _load(self, buffer: Buffer, element: int = 0) -> _Point:
        offsets = ((2 * element + part) * self.vector for part in (0, 1))
        return _Point(*(self.builder.load(buffer, each, self.dtype, self.lanes) for each in offsets))

    def _store(self, buffer: Buffer, point: _Point, element: int = 0) -> None:
        for part, value in enumerate(point):
            self.builder.store(buffer, (2 * element + part) * self.vector, value)

    def _row_of(self, factors: Array, row: Value) -> Callable[[int], list[Value]]:
        """What loads the parts of a factor, by its column."""
        builder, size = self.builder, self.dtype.itemsize
        table = builder.table(as_pairs(factors).astype(self.dtype).reshape(-1))
        own = builder.moved(table, row * (factors.shape[1] * 2 * size))
        return lambda column: [builder.load(own, (2 * column + part) * size, self.dtype) for part in (0, 1)]

    def butterflies(self, source: Buffer, target: Buffer, radix: int, stride: int) -> None:
        """One pass. `stride` is the product of the radices before it."""
        builder, groups = self.builder, self.count // stride // radix
        with builder.loop(0, groups) as group, builder.loop(0, stride) as within:
            first = self._from(source, group * stride + within)
            place = self._from(target, group * (radix * stride) + within)
            factor = self._row_of(twiddles(groups, radix), group)
            legs = [self._load(first, leg * groups * stride) for leg in range(radix)]
            for number, point in enumerate(_butterfly(legs)):
                point = point.times(*factor(number)) if number and groups > 1 else point
                self._store(place, point, number * stride)

    def untangle(self, spectrum: Buffer) -> None:
        """From the spectrum of a real signal's pairs of samples to its own, which is one element longer."""
        count, factors = self.count, -0.5j * turns(np.arange(self.count // 2 + 1), 2 * self.count)
        self._store(spectrum, self._load(spectrum), count)
        with self.builder.loop(0, len(factors)) as frequency:
            low, high = self._from(spectrum, frequency), self._from(spectrum, count - frequency)
            own, mirrored = self._load(low), self._load(high).conjugate()
            even, odd = (
                own.plus(mirrored),
                own.minus(mirrored).times(*self._row_of(factors[:, None], frequency)(0)),
            )
            self._store(low, odd.plus_scaled(even, 0.5))
            self._store(high, _Point(-odd.real, odd.imaginary).plus_scaled(even.conjugate(), 0.5))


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
