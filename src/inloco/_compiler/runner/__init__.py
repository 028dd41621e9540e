"""The native runner, which every artifact for a processor carries, and every export for C."""

import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from string import Template

from inloco._artifact.checks import STATUS_WORDS
from inloco._artifact.image import Image
from inloco._artifact.instructions import (
    BRIEF_WORK,
    HEAD_WORDS,
    WORK_PER_THREAD,
    Base,
    Header,
    Opcode,
    Outcome,
)
from inloco._base.target import Target
from inloco._llvm import engine

_FILES = ("pool.ll", "interpreter.ll", "parallel.ll", "nest.ll")
_EXPORTS = ("python_set_sizes", "python_run", "python_is_interrupted")
_SETTINGS = {
    # Longer than the gap between two calls from a Python loop; waking a sleeper takes about 50 µs.
    "spin_nanoseconds": 300_000,
    # How often a loop looks for Ctrl-C. Taking the GIL for that may cost 5 ms.
    "signal_nanoseconds": 200_000_000,
    # Enough that a thread which falls behind leaves little for the others to wait on.
    "tasks_per_thread": 16,
    "work_per_thread": WORK_PER_THREAD,
    "brief_work": BRIEF_WORK,
    "status_words": STATUS_WORDS,
    "head_words": HEAD_WORDS,
    # NumPy's ABI puts an array's data pointer right after the object's header, which ends with its type.
    "data_offset": object.__basicsize__,
}


def numbers_of(groups: Iterable[type]) -> dict[str, object]:
    return {f"{group.__name__}_{name}": value for group in groups for name, value in vars(group).items()}


def source(target: Target) -> str:
    """For Python."""
    system = "win64cc" if sys.platform == "win32" and target.name != "neon" else "ccc"
    return source_with([Path(__file__).with_name("python.ll")], target, {"system": system})


def source_with(files: Iterable[Path], target: Target, settings: Mapping[str, object]) -> str:
    """The `files` hold the host's own functions. The setting `system` is its calling convention."""
    is_arm = target.name == "neon"
    text = "\n".join(each.read_text("utf-8") for each in (*map(Path(__file__).with_name, _FILES), *files))
    return Template(text).substitute(
        {**_SETTINGS, **numbers_of((Base, Header, Opcode, Outcome)), **settings},
        pause_declaration="declare void @llvm.aarch64.hint(i32)"
        if is_arm
        else "declare void @llvm.x86.sse2.pause()",
        pause="call void @llvm.aarch64.hint(i32 1)" if is_arm else "call void @llvm.x86.sse2.pause()",
    )


@cache
def runner_image(target: Target) -> Image:
    return engine.image_of(source(target), target, _EXPORTS, optimises=False)
