"""The discrete Fourier transform, as small matrix products in float64: n log n work, and linear memory.

A signal has the shape (rows, length, parts), where the parts are the real and, if any, the imaginary.
"""

from __future__ import annotations

import math

import numpy as np

from inloco._base import guards
from inloco._base.dtypes import Array
from inloco._base.symbolic import Integer
from inloco._graph import build
from inloco._operators.matmuls import matmul
from inloco._operators.padding import pad
from inloco._operators.views import flip, swapaxes
from inloco._tracing.operands import constant
from inloco._tracing.tensor import Tensor

# The longest transform that is one product, and the longest that is one if it has no factors.
_DIRECT_LENGTH, _PRIME_LENGTH = 64, 256
# A transform keeps tables of about its own length, which are made when it is traced.
LENGTH_LIMIT = 1 << 22


def _turns(numerators: Array, denominator: int) -> Array:
    """The points of the unit circle that lie those fractions of a turn clockwise; exact on the axes."""
    quarters, rest = np.divmod(4 * (numerators % denominator), denominator)
    result: Array = np.array([1, -1j, -1, 1j])[quarters] * np.exp(-0.5j * np.pi * rest / denominator)
    return result


def _parts(values: Array) -> Array:
    return np.stack([values.real, values.imag], -1)


def _times(x: Tensor, factors: Tensor) -> Tensor:
    """The complex product."""
    if x.sizes[-1] == 1:
        return x * factors
    return x * factors[..., :1] + flip(x, -1) * (factors[..., 1:] * np.array([-1.0, 1.0]))


def conjugate(x: Tensor) -> Tensor:
    return x if x.sizes[-1] == 1 else x * np.array([1.0, -1.0])


def _shaped(x: Tensor, *shape: Integer) -> Tensor:
    return Tensor(build.reshape(x.node, shape))


def transform(x: Tensor) -> Tensor:
    """The forward transform of a float64 signal. Its length becomes fixed."""
    rows, (length, parts) = x.sizes[0], map(guards.specialise, x.sizes[1:])
    first = max(each for each in range(1, math.isqrt(length) + 1) if length % each == 0)
    if length <= (_PRIME_LENGTH if first == 1 else _DIRECT_LENGTH):
        roots = _turns(np.outer(np.arange(length), np.arange(length)), length)
        matrix = np.stack([_parts(roots), _parts(1j * roots)][:parts], 1).reshape(length * parts, -1)
        return _shaped(matmul(_shaped(x, rows, length * parts), constant(matrix)), rows, length, 2)
    if first == 1:
        return _by_convolution(x, length)
    # Cooley and Tukey: the signal as a matrix is transformed down its columns, turned, and then along rows.
    second = length // first
    columns = _shaped(swapaxes(_shaped(x, rows, first, second, parts), 1, 2), rows * second, first, parts)
    twiddles = constant(_parts(_turns(np.outer(np.arange(second), np.arange(first)), length)))
    turned = _times(_shaped(transform(columns), rows, second, first, 2), twiddles)
    result = transform(_shaped(swapaxes(turned, 1, 2), rows * first, second, 2))
    return _shaped(swapaxes(_shaped(result, rows, first, second, 2), 1, 2), rows, length, 2)


def _by_convolution(x: Tensor, length: int) -> Tensor:
    """Bluestein's method, which turns any length into a power of two."""
    padded = 1 << (2 * length - 2).bit_length()
    chirp = _turns(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    weights = constant(_parts(chirp))
    spectrum = transform(pad(_times(x, weights), {1: (0, padded - length)}))
    filtered = _times(spectrum, transform(constant(_parts(kernel[None] / padded))))
    return _times(conjugate(transform(conjugate(filtered)))[:, :length], weights)
