"""DLPack's structures, as they lie in a capsule."""

import ctypes
from typing import Any

HOST, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
SIGNED, UNSIGNED, FLOAT, BFLOAT, BOOL = 0, 1, 2, 4, 6
READ_ONLY, IS_COPIED = 1, 2
VERSION = (1, 0)

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Legacy(ctypes.Structure):
    """The start of `DLManagedTensor`."""

    _fields_ = (("tensor", _Tensor),)
    flags = 0


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def contents(capsule: Any) -> Any:
    """A view with `tensor` and `flags`, which is valid while the capsule lives."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Legacy.from_address(_address_of(capsule, name))
    if name != b"dltensor_versioned":
        raise BufferError("its capsule is not DLPack's, or has been used")
    versioned = _Versioned.from_address(_address_of(capsule, name))
    if versioned.major != VERSION[0]:
        raise BufferError(f"its capsule is of DLPack {versioned.major}, and not {VERSION[0]}")
    return versioned
