"""Complex operations from the real kernels, applied to real and imaginary parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from inloco._base.dtypes import Array, DType
from inloco._base.errors import ArgumentError, DTypeError, ShapeError
from inloco._runtime.arrays import as_input, check_writable
from inloco._sparse.matrix import CSRMatrix


def as_array(value: Any, name: str) -> Array:
    """As `as_input`, which takes no complex numbers."""
    try:
        return as_input(value, name)
    except DTypeError:
        array = np.asarray(value)
        if array.dtype.kind != "c":
            raise
        return array


def parts(a: CSRMatrix) -> list[CSRMatrix]:
    """The real part, and the imaginary part if there is one."""
    return [CSRMatrix._of(a._pattern, each) for each in _parts(a._values)]


def _parts(array: Array) -> list[Array]:
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def _bilinear(
    function: Callable[[Any, Any], Array], left: list[Any], right: list[Any], dtype: DType
) -> Array:
    """`function` of two complex operands, each given by its parts."""
    terms = {
        (first, second): function(one, other)
        for first, one in enumerate(left)
        for second, other in enumerate(right)
    }
    result = np.empty(terms[0, 0].shape, dtype)
    with np.errstate(all="ignore"):
        result.real = terms[0, 0] - terms.get((1, 1), 0)
        result.imag = terms.get((0, 1), 0) + terms.get((1, 0), 0)
    return result


def _type_of(*operands: Any) -> DType:
    kinds = [getattr(each, "dtype", each) for each in operands]
    try:
        dtype = np.result_type(*kinds, np.complex64)
    except TypeError:
        dtype = np.dtype(object)
    if dtype not in (np.complex64, np.complex128):
        raise DTypeError(f"{' and '.join(map(str, kinds))} do not meet in complex64 or complex128")
    return dtype


def oriented(array: Array, flips: bool, conjugates: bool) -> Array:
    array = array.conj() if conjugates else array
    return array.mT if flips and array.ndim > 1 else array


def product(multiply: Callable[[CSRMatrix, Array], Array], a: CSRMatrix, b: Array) -> Array:
    dtype = _type_of(a, b)
    if b.ndim < 2 or b.dtype.kind != "c":
        return _bilinear(multiply, parts(a), _parts(b), dtype)
    # Side by side, the two parts of `b` are one real matrix, and each pass over `a` serves both.
    pairs = np.ascontiguousarray(b, dtype).view(np.finfo(dtype).dtype)
    result, *imaginary = (multiply(each, pairs).view(dtype) for each in parts(a))
    with np.errstate(all="ignore"):
        for each in imaginary:
            result.real -= each.imag
            result.imag += each.real
    return result


def _on_pattern(
    function: Callable[[Any, Any], CSRMatrix], left: list[Any], right: list[Any], dtype: DType
) -> CSRMatrix:
    patterns = []

    def values(one: Any, other: Any) -> Array:
        result = function(one, other)
        patterns.append(result._pattern)
        return result._values

    combined = _bilinear(values, left, right, dtype)
    return CSRMatrix._of(patterns[0], combined)


def sampled(multiply: Callable[[Array, Array], CSRMatrix], a: Any, b: Any) -> CSRMatrix:
    return _on_pattern(multiply, _parts(np.asarray(a)), _parts(np.asarray(b)), _type_of(a, b))


def scaled(multiply: Callable[[CSRMatrix, Any], CSRMatrix], a: CSRMatrix, b: Any) -> CSRMatrix:
    factors = [b.real, b.imag] if np.iscomplexobj(b) else [b]
    return _on_pattern(multiply, parts(a), factors, _type_of(a, b))


def divided(
    multiply: Callable[[CSRMatrix, Any], CSRMatrix],
    divide: Callable[[CSRMatrix, Any], CSRMatrix],
    a: CSRMatrix,
    b: Any,
) -> CSRMatrix:
    if not np.iscomplexobj(b):
        return scaled(divide, a, b)
    with np.errstate(all="ignore"):
        return scaled(multiply, a, np.asarray(1 / np.asarray(b, _type_of(a, b))))


def delivered(result: Array, out: Any) -> Any:
    if out is None:
        return np.ascontiguousarray(result)
    if not isinstance(out, np.ndarray):
        raise ArgumentError(f"out= for a complex result must be a NumPy array, not a {type(out).__name__}")
    if out.dtype.kind != "c":
        raise DTypeError(f"a {result.dtype} result cannot be written to an output of {out.dtype}")
    if out.shape != result.shape:
        raise ShapeError(f"out= has shape {out.shape}, but the result has shape {result.shape}")
    check_writable(out, "out=")
    out[...] = result
    return out
