"""Loads `native.ll` as a Python built-in. A call costs far less than one through ctypes."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from string import Template

from inloco._base.dtypes import INT64
from inloco._base.memory import address_of, aligned_empty
from inloco._base.target import Target, current_target
from inloco._kernel.ir import STATUS_WORDS
from inloco._llvm import engine
from inloco._runtime.threads import THREAD_LIMIT

# Longer than the gap between two calls from a Python loop; waking a sleeper takes about 50 µs.
_SPIN_NANOSECONDS = 300_000
# Enough that a thread which falls behind leaves little for the others to wait on.
_TASKS_PER_THREAD = 16
# How often a loop looks for Ctrl-C. Taking the GIL for that may cost 5 ms.
_SIGNAL_NANOSECONDS = 200_000_000
_METH_FASTCALL = 0x80
_PYTHON_FUNCTIONS = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyThread_allocate_lock",
    "PyThread_acquire_lock",
    "PyThread_release_lock",
    "PyThread_start_new_thread",
    "Py_IncRef",
    "PyBytes_FromStringAndSize",
    "PyErr_CheckSignals",
)

Run = Callable[..., bytes | None]


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def source(target: Target) -> str:
    is_arm = target.name == "neon"
    return Template(Path(__file__).with_suffix(".ll").read_text("ascii")).substitute(
        thread_id=f"i{8 * ctypes.sizeof(ctypes.c_ulong)}",
        system="win64cc" if sys.platform == "win32" and not is_arm else "ccc",
        pause_declaration="declare void @llvm.aarch64.hint(i32)"
        if is_arm
        else "declare void @llvm.x86.sse2.pause()",
        pause="call void @llvm.aarch64.hint(i32 1)" if is_arm else "call void @llvm.x86.sse2.pause()",
        status_words=STATUS_WORDS,
        spin_nanoseconds=_SPIN_NANOSECONDS,
        signal_nanoseconds=_SIGNAL_NANOSECONDS,
        tasks_per_thread=_TASKS_PER_THREAD,
        # NumPy's ABI puts an array's data pointer right after the object's header.
        data_offset=object.__basicsize__,
    )


def runner() -> Run:
    with engine.lock:
        return _load()


@cache
def _load() -> Run:
    pool = aligned_empty((3 + THREAD_LIMIT, 16), INT64)
    pool.fill(0)
    if sys.platform == "win32":
        clock = ctypes.CDLL("ucrtbase")._timespec64_get
    else:
        clock = ctypes.CDLL(None).timespec_get
        # A child has none of the workers, so it starts over.
        os.register_at_fork(after_in_child=lambda: pool.fill(0))
    functions = {name: ctypes.pythonapi[name] for name in _PYTHON_FUNCTIONS} | {"timespec_get": clock}
    imports = {
        name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()
    }
    target = current_target()
    library = engine.load_module(
        source(target), target, ["run"], imports | {"pool": address_of(pool), "None": id(None)}
    )
    definition = _MethodDefinition(b"run", library.addresses["run"], _METH_FASTCALL, None)
    # Workers use the code and the pool until the process ends, so these are never freed.
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))((library, pool, definition))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
        ("PyCFunction_NewEx", ctypes.pythonapi)
    )
    run: Run = make(ctypes.addressof(definition), None, None)
    return run
