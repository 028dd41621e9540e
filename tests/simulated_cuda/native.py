"""Building the native library, and running a kernel's CUDA text on the processor."""

import ctypes
import hashlib
import re
import subprocess
from ctypes import c_char_p, c_size_t, c_uint, c_void_p
from pathlib import Path

from inloco._artifact.dialects import cuda_text
from inloco._artifact.source import ENTRY

HERE = Path(__file__).parent
COMPILER = [
    "g++",
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-w",
    "-pipe",
    "-U_FORTIFY_SOURCE",
    "-fcf-protection=none",
]
KERNEL_OPTIONS = [
    *("-O1", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"),
    # Every access calls a check in the library; the sanitisers' own run-times are left out.
    *("-fsanitize=kernel-address,alignment", "--param=asan-instrumentation-with-call-threshold=0"),
    *("--param=asan-stack=0", "--param=asan-globals=0", "-nostdlib"),
]
INLINE_PTX = re.compile(r'asm\("([\w.]+) %0, %1;" : "=\w"\((\w+)\) : "\w"\((\w+)\)\)')


def _build(text, output, *options):
    command = [*COMPILER, "-x", "c++", "-", "-o", output, *options]
    ended = subprocess.run(command, input=text, capture_output=True, text=True)
    assert not ended.returncode, ended.stderr


class Library:
    """Once it is loaded, the bindings find it under the driver's name for the rest of the process."""

    def __init__(self, folder, find_function):
        self._folder, path = Path(folder), Path(folder, "libcuda.so.1")
        _build((HERE / "library.cpp").read_text(), path, "-O2", "-Wl,-soname,libcuda.so.1")
        self._library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p, ctypes.c_int)(find_function)
        c_void_p.in_dll(self._library, "find_function").value = ctypes.cast(self._find, c_void_p).value
        self._run = self._library.run_grid
        self._run.argtypes = [c_void_p, c_void_p, c_void_p, c_uint, c_uint, c_void_p, c_size_t]
        self._run.restype = c_char_p

    def compile(self, source):
        arguments = ", ".join(f"{'(char *)' * each}words[{at}]" for at, each in enumerate(source.is_memory))
        text = "\n".join(
            [
                (HERE / "prelude.h").read_text(),
                INLINE_PTX.sub(lambda it: f"{it[2]} = {it[1].replace('.', '_')}({it[3]})", cuda_text(source)),
                'extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];',
                "char *image[] = {__ehdr_start, _end};",
                'extern "C" void start(const long long *words) __attribute__((no_sanitize_address));',
                f'extern "C" __attribute__((noinline)) decltype({ENTRY}) {ENTRY};',
                f"void start(const long long *words) {{ {ENTRY}({arguments}); }}",
            ]
        )
        path = self._folder / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
        if not path.exists():
            _build(text, path, *KERNEL_OPTIONS, "-Wl,-Bsymbolic", "-lm", "-lgcc")
        return ctypes.CDLL(str(path))

    def run(self, kernel, words, blocks, threads, ranges):
        """The first fault, or an empty text. `ranges` has the sorted starts and ends of live memory."""
        image = ctypes.addressof(c_void_p.in_dll(kernel, "image"))
        fault = self._run(kernel.start, image, words, blocks, threads, ranges.ctypes.data, len(ranges))
        return fault.decode()
