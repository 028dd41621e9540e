"""Starting the driver, and its GPUs as devices."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from cuda.bindings import driver

from inloco._artifact.source import Source
from inloco._base.dtypes import Array
from inloco._base.errors import DeviceError
from inloco._base.recent import Recent
from inloco._devices.cuda import compiling, launching, lenders
from inloco._devices.cuda.arrays import CudaArray, unwrapped
from inloco._devices.cuda.context import FORKED, Context, call, failure, refuse_if_forked, watch_for_forks
from inloco._devices.cuda.pool import Pool
from inloco._devices.cuda.staging import Uploader
from inloco._devices.device import KEPT_KERNELS, Command, Device, DeviceArray, Memory

# A cubin needs a driver of its own major version or later.
_LEAST_VERSION, _DRIVER = 13_000, "NVIDIA's driver, release 580 or newer"
_NAME_BYTES = 256

_devices: dict[int, Device] = {}
_lock = threading.Lock()


@cache
def _count() -> int:
    statuses = driver.CUresult
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        status = statuses.CUDA_ERROR_STUB_LIBRARY
    if status == statuses.CUDA_ERROR_STUB_LIBRARY:
        raise DeviceError(f"CUDA needs {_DRIVER}, and none is installed")
    if status and status != statuses.CUDA_ERROR_NO_DEVICE:
        # It is "not initialised" if another library started it before a fork.
        advice = FORKED if status == statuses.CUDA_ERROR_NOT_INITIALIZED else f"CUDA needs {_DRIVER}"
        raise DeviceError(f"{failure(driver.cuInit, status)}. {advice}")
    count: int = 0 if status else call(driver.cuDeviceGetCount)
    if not count:
        raise DeviceError("NVIDIA's driver finds no GPU; CUDA_VISIBLE_DEVICES may be hiding it")
    if (version := call(driver.cuDriverGetVersion)) < _LEAST_VERSION:
        major, minor = divmod(version // 10, 100)
        raise DeviceError(f"CUDA needs {_DRIVER}, but the one installed is for CUDA {major}.{minor}")
    watch_for_forks()
    return count


def descriptions() -> list[tuple[str, int]]:
    refuse_if_forked()
    gpus = [call(driver.cuDeviceGet, number) for number in range(_count())]
    # The bindings return the whole buffer, whatever follows the name's end.
    names = [call(driver.cuDeviceGetName, _NAME_BYTES, gpu).partition(b"\0")[0] for gpu in gpus]
    sizes = [call(driver.cuDeviceTotalMem, gpu) for gpu in gpus]
    return [(name.decode(errors="replace"), size) for name, size in zip(names, sizes, strict=True)]


def device(number: int) -> Device:
    refuse_if_forked()
    with _lock:
        if number not in _devices:
            if not 0 <= number < _count():
                raise DeviceError(f"there is no cuda:{number}; the last is cuda:{_count() - 1}")
            _devices[number] = _Gpu(number)
        return _devices[number]


def adopt(value: Any) -> DeviceArray:
    return unwrapped(value) if isinstance(value, CudaArray) else lenders.adopt(value, device)


class _Gpu(Device):
    def __init__(self, number: int) -> None:
        self.name, self._number = f"cuda:{number}", number
        gpu, attributes = call(driver.cuDeviceGet, number), driver.CUdevice_attribute
        major, minor, has_pools = (
            call(driver.cuDeviceGetAttribute, each, gpu)
            for each in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                attributes.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
            )
        )
        self._architecture = 10 * major + minor
        compiling.require_support(self._architecture)
        if not has_pools:
            raise DeviceError(f"{self.name} lacks CUDA's stream-ordered allocator, which inloco needs")
        self._context = Context(gpu)
        self._pool = Pool(self._context, number, call(driver.cuDeviceTotalMem, gpu))
        self._uploader = Uploader(self._context)
        self._kernels: Recent[launching.Kernel] = Recent(KEPT_KERNELS)

    def allocate(self, size: int) -> Memory:
        return self._pool.allocate(self, size)

    def release(self) -> None:
        self._pool.trim()

    def upload(self, memory: Memory, offset: int, source: Array) -> None:
        self._uploader.upload(memory.handle + offset, source)

    def download(self, memory: Memory, offset: int, target: Array) -> None:
        if not target.nbytes:
            self.finish()
            return
        with self._context:
            call(driver.cuMemcpyDtoH, target, memory.handle + offset, target.nbytes)

    def load(self, source: Source) -> launching.Kernel:
        # Before the lock, which a thread that the fork left behind may hold.
        refuse_if_forked()
        return self._kernels.get(source, lambda: self._load(source))

    def _load(self, source: Source) -> launching.Kernel:
        return launching.Kernel(self._context, source, compiling.cubin(source, self._architecture))

    def launch(self, commands: Iterable[Command]) -> None:
        launching.launch(self._context, commands)

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        return launching.Graph(self._context, commands)

    def finish(self) -> None:
        self._context.finish()

    def borrowing(self, blocks: Sequence[Memory]) -> AbstractContextManager[None]:
        return lenders.Borrowing(self._context, self._number, blocks)

    def export(self, array: DeviceArray) -> CudaArray:
        return CudaArray(array, self._context, self._number)
