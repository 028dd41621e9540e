"""Element types: NumPy dtypes, plus bfloat16 from ml_dtypes, which is imported on first use."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from inloco._base.errors import DTypeError
from inloco._base.forks import imported

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
UINT8: DType = np.dtype("uint8")
UINT16: DType = np.dtype("uint16")
UINT32: DType = np.dtype("uint32")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

_SIGNED = {1: INT8, 2: INT16, 4: INT32, 8: INT64}
_UNSIGNED = {1: UINT8, 2: UINT16, 4: UINT32, 8: UINT64}
# Maps equal spellings (long and long long) to one object.
_STANDARD = {
    dtype: dtype for dtype in (BOOL, *_SIGNED.values(), *_UNSIGNED.values(), FLOAT16, FLOAT32, FLOAT64)
}


@cache
def bfloat16() -> DType:
    dtype: DType = np.dtype(imported("ml_dtypes").bfloat16)
    return dtype


def as_dtype(spelling: Any) -> DType:
    """The supported, native-order type that `spelling` names."""
    if isinstance(spelling, str) and spelling == "bfloat16":
        return bfloat16()
    try:
        dtype = np.dtype(spelling if spelling is not None else "None")
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(f"{spelling!r} is not an element type") from None
    if dtype in _STANDARD:
        return _STANDARD[dtype]
    if dtype.name == "bfloat16":
        return bfloat16()
    raise DTypeError(
        f"type {dtype} is not supported; use bool, an 8- to 64-bit integer, "
        "float16, bfloat16, float32 or float64"
    )


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind not in "biuf"


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "biu"


def is_half(dtype: DType) -> bool:
    """Whether this is float16 or bfloat16, which are stored in 16 bits and computed in float32."""
    return dtype.itemsize == 2 and is_float(dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def signed_like(dtype: DType) -> DType:
    return _SIGNED[dtype.itemsize]


def unsigned_like(dtype: DType) -> DType:
    return _UNSIGNED[dtype.itemsize]


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is carried out."""
    return FLOAT32 if is_half(dtype) else dtype


@cache
def integer_range(dtype: DType) -> tuple[int, int]:
    if dtype == BOOL:
        return 0, 1
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)


def promote(first: DType, second: DType) -> DType:
    """NumPy's promotion, with bfloat16 in the place of float16; the two together give float32."""
    if first == second:
        return first
    if is_bfloat16(first) or is_bfloat16(second):
        brain, other = (first, second) if is_bfloat16(first) else (second, first)
        if other == FLOAT16:
            return FLOAT32
        result = promote(FLOAT16, other)
        return brain if result == FLOAT16 else result
    return _STANDARD[np.promote_types(first, second)]


def can_cast_same_kind(source: DType, target: DType) -> bool:
    source, target = (FLOAT16 if is_bfloat16(dtype) else dtype for dtype in (source, target))
    return bool(np.can_cast(source, target, "same_kind"))
