"""Element types: NumPy dtypes, plus bfloat16 and the narrow types from ml_dtypes, imported on first use.

No node is complex: `_tracing/complex_tensor.py` holds such arrays as two real ones.
A narrow type has 8 bits or fewer, and is only moved and cast. Each element of an array takes a byte.
"""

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
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")

_SIGNED = {1: INT8, 2: INT16, 4: INT32, 8: INT64}
_UNSIGNED = {1: UINT8, 2: UINT16, 4: UINT32, 8: UINT64}
# Maps equal spellings (long and long long) to one object.
_STANDARD = {
    dtype: dtype
    for dtype in (
        BOOL,
        *_SIGNED.values(),
        *_UNSIGNED.values(),
        FLOAT16,
        FLOAT32,
        FLOAT64,
        COMPLEX64,
        COMPLEX128,
    )
}
_NARROW_INTEGER_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4}
NARROW_BITS = {
    **_NARROW_INTEGER_BITS,
    "float4_e2m1fn": 4,
    **{f"float8_{form}": 8 for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}
EXTENSION_NAMES = frozenset({"bfloat16", *NARROW_BITS})


@cache
def _extension(name: str) -> DType:
    dtype: DType = np.dtype(getattr(imported("ml_dtypes"), name))
    return dtype


def bfloat16() -> DType:
    return _extension("bfloat16")


def as_dtype(spelling: Any) -> DType:
    """The supported, native-order type that `spelling` names."""
    if isinstance(spelling, str) and spelling in EXTENSION_NAMES:
        return _extension(spelling)
    try:
        dtype = np.dtype(spelling if spelling is not None else "None")
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(f"{spelling!r} is not an element type") from None
    if dtype in _STANDARD:
        return _STANDARD[dtype]
    if dtype.name in EXTENSION_NAMES:
        return _extension(dtype.name)
    raise DTypeError(
        f"type {dtype} is not supported; use bool, an 8- to 64-bit integer, "
        "float16, bfloat16, float32, float64, complex64 or complex128"
    )


def as_real_dtype(spelling: Any) -> DType:
    if is_complex(dtype := as_dtype(spelling)):
        raise DTypeError(f"type {dtype} is not supported here; use a real type")
    return dtype


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def part_type(dtype: DType) -> DType:
    """That of a complex type's real and imaginary parts. Any other is its own."""
    return (FLOAT32 if dtype == COMPLEX64 else FLOAT64) if is_complex(dtype) else dtype


def complex_like(dtype: DType) -> DType:
    """The least complex type that holds `dtype`."""
    return promote(dtype, COMPLEX64)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V" and dtype.itemsize == 2


def is_narrow(dtype: DType) -> bool:
    return dtype.itemsize == 1 and dtype.kind not in "biu"


def is_exponent_only(dtype: DType) -> bool:
    """Whether it holds nothing but powers of 2 and NaN: no sign, and no 0."""
    return bool(dtype.type.__name__ == "float8_e8m0fnu")


def bit_width(dtype: DType) -> int:
    return NARROW_BITS.get(dtype.type.__name__, 8 * dtype.itemsize)


def float_facts(dtype: DType) -> Any:
    """`numpy.finfo`, for all of our floats."""
    return imported("ml_dtypes").finfo(dtype) if dtype not in _STANDARD else np.finfo(dtype)


def is_float(dtype: DType) -> bool:
    """True also for the complex types."""
    return dtype.kind not in "biu" and dtype.type.__name__ not in _NARROW_INTEGER_BITS


def is_half(dtype: DType) -> bool:
    """Whether this is float16 or bfloat16, which are stored in 16 bits and computed in float32."""
    return dtype.itemsize == 2 and is_float(dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype.type.__name__ in _NARROW_INTEGER_BITS


def signed_like(dtype: DType) -> DType:
    return _SIGNED[dtype.itemsize]


def unsigned_like(dtype: DType) -> DType:
    return _UNSIGNED[dtype.itemsize]


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is carried out."""
    if is_narrow(dtype):
        return FLOAT32 if is_float(dtype) else INT8 if integer_range(dtype)[0] else UINT8
    return FLOAT32 if is_half(dtype) else dtype


@cache
def integer_range(dtype: DType) -> tuple[int, int]:
    if dtype == BOOL:
        return 0, 1
    limits = imported("ml_dtypes").iinfo(dtype) if is_narrow(dtype) else np.iinfo(dtype)
    return int(limits.min), int(limits.max)


def promote(first: DType, second: DType) -> DType:
    """NumPy's promotion, with bfloat16 in the place of float16; the two together give float32."""
    if first == second:
        return first
    if is_narrow(first) or is_narrow(second):
        if BOOL not in (first, second):
            raise DTypeError(f"{first} and {second} have no common type; cast one of them first")
        return second if first == BOOL else first
    if is_bfloat16(first) or is_bfloat16(second):
        brain, other = (first, second) if is_bfloat16(first) else (second, first)
        if other == FLOAT16:
            return FLOAT32
        result = promote(FLOAT16, other)
        return brain if result == FLOAT16 else result
    return _STANDARD[np.promote_types(first, second)]


def can_cast_same_kind(source: DType, target: DType) -> bool:
    if is_complex(source) or is_complex(target):
        return is_complex(target)
    source, target = (FLOAT16 if is_float(each) else widened(each) for each in (source, target))
    return bool(np.can_cast(source, target, "same_kind"))
