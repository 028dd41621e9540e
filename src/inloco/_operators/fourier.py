"""The discrete Fourier transform of any length, in n log n steps and in the precision of its operand.

The primitive takes short lengths with small factors. Longer ones are split, and the others become
convolutions. A length is fixed when compiling, as are the tables that go with it. Nothing here scales.
"""

from __future__ import annotations

import math
from itertools import count
from typing import Any

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import Array
from inloco._base.symbolic import Integer, product, step
from inloco._graph import build, nodes
from inloco._graph.fourier import LONGEST, Fourier, radices_of, turns, twiddles
from inloco._graph.nodes import Node
from inloco._operators.indexing import range_along
from inloco._operators.joining import concatenate
from inloco._operators.matmuls import matmul
from inloco._operators.padding import pad
from inloco._operators.views import flip, moveaxis, swapaxes
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.number import size_number
from inloco._tracing.operands import as_tensor, constant
from inloco._tracing.tensor import Tensor

# For a model's file, which may ask for any length with a few bytes.
LENGTH_LIMIT = 1 << 22
# Fewer rows than this leave most lanes idle, so one of at least this length is split into rows.
_FEW_ROWS, _WORTH_SPLITTING = 4, 128
# Up to this many frequencies of a real signal, a product with their matrix is quicker than a convolution.
_FEW_FREQUENCIES = 112


def _table(values: Array, like: Tensor, axis: int) -> Tensor:
    """A constant whose first axis meets `axis` of the tensor."""
    shape = (*values.shape, *[1] * (like.ndim - axis - values.ndim))
    return constant(values.astype(like.dtype).reshape(shape))


def _resized(x: Tensor, axis: int, *sizes: Integer) -> list[Integer]:
    return [*x.sizes[:axis], *sizes, *x.sizes[axis + 1 :]]


def _cut(x: Tensor, axis: int, length: int) -> Tensor:
    if guards.is_less(length, x.sizes[axis]):
        return x.mapped(lambda part: range_along(part, axis, 0, length))
    return x


def _padded(x: Tensor, axis: int, length: Integer) -> Tensor:
    missing = length - x.sizes[axis]
    return x if guards.is_equal(missing, 0) else pad(x, {axis: (0, size_number(missing))})


def _picked(z: Tensor, axis: int, length: int, position: Integer) -> Tensor:
    """A view with the elements at `position`, a formula of that along the axis."""
    index = [position if number == axis else each for number, each in enumerate(nodes.axes(z.ndim))]
    return z.mapped(lambda part: Tensor(build.view(part.node, _resized(z, axis, length), index)))


def _every_other(x: Tensor, axis: int, first: int) -> Tensor:
    return range_along(x, axis, first, x.sizes[axis], 2)


def _as_complex(x: Tensor) -> Tensor:
    return as_tensor(x, dtypes.complex_like(x.dtype))


def transform(x: Tensor, length: int, axis: int, is_inverse: bool = False) -> Tensor:
    """Of a float32, float64 or complex signal, which is cut, or padded with zeros, to `length`."""
    if isinstance(x, ComplexTensor):
        return ComplexTensor.of_pairs(_pairs(_cut(x, axis, length), length, axis, is_inverse))
    result = real_transform(x, length, axis, length)
    return result.conj() if is_inverse else result


def _suits_primitive(x: Tensor, length: int, axis: int) -> bool:
    rows = product(_resized(x, axis))
    is_narrow = isinstance(rows, int) and rows < _FEW_ROWS and length >= _WORTH_SPLITTING
    return length <= LONGEST and bool(radices_of(length)) and not (is_narrow or build.is_empty(x.sizes))


