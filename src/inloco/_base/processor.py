"""Which processor this is and what it can do, found without loading LLVM."""

import ctypes
import os
import sys
from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

from inloco._base.errors import DeviceError
from inloco._base.executable_memory import ExecutableMemory

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x8000_0001
# By LLVM's name: the leaf, subleaf, register and bit that `cpuid` reports it in.
_FEATURE_BITS = {
    "sse2": (1, 0, _EDX, 26),
    "fma": (1, 0, _ECX, 12),
    "movbe": (1, 0, _ECX, 22),
    "xsave": (1, 0, _ECX, 27),
    "f16c": (1, 0, _ECX, 29),
    "bmi": (7, 0, _EBX, 3),
    "avx2": (7, 0, _EBX, 5),
    "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512cd": (7, 0, _EBX, 28),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "avxvnni": (7, 1, _EAX, 4),
    "lzcnt": (_EXTENDED, 0, _ECX, 5),
}
# The registers that the system must preserve, as `xgetbv` lists them. macOS adds AVX-512's on first use.
_STATES = {"avx2": 0x06, "avx512f": 0xE6}
_NEEDED_STATE = _STATES | {"avx512f": 0x06} if sys.platform == "darwin" else _STATES

Query = Callable[[int, int], list[int]]


class Processor(NamedTuple):
    # Those that the choice of a target depends on, by LLVM's names.
    features: frozenset[str]
    # The maker, the model and all the features. Empty where code is not tuned for a model.
    identity: str


def probes(system: str) -> dict[str, bytes]:
    """The code of two functions of a pointer to four words.

    They load eax and ecx from it, run their instruction, and store eax, ebx, ecx and edx there.
    """
    before = (
        "53"  # push rbx
        + ("4989c8" if system == "win32" else "4989f8")  # mov r8, the first argument
        + "418b00 418b4808"  # mov eax, [r8]; mov ecx, [r8 + 8]
    )
    after = (
        "418900 41895804 41894808 4189500c"  # mov [r8], eax; and so on to mov [r8 + 12], edx
        "5b c3"  # pop rbx; ret
    )
    return {
        name: bytes.fromhex(before + code + after) for name, code in (("cpuid", "0fa2"), ("xgetbv", "0f01d0"))
    }


def tests(features: Collection[str]) -> list[tuple[str, str, int, int, int, int]]:
    """For Linux on x86: each feature with a probe, its eax and ecx, a register, and the bits to find there.

    No probe comes before those that show that the processor can answer it.
    """
    states = [(name, "xgetbv", 0, 0, _EAX, bits) for name, bits in _STATES.items() if name in features]
    wanted = {*features, "xsave"} if states else features
    return [
        (name, "cpuid", leaf, subleaf, register, 1 << bit)
        for name, (leaf, subleaf, register, bit) in _FEATURE_BITS.items()
        if name in wanted
    ] + states


@cache
def host_processor() -> Processor:
    architecture = _architecture()
    if architecture in ("aarch64", "arm64"):
        from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

        return Processor(frozenset(["neon", "dotprod"] if __cpu_features__["ASIMDDP"] else ["neon"]), "")
    if architecture not in ("x86_64", "amd64"):
        raise DeviceError(f"inloco runs on x86-64 and AArch64, and this machine is {architecture}")
    cpuid, xgetbv = probes(sys.platform).values()
    memory = ExecutableMemory(cpuid + xgetbv)
    return x86_processor(_query(memory.address), _query(memory.address + len(cpuid)))


def _architecture() -> str:
    if sys.maxsize < 1 << 32:
        return "a 32-bit one"
    if sys.platform == "win32":
        # That of Python, which an ARM processor may be emulating.
        return "arm64" if "ARM64" in sys.version else "amd64"
    return os.uname().machine.lower()


def _query(address: int) -> Query:
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)

    def query(eax: int, ecx: int) -> list[int]:
        registers = (ctypes.c_uint32 * 4)(eax, 0, ecx, 0)
        function(registers)
        return list(registers)

    return query


def x86_processor(cpuid: Query, xgetbv: Query) -> Processor:
    last_leaf, *maker = cpuid(0, 0)
    leaves = {
        (leaf, subleaf): cpuid(leaf, subleaf) if leaf <= last_leaf or leaf == _EXTENDED else [0] * 4
        for leaf, subleaf in ((1, 0), (7, 0), (7, 1), (_EXTENDED, 0))
    }
    # This one holds the number of the core that answered.
    leaves[1, 0][_EBX] = 0
    features = {
        name
        for name, (leaf, subleaf, register, bit) in _FEATURE_BITS.items()
        if leaves[leaf, subleaf][register] >> bit & 1
    }
    state = xgetbv(0, 0)[_EAX] if "xsave" in features else 0
    features -= {name for name, needed in _NEEDED_STATE.items() if state & needed != needed}
    words = [*maker, state, *(word for registers in leaves.values() for word in registers)]
    return Processor(frozenset(features), ".".join(f"{word:x}" for word in words))
