"""Running LLVM's passes, and freeing what llvmlite forgets each time."""

import ctypes
import sys
from contextlib import ExitStack
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from inloco._llvm import calls

# These take a quarter of the time of -O1. They leave loops as they are, which slows a general kernel.
_FEW_PASSES = (
    "SROA",
    "InstCombine",
    "SCCP",
    "SimplifyCFG",
    "Reassociate",
    "InstCombine",
    "SimplifyCFG",
    "ADCE",
)

# These give each pass builder 1.5 KB of `PassInstrumentationCallbacks`, and never free them. A release that
# does would free them twice, so only those that have been measured are listed.
_LEAKING_RELEASES = ("0.45.0", "0.45.1", "0.46.0", "0.47.0", "0.48.0", "0.49.0", "0.50.0")
_WORD_BYTES = 8
# Well inside a builder, which has over 2,000.
_SEARCHED_BYTES = 512
# A builder's lists follow one another, each with room for two functions.
_LIST_BYTES = 80
# C++'s `operator new` and `operator delete`.
_NEW, _DELETE = "_Znwm", "_ZdlPv"


def optimise(module: int, machine: Any, level: int, has_few_passes: bool) -> None:
    offset = _callbacks_offset(machine)
    # A builder cannot be used again, since a run leaves callbacks to dead objects in it.
    builder = calls.create_builder(machine, _options(level))
    pipeline = calls.create_pipeline() if has_few_passes else calls.standard_pipeline(builder, level, 0)
    for name in _FEW_PASSES if has_few_passes else ():
        calls.adder_of(name)(pipeline)
    calls.run_pipeline(pipeline, module, builder)
    calls.dispose_pipeline(pipeline)
    callbacks = offset and _word(builder + offset)
    calls.dispose_builder(builder)
    if callbacks:
        calls.library[_DELETE](ctypes.c_void_p(callbacks))


@cache
def _options(level: int) -> Any:
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    # Schedules have made these choices already, except for the loops of a nest.
    options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = level > 1
    options.slp_vectorization = False
    return options


def _has_own_allocator() -> bool:
    """False if the process replaces `new`, since llvmlite may then be bound to either allocator."""
    own, shared = (getattr(each, _NEW, None) for each in (calls.library, ctypes.pythonapi))
    return own is not None and (shared is None or _address(shared) == _address(own))


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _is_small_vector(address: int) -> bool:
    """One of LLVM's starts with a pointer to its own storage, which follows its size and capacity."""
    return _word(address) == address + 2 * _WORD_BYTES


@cache
def _callbacks_offset(machine: Any) -> int | None:
    """Where a builder holds the pointer. No function gives it, and the layout differs between builds.

    It is one of the two pointers before the builder's first list, and leads to lists. Asking for a row
    of lists in several builders rules out a likeness in uninitialised memory.
    """
    if sys.platform != "linux" or llvmlite.__version__ not in _LEAKING_RELEASES or not _has_own_allocator():
        return None
    with llvm.create_pipeline_tuning_options() as options, ExitStack() as stack:
        made = (stack.enter_context(llvm.create_pass_builder(machine, options)) for _ in range(4))
        builders = [_address(each._ptr) for each in made]
        for start in range(2 * _WORD_BYTES, _SEARCHED_BYTES, _WORD_BYTES):
            if all(_is_small_vector(each + start + at * _LIST_BYTES) for each in builders for at in range(4)):
                for offset in (start - _WORD_BYTES, start - 2 * _WORD_BYTES):
                    pointers = {_word(each + offset) for each in builders}
                    if len(pointers) == len(builders) and all(map(_is_small_vector, pointers)):
                        return offset
                break
    return None


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0
