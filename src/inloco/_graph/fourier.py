"""The primitive for short Fourier transforms, from which `_operators/fourier.py` builds all others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from inloco._base.dtypes import FLOAT64, Array
from inloco._base.symbolic import Symbol
from inloco._graph.nodes import Opaque

# A vector of transforms this long is held twice, and so just fits a second-level cache of 512 KB.
LONGEST = 4096
# The butterflies that a length may be a product of. That of a prime takes the square of it in operations.
RADICES = (8, 4, 2, 3, 5, 7, 11, 13, 17, 19, 23)


@dataclass(frozen=True, eq=False, repr=False)
class Fourier(Opaque):
    """The unscaled discrete Fourier transform along `axis`, as pairs, of a real and an imaginary part.

    Operands shorter than `length` are padded with zeros. It is at most `LONGEST`, and has `radices_of`.
    A real signal, which has no second operand, may be twice as long, and gives half its spectrum.
    """

    length: int
    axis: int
    is_inverse: bool

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        signal = np.stack(operands, -1, dtype=FLOAT64)
        if len(operands) == 1:
            result = np.fft.rfft(signal, self.length, self.axis)
        elif self.is_inverse:
            result = np.fft.ifft(signal.view(complex), self.length, self.axis, "forward")
        else:
            result = np.fft.fft(signal.view(complex), self.length, self.axis)
        return np.concatenate([result.real, result.imag], -1)


def radices_of(length: int) -> list[int] | None:
    """None if it has too large a prime factor."""
    radices = []
    for radix in RADICES:
        # Two butterflies of 4 take fewer operations than one of 8 and one of 2.
        while length % radix == 0 and (radix, length % 32) != (8, 16):
            radices.append(radix)
            length //= radix
    return radices if length == 1 else None


def turns(numerators: Array, denominator: int) -> Array:
    """The points of the unit circle that lie those fractions of a turn clockwise; exact on the axes."""
    quarters, rest = np.divmod(4 * (numerators % denominator) + denominator // 2, denominator)
    angles = (rest - denominator // 2) * (-0.5 * np.pi / denominator)
    result: Array = np.array([1, -1j, -1, 1j, 1])[quarters] * np.exp(1j * angles)
    return result


def twiddles(first: int, second: int) -> Array:
    """The factors between the two steps of a transform whose length is the product of these."""
    return turns(np.outer(np.arange(first), np.arange(second)), first * second)
