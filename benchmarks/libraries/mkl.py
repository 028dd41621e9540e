"""Intel MKL's inspector-executor routines, from the `mkl` wheel, on handles that are made once."""

import ctypes
from ctypes import byref, c_float, c_int, c_void_p
from functools import cache
from importlib.metadata import files
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from benchmarks.libraries import Forms, Task, placed
from benchmarks.libraries.scipy import joined, stacked

# The values of the enums in mkl_spblas.h.
BASE_ZERO, NON_TRANSPOSE, GENERAL, FILL_FULL, NON_UNIT, ROW_MAJOR = 0, 10, 20, 42, 50, 101
EXPECTED_CALLS = 1_000_000
ONE, ZERO = c_float(1), c_float(0)


class Description(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diagonal", c_int))


DESCRIPTION = Description(GENERAL, FILL_FULL, NON_UNIT)


@cache
def _runtime() -> ctypes.CDLL:
    path = next(each for each in files("mkl") or [] if each.match("*mkl_rt.so*") or each.match("mkl_rt*.dll"))
    return ctypes.CDLL(str(path.locate()))


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_runtime(), name)(*arguments):
        raise RuntimeError(f"{name} returned status {status}")


def _address(array: np.ndarray) -> c_void_p:
    """It keeps the array alive."""
    return array.ctypes.data_as(c_void_p)


class Product:
    def __init__(self, matrix: csr_array, x: np.ndarray, out: np.ndarray, optimised: bool) -> None:
        self._out, self._handle = out, c_void_p()
        # The handle points into these.
        self._parts = [
            _address(each) for each in (matrix.indptr, matrix.indptr[1:], matrix.indices, matrix.data)
        ]
        _call("mkl_sparse_s_create_csr", byref(self._handle), BASE_ZERO, *matrix.shape, *self._parts)
        if x.ndim == 1:
            routine, layout, operands = "mv", (), (_address(x), ZERO, _address(out))
        else:
            width = x.shape[1]
            routine, layout = "mm", (ROW_MAJOR, width)
            operands = (ROW_MAJOR, _address(x), width, width, ZERO, _address(out), width)
        if optimised:
            hint = f"mkl_sparse_set_{routine}_hint"
            _call(hint, self._handle, NON_TRANSPOSE, DESCRIPTION, *layout, EXPECTED_CALLS)
            _call("mkl_sparse_optimize", self._handle)
        self._arguments = (
            f"mkl_sparse_s_{routine}",
            NON_TRANSPOSE,
            ONE,
            self._handle,
            DESCRIPTION,
            *operands,
        )

    def __call__(self) -> np.ndarray:
        _call(*self._arguments)
        return self._out

    def __del__(self) -> None:
        if self._handle:
            _call("mkl_sparse_destroy", self._handle)


def forms(task: Task) -> Forms:
    if task.work != "product":
        return {}
    members, x = task.arguments
    return {
        name: Product(joined(members), stacked(placed(x)), placed(np.zeros_like(task.expected)), optimised)
        for name, optimised in (("plain", False), ("optimised", True))
    }
