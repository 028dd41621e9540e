"""Compiling LLVM text and loading the result."""

import os
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm

from inloco._artifact import cache as disk_cache
from inloco._artifact.encoding import dumps, loads
from inloco._artifact.image import KERNEL_ENTRY, Image
from inloco._base import counters
from inloco._base.errors import DeviceError
from inloco._base.target import Target
from inloco._kernel.ir import Kernel
from inloco._llvm.linker import link
from inloco._llvm.passes import optimise
from inloco._llvm.render import render

# Held around every use of LLVM, and across a fork so that no child inherits a half-done compile.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

# A linker session keeps 8 KB for each library it has ever held, so we move on to a new one now and
# then. An old one goes with its last library.
_LIBRARIES_PER_SESSION = 32
_library_numbers = count()
_live_kernels: "weakref.WeakValueDictionary[str, Image]" = weakref.WeakValueDictionary()
# Code whose owner has died. The garbage collector may strike inside LLVM's lock, so it only queues.
_unused: list[Any] = []


class Library:
    """Loaded code, which stays mapped for as long as this object lives."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        with lock:
            while _unused:
                tracker, session = _unused.pop()
                tracker.close()
            # The linker sees only `imports`, so any other undefined symbol is an error here, not a crash.
            linker = llvm.JITLibraryBuilder().add_object_img(code)
            for name, address in imports.items():
                linker.import_symbol(name, address)
            for name in exports:
                linker.export_symbol(name)
            number = next(_library_numbers)
            session = _session(number // _LIBRARIES_PER_SESSION)
            tracker = linker.link(session, f"inloco{number}")
        self.addresses: dict[str, int] = {name: tracker[name] for name in exports}
        weakref.finalize(self, _unused.append, (tracker, session)).atexit = False


@lru_cache(maxsize=1)
def _session(generation: int) -> Any:
    _initialise(llvm.get_process_triple())
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise DeviceError(
            f"this system forbids executable memory, which inloco needs to run its kernels ({error.strerror})"
        ) from None
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32", suppress_errors=True)


@cache
def _initialise(triple: str) -> None:
    # Setting up the other processors' back ends would bring 10 MB of their code into memory.
    if triple.partition("-")[0] == llvm.get_process_triple().partition("-")[0]:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


@cache
def _target_machine(target: Target, optimises: bool) -> Any:
    _initialise(target.triple)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=llvm.get_host_cpu_name() if target.host else target.processor,
        features=llvm.get_host_cpu_features().flatten() if target.host else target.features,
        opt=2 * optimises,
        reloc="pic",
        codemodel="small",
    )


@contextmanager
def _prepared(text: str, target: Target, optimises: bool) -> Iterator[tuple[Any, Any]]:
    """The module after LLVM's passes, and the machine that emits it."""
    with lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _target_machine(target, optimises)
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        optimise(module, machine, int(optimises))
        yield module, machine


def object_code(text: str, target: Target, optimises: bool = True) -> bytes:
    with _prepared(text, target, optimises) as (module, machine):
        return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    with _prepared(text, target, True) as (module, machine):
        return str(machine.emit_assembly(module))


def _cached_image(text: str, target: Target, exports: Sequence[str], optimises: bool) -> tuple[Image, bool]:
    """The image, and whether it came from disk."""
    key = disk_cache.key_of(text, target, tuple(exports), optimises)
    if (data := disk_cache.read(key)) is not None:
        return loads(data), True
    image = link(object_code(text, target, optimises), exports)
    disk_cache.write(key, dumps(image))
    return image, False


def image_of(text: str, target: Target, exports: Sequence[str], optimises: bool = True) -> Image:
    """A module that imports nothing, as machine code: from disk, else newly compiled.

    Unoptimised, control code takes a seventh of the time to compile, and costs a call some nanoseconds.
    """
    return _cached_image(text, target, exports, optimises)[0]


def load_module(text: str, target: Target, exports: Sequence[str], imports: Mapping[str, int]) -> Library:
    key = disk_cache.key_of(text, target)
    if (code := disk_cache.read(key)) is None:
        disk_cache.write(key, code := object_code(text, target, optimises=False))
    return Library(code, exports, imports)


def kernel_image(kernel: Kernel, target: Target) -> Image:
    """The kernel's code: from memory, else from disk, else newly compiled."""
    text = render(kernel)
    key = disk_cache.key_of(text, target)
    with lock:
        image = _live_kernels.get(key)
        if image is None:
            image, from_disk = _cached_image(text, target, [KERNEL_ENTRY], True)
            counters.count("kernels_from_disk" if from_disk else "kernels_compiled")
            _live_kernels[key] = image
        return image
