"""A file's bytes as an array, in pages that processes share."""

import ctypes
import mmap
import os
import sys
import weakref
from io import BufferedReader

import numpy as np

from inloco._base.dtypes import UINT8, Array


def mapped(file: BufferedReader, size: int) -> Array:
    """Its first bytes, read-only, for as long as a view of them lives. Raises `OSError` if it cannot."""
    if os.fstat(file.fileno()).st_size < size:
        raise OSError("the file is cut short")
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), UINT8)
    return np.asarray(_Pages(file.fileno(), size))


if sys.platform != "win32":
    _system = ctypes.CDLL(None, use_errno=True)
    _system.mmap.restype = ctypes.c_ssize_t

    class _Pages:
        """Python's own `mmap` keeps its file open, and a process may have only 256 or 1024 open files."""

        def __init__(self, descriptor: int, size: int) -> None:
            length, offset = ctypes.c_size_t(size), ctypes.c_int64(0)
            address = _system.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset)
            if address == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            weakref.finalize(self, _system.munmap, ctypes.c_void_p(address), length).atexit = False
            data = address, True
            self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}
