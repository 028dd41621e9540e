"""Element types as ONNX numbers them, as ONNX Runtime spells them, and as NumPy has them."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

from inloco._base import dtypes
from inloco._base.dtypes import DType
from inloco._base.errors import DTypeError
from inloco.onnxruntime._errors import unsupported

# NumPy's name for each of ONNX's numbers. Asking `onnx` would cost a warm start its import.
_NAMES = (
    *("", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "", "bool", "float16", "float64"),
    *("uint32", "uint64", "", "", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"),
    *("float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2"),
)
_SPELLINGS = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
}


def _spelling(name: str) -> str:
    return f"tensor({_SPELLINGS.get(name, name.replace('_', ''))})"


@cache
def tensor_type(dtype: DType) -> str:
    """As in "tensor(float)"."""
    return _spelling(dtype.name)


def code_of(dtype: DType) -> int:
    return _NAMES.index(dtype.name)


@cache
def element_of(spelled: str) -> DType:
    """Of a tensor type, or of one in a sequence or an optional."""
    inner = re.findall(r"tensor\(\w+\)", spelled)
    return as_element(next((name for name in _NAMES if [_spelling(name)] == inner), spelled))


def as_element(element_type: Any) -> DType:
    """From ONNX's number, or from anything that names a type of NumPy's."""
    if isinstance(element_type, int) and 0 <= element_type < len(_NAMES):
        element_type = _NAMES[element_type] or element_type
    try:
        return dtypes.as_real_dtype(element_type)
    except DTypeError:
        raise unsupported(f"tensors of type {element_type}") from None


def as_whole_bytes(element_type: Any) -> DType:
    """For raw memory, in which ONNX Runtime packs narrower elements than NumPy can."""
    dtype = as_element(element_type)
    if dtypes.bit_width(dtype) < 8:
        raise unsupported(f"raw memory of type {dtype}; pass an array of that type")
    return dtype
