"""Kernels to machine code with NVRTC, which needs no driver."""

from functools import cache
from typing import Any

from cuda.bindings import nvrtc

from inloco._artifact import cache as disk_cache
from inloco._artifact.dialects import cuda_text
from inloco._artifact.source import Source
from inloco._base import counters
from inloco._base.errors import DeviceError

# Each operation rounds as IEEE 754 says. NVRTC's own cache would start the driver, and double ours.
_OPTIONS = ("--fmad=false", "--prec-div=true", "--prec-sqrt=true", "--ftz=false", "--no-cache")


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def _version() -> tuple[int, int]:
    try:
        major, minor = _call(nvrtc.nvrtcVersion)
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"CUDA needs NVRTC, which `pip install 'inloco[cuda]'` adds ({reason})") from None
    return major, minor


def require_support(architecture: int) -> None:
    major, minor = _version()
    supported = _call(nvrtc.nvrtcGetSupportedArchs)
    if architecture not in supported:
        advice = (
            f"the oldest that it supports is {min(supported) / 10}"
            if architecture < min(supported)
            else "try `pip install --upgrade nvidia-cuda-nvrtc`"
        )
        raise DeviceError(
            f"NVRTC {major}.{minor} cannot compile for compute capability {architecture / 10}; {advice}"
        )


def cubin(source: Source, architecture: int) -> bytes:
    """From disk, or newly compiled. `architecture` is 90 for compute capability 9.0."""
    text, options = cuda_text(source), (f"--gpu-architecture=sm_{architecture}", *_OPTIONS)
    key = disk_cache.key_of("NVRTC", _version(), options, text)
    code = disk_cache.read(key)
    if code is not None:
        counters.count("kernels_from_disk")
        return code
    code = _compile(text, options)
    counters.count("kernels_compiled")
    disk_cache.write(key, code)
    return code


def _compile(text: str, options: tuple[str, ...]) -> bytes:
    program = _call(nvrtc.nvrtcCreateProgram, text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            reason = log.rstrip(b"\0\n").decode(errors="replace")
            raise DeviceError(f"NVRTC could not compile a kernel ({status.name}): {reason}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_call(get_size, program))
    _call(get, program, buffer)
    return bytes(buffer)
