"""The instruction sets we generate code for, and the choice among them."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from inloco._base.errors import ArgumentError
from inloco._base.processor import host_processor


@dataclass(frozen=True)
class Machine:
    """What schedules and elementary functions may know about the processor."""

    vector_bytes: int
    registers: int
    # Without it, `fma` is a multiplication and an addition, each rounded.
    has_fma: bool
    has_half_conversion: bool
    # Whether floor, ceil, trunc and rint are instructions.
    has_rounding: bool
    # Element sizes, in bytes, that have masked loads and stores.
    masked_sizes: tuple[int, ...]
    # The instruction that sums four products of bytes: unsigned by signed, the same with a sum of two that
    # saturates in 16 bits, or signed by signed.
    int8_matmul: Literal["mixed", "saturating", "signed"] | None = None
    # A launch that touches this many bytes stores past the caches, which could not keep its result
    # anyway, and so saves reading each line before writing it. None where that does not pay.
    streaming_bytes: int | None = 28 << 20
    # Whether kernels are run by groups of threads. A vector is then what one thread moves in one access.
    is_gpu: bool = False
    # The instruction that moves lanes as data directs: those of a mask to the front, or any by their numbers.
    lane_moves: Literal["compress", "permute"] | None = None
    # The letter by which inline assembly asks for a vector register.
    register_class: str = "v"


AVX512 = Machine(64, 32, True, True, True, (1, 2, 4, 8), "saturating", lane_moves="compress")
AVX2 = Machine(32, 16, True, True, True, (4, 8), "saturating", lane_moves="permute")
SSE2 = Machine(16, 16, False, False, False, ())
NEON = Machine(16, 32, True, True, True, (), None, None, register_class="w")
GPU = Machine(16, 64, True, True, True, (), None, None, is_gpu=True)


@dataclass(frozen=True)
class Target:
    """What code is made for. Its repr tells apart any two whose code differs, so it can key a cache."""

    name: str
    machine: Machine
    triple: str
    # LLVM's names for a processor, and for the features that it has besides.
    processor: str
    features: str = ""
    # If not empty, the code is tuned for the host, which this identifies, and may use all its features.
    host: str = ""


# Every system gets Linux's code, for which we have a linker. Only the native runner meets the system's own
# calling convention. macOS and Windows keep one of ARM's registers for themselves.
_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_ARM_FEATURES = "+neon" if sys.platform == "linux" else "+neon,+reserve-x18"
TARGETS = {
    "avx512": Target("avx512", AVX512, _X86, "x86-64-v4"),
    "avx2": Target("avx2", AVX2, _X86, "x86-64-v3"),
    "baseline": Target("baseline", SSE2, _X86, "x86-64"),
    "neon": Target("neon", NEON, _ARM, "generic", _ARM_FEATURES),
}
# One plan serves every GPU. Each driver compiles the text for its own.
GPU_TARGET = Target("gpu", GPU, "", "")
_AVX2_FEATURES = {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_NEEDED_FEATURES = {
    "avx512": _AVX2_FEATURES | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    "avx2": _AVX2_FEATURES,
    "baseline": {"sse2"},
    "neon": {"neon"},
}
_INT8_MATMUL: dict[str, tuple[str, Literal["mixed", "signed"]]] = {
    "avx512": ("avx512vnni", "mixed"),
    "avx2": ("avxvnni", "mixed"),
    "neon": ("dotprod", "signed"),
}
_LAST_CACHE_SIZE = "/sys/devices/system/cpu/cpu0/cache/index3/size"


def runnable_targets() -> tuple[str, ...]:
    """The targets this processor can run, best first."""
    return tuple(name for name, needed in _NEEDED_FEATURES.items() if needed <= host_processor().features)


def portable_target(name: str) -> Target:
    """The form of a target that runs on every processor that has it, and gives the same bits as their own."""
    if name not in TARGETS:
        raise ArgumentError(f"the target must be one of {', '.join(TARGETS)} (for AArch64), not {name!r}")
    return TARGETS[name]


def portable_host_target() -> Target:
    """The current target, not tuned for this processor, but with its instruction for bytes."""
    current = current_target()
    target = TARGETS[current.name]
    return with_int8_matmul(target) if optional_features(current) else target


def optional_features(target: Target) -> list[str]:
    """Those that it uses beyond what its name requires."""
    return [feature for feature, _ in _INT8_MATMUL.values() if f"+{feature}" in target.features.split(",")]


def needed_features(target: Target) -> list[str]:
    return sorted([*_NEEDED_FEATURES[target.name], *optional_features(target)])


def current_target() -> Target:
    return _host_target(os.environ.get("INLOCO_TARGET", "").strip().lower())


@cache
def _host_target(name: str) -> Target:
    runnable, processor = runnable_targets(), host_processor()
    name = name or runnable[0]
    if name not in runnable:
        raise ArgumentError(f"INLOCO_TARGET is {name!r}, but this processor runs only {', '.join(runnable)}")
    target = TARGETS[name]
    if name == runnable[0]:
        # The real model brings its instruction timings.
        target = replace(target, host=processor.identity)
        if name in _INT8_MATMUL and _INT8_MATMUL[name][0] in processor.features:
            target = with_int8_matmul(target)
    if target.machine.streaming_bytes:
        with suppress(OSError, ValueError), open(_LAST_CACHE_SIZE, "rb", buffering=0) as file:
            # The two kinds of store break even a little below its size, as others use the cache too.
            cache_bytes = int(file.read(32).strip().removesuffix(b"K")) << 10
            target = replace(target, machine=replace(target.machine, streaming_bytes=cache_bytes * 7 // 8))
    return target


def with_int8_matmul(target: Target) -> Target:
    """The target with its optional instruction for exact dot products of bytes."""
    feature, kind = _INT8_MATMUL[target.name]
    features = ",".join(filter(None, (target.features, f"+{feature}")))
    return replace(target, machine=replace(target.machine, int8_matmul=kind), features=features)