def _pairs(z: Tensor, length: int, axis: int, is_inverse: bool) -> Node:
    shape = (*_resized(z, axis, length), 2)
    if length == 1 or build.is_empty(z.sizes):
        return _padded(z, axis, length).stored()
    if radices_of(length) is None:
        return _by_convolution(z, length, axis, is_inverse).stored()
    if _suits_primitive(z, length, axis):
        return Fourier(
            z.parts[0].dtype, shape, tuple(part.node for part in z.parts), length, axis, is_inverse
        )
    # Cooley and Tukey: the signal as a matrix is transformed down its columns, twiddled, and then along rows.
    first = max(each for each in range(2, min(math.isqrt(length), LONGEST) + 1) if length % each == 0)
    second, factors = length // first, twiddles(first, length // first)
    height = -(-z.sizes[axis] // second) if isinstance(z.sizes[axis], int) else first
    matrix = _padded(z, axis, height * second).reshaped(_resized(z, axis, height, second))
    columns = ComplexTensor.of_pairs(_pairs(matrix, first, axis, is_inverse))
    twiddled = columns * _table(factors.conj() if is_inverse else factors, columns, axis)
    return build.reshape(_pairs(swapaxes(twiddled, axis, axis + 1), second, axis, is_inverse), shape)


def _by_convolution(z: Tensor, length: int, axis: int, is_inverse: bool) -> Tensor:
    """Bluestein's method, which turns a transform into a convolution of any greater length."""
    padded = _quick_length(2 * length - 1)
    chirp = turns(np.arange(length) ** 2 * (-1 if is_inverse else 1), 2 * length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    weights, response = _table(chirp, z, axis), _table(np.fft.fft(kernel, norm="forward"), z, axis)
    spectrum = transform(_padded(z, axis, length) * weights, padded, axis)
    return _cut(transform(spectrum * response, padded, axis, True), axis, length) * weights


def _by_matrix(x: Tensor, length: int, axis: int, kept: int) -> Tensor:
    roots = turns(np.outer(np.arange(length), np.arange(kept)), length).astype(dtypes.complex_like(x.dtype))
    return moveaxis(matmul(moveaxis(_padded(x, axis, length), axis, -1), constant(roots)), -1, axis)


def _quick_length(least: int) -> int:
    """One with the cheapest butterflies, at most a quarter longer."""
    lengths = (
        odd << max(power, 0) for power in count((least // 8).bit_length() - 1) for odd in (8, 9, 10, 12, 15)
    )
    return next(each for each in lengths if each >= least)


def _untangled(own: Tensor, mirrored: Tensor, factors: Array, axis: int) -> Any:
    """The step between the spectrum of a real signal and that of its samples taken in pairs, doubled."""
    return (own + mirrored.conj()) + (own - mirrored.conj()) * _table(factors, own, axis)


def real_transform(x: Tensor, length: int, axis: int, kept: int) -> Tensor:
    """The first `kept` frequencies of a real signal. Its pairs of samples are one half as long."""
    x, half = _cut(x, axis, length), length // 2
    if length % 2 and kept <= _FEW_FREQUENCIES and radices_of(length) is None:
        return _by_matrix(x, length, axis, kept)
    if length % 2:
        return _cut(transform(_as_complex(x), length, axis), axis, kept)
    if kept == half + 1 and _suits_primitive(x, half, axis):
        return ComplexTensor.of_pairs(
            Fourier(x.dtype, (*_resized(x, axis, kept), 2), (x.node,), length, axis, False)
        )
    x = _padded(x, axis, x.sizes[axis] + x.sizes[axis] % 2)
    spectrum = transform(ComplexTensor(*(_every_other(x, axis, first) * 0.5 for first in (0, 1))), half, axis)
    at = nodes.axis(axis)
    own = _picked(spectrum, axis, kept, at - half * step(at - half))
    mirrored = _picked(
        spectrum, axis, kept, half * (step(at - 1) + step(at - half - 1) * (kept > half + 1)) - at
    )
    result: Tensor = _untangled(own, mirrored, -1j * turns(np.arange(kept), length), axis)
    return result


def inverse_real_transform(z: Tensor, length: int, axis: int) -> Tensor:
    """The real signal with these lower frequencies. Imaginary parts that it cannot have are ignored."""
    half, inner = length // 2, (length + 1) // 2
    real, imaginary = _padded(_cut(_as_complex(z), axis, half + 1), axis, half + 1).parts
    z = ComplexTensor(real, pad(range_along(imaginary, axis, 1, inner), {axis: (1, half + 1 - inner)}))
    if length % 2:
        upper = flip(z.mapped(lambda part: range_along(part, axis, 1, inner)), axis).conj()
        return transform(concatenate([z, upper], axis), length, axis, True).parts[0]
    own, mirrored = _cut(z, axis, half), _picked(z, axis, half, half - nodes.axis(axis))
    halved = _untangled(own, mirrored, 1j * turns(-np.arange(half), length), axis)
    samples = moveaxis(Tensor(_pairs(halved, half, axis, True)), -1, axis + 1)
    return samples.reshaped(_resized(z, axis, length))
