"""The instruction sets we generate code for, and the choice among them."""

import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import llvmlite.binding as llvm

from inloco._base.errors import ArgumentError, DeviceError
from inloco._kernel import machine
from inloco._kernel.machine import Machine


@dataclass(frozen=True)
class Target:
    name: str
    machine: Machine
    triple: str
    processor: str
    features: str = ""
    # Whether code must reach its constants at any distance, which takes a 64-bit address for each.
    is_scattered: bool = False


_X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "avx512": Target("avx512", machine.AVX512, _X86, "x86-64-v4"),
    "avx2": Target("avx2", machine.AVX2, _X86, "x86-64-v3"),
    "baseline": Target("baseline", machine.SSE2, _X86, "x86-64"),
    "neon": Target("neon", machine.NEON, "aarch64-unknown-linux-gnu", "generic", "+neon"),
}
_INT8_MATMUL: dict[str, tuple[str, Literal["mixed", "signed"]]] = {
    "avx512": ("avx512vnni", "mixed"),
    "avx2": ("avxvnni", "mixed"),
    "neon": ("dotprod", "signed"),
}
_LAST_CACHE_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")
_AVX2_FEATURES = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


@cache
def runnable_targets() -> tuple[str, ...]:
    """The targets this processor can run, best first."""
    architecture = platform.machine().lower()
    if architecture in ("aarch64", "arm64"):
        return ("neon",)
    if architecture not in ("x86_64", "amd64"):
        raise DeviceError(f"inloco runs on x86-64 and AArch64, and this machine is {architecture}")
    present = llvm.get_host_cpu_features()
    needs = {"avx512": _AVX512_FEATURES, "avx2": _AVX2_FEATURES, "baseline": ()}
    return tuple(name for name, features in needs.items() if all(map(present.get, features)))


def links_in_one_block() -> bool:
    """LLVM's newer linker does, but llvmlite lacks it on Windows.

    The older maps each section by itself, gigabytes apart if large arrays lie between the free pages.
    """
    return sys.platform != "win32"


@cache
def _host_target(name: str) -> Target:
    runnable = runnable_targets()
    name = name or runnable[0]
    if name not in runnable:
        raise ArgumentError(f"INLOCO_TARGET is {name!r}, but this processor runs only {', '.join(runnable)}")
    target = replace(TARGETS[name], is_scattered=not links_in_one_block())
    # Windows gets Linux's code too: in its own format nothing far away can be linked, and large frames
    # call a library. Only the native runner meets its calling convention.
    if sys.platform != "win32" or name == "neon":
        target = replace(target, triple=llvm.get_process_triple())
    if name == runnable[0] and name in _INT8_MATMUL and _has_feature(_INT8_MATMUL[name][0]):
        target = with_int8_matmul(target)
    if name == "neon":
        return target
    with suppress(OSError, ValueError):
        # The two kinds of store break even a little below its size, as others use the cache too.
        cache_bytes = int(_LAST_CACHE_SIZE.read_text().strip().removesuffix("K")) << 10
        target = replace(target, machine=replace(target.machine, streaming_bytes=cache_bytes * 7 // 8))
    if name != runnable[0]:
        return target
    # The real model brings its instruction timings.
    return replace(
        target, processor=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten()
    )


def _has_feature(name: str) -> bool:
    try:
        return bool(llvm.get_host_cpu_features().get(name))
    except RuntimeError:
        # LLVM cannot list them on every ARM system.
        return False


def with_int8_matmul(target: Target) -> Target:
    """The target with its optional instruction for exact dot products of bytes."""
    feature, kind = _INT8_MATMUL[target.name]
    features = ",".join(filter(None, (target.features, f"+{feature}")))
    return replace(target, machine=replace(target.machine, int8_matmul=kind), features=features)


def current_target() -> Target:
    return _host_target(os.environ.get("INLOCO_TARGET", "").strip().lower())
