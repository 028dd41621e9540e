"""DLPack, with bfloat16. NumPy has no such type, so its bits cross as uint16 under a changed type code."""

import ctypes
from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import UINT16, Array

_UNSIGNED, _BFLOAT = 1, 4


class _TensorHead(ctypes.Structure):
    """The start of DLPack's `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _VersionedHead(ctypes.Structure):
    """The start of DLPack's `DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _TensorHead),
    )


def _head(capsule: Any) -> Any:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(
        capsule
    )
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, name)
    is_versioned = name == b"dltensor_versioned"
    return _VersionedHead.from_address(address).tensor if is_versioned else _TensorHead.from_address(address)


def export(array: Array, **options: Any) -> Any:
    if not dtypes.is_bfloat16(array.dtype):
        return array.__dlpack__(**options)
    capsule = array.view(UINT16).__dlpack__(**options)
    _head(capsule).type_code = _BFLOAT
    return capsule


class _Source:
    def __init__(self, producer: Any) -> None:
        self._producer, self.is_bfloat16 = producer, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        self.is_bfloat16 = _head(capsule).type_code == _BFLOAT
        if self.is_bfloat16:
            _head(capsule).type_code = _UNSIGNED
        return capsule


def view(producer: Any) -> Array:
    source = _Source(producer)
    array = np.from_dlpack(source)
    return array.view(dtypes.bfloat16()) if source.is_bfloat16 else array
