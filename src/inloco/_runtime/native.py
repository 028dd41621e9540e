"""Loads the native runner as two Python built-ins. A call costs far less than one through ctypes."""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from inloco._artifact.image import Image
from inloco._base.dtypes import INT64, Array
from inloco._base.memory import aligned_empty
from inloco._base.threads import THREAD_LIMIT
from inloco._runtime.code import Code

_METH_O, _METH_FASTCALL = 0x8, 0x80
# The host's functions are in the order of `pool.ll`, and the others in that of `python.ll`.
_THREAD_FUNCTIONS = (
    "PyThread_allocate_lock",
    "PyThread_acquire_lock",
    "PyThread_release_lock",
    "PyThread_start_new_thread",
)
_OBJECT_FUNCTIONS = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyErr_CheckSignals",
    "PyBytes_FromStringAndSize",
    "PyLong_FromLongLong",
    "Py_IncRef",
)

# run(table, arena, *arrays) gives None, the status words and the variables of a failure, or no bytes if the
# arrays do not lie as the table expects. An int may stand for the array at that address.
Run = Callable[..., bytes | None]


class Runner(NamedTuple):
    # Runs the prologue on a table, and gives an `Outcome`.
    set_sizes: Callable[[Array], int]
    run: Run


class OpenMP(NamedTuple):
    """The addresses of the two functions of an OpenMP library that `pool.ll` needs to use its threads."""

    parallel: int
    thread_number: int

    @staticmethod
    def of(library: ctypes.CDLL) -> "OpenMP":
        return OpenMP(_address(library.GOMP_parallel), _address(library.omp_get_thread_num))


_loaded: dict[OpenMP | None, Runner] = {}


def runner(image: Image, openmp: OpenMP | None = None) -> Runner:
    """The runners of all targets do the same, so the first serves the process, with one pool of threads.

    With `openmp` it has no threads of its own.
    """
    return _loaded.get(openmp) or _loaded.setdefault(openmp, _load(image, openmp))


def _load(image: Image, openmp: OpenMP | None) -> Runner:
    code, python = Code([image]), ctypes.pythonapi
    host = aligned_empty((4 + THREAD_LIMIT, 16), INT64)
    host.fill(0)
    if sys.platform == "win32":
        clock = ctypes.CDLL("ucrtbase")._timespec64_get
    else:
        clock = ctypes.CDLL(None).timespec_get
        # A child has none of the workers, so it starts over.
        os.register_at_fork(after_in_child=lambda: host[1:].fill(0))
    words = [
        _address(clock),
        *(_address(python[name]) for name in _THREAD_FUNCTIONS),
        code.address(image, "python_is_interrupted"),
        *(_address(python[name]) for name in _OBJECT_FUNCTIONS),
        id(None),
        id(int),
        _address(python.PyLong_AsVoidPtr),
    ]
    host[0, : len(words)] = words
    host[1, 3:5] = openmp or 0
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", python))
    keep = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", python))

    def built_in(name: str, flags: int) -> Any:
        text = ctypes.c_char_p(name.encode())
        # A `PyMethodDef`, whose flags are the low half of a word.
        definition = (ctypes.c_void_p * 4)(_address(text), code.address(image, f"python_{name}"), flags, None)
        # Workers use the code and the host until the process ends, so these are never freed.
        keep((code, host, text, definition))
        return make(ctypes.addressof(definition), id(host), None)

    return Runner(built_in("set_sizes", _METH_O), built_in("run", _METH_FASTCALL))


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0
