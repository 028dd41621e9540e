"""Compiling LLVM text to images of machine code."""

import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from inloco._artifact import cache as disk_cache
from inloco._artifact.encoding import dumps, loads
from inloco._artifact.image import KERNEL_ENTRY, Image
from inloco._base import counters
from inloco._base.target import Target
from inloco._kernel.ir import Kernel
from inloco._llvm.linker import link
from inloco._llvm.passes import optimise
from inloco._llvm.render import render

# Held around every use of LLVM, and across a fork so that no child inherits a half-done compile.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_live_kernels: "weakref.WeakValueDictionary[str, Image]" = weakref.WeakValueDictionary()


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
