"""The OpenCL driver, through pyopencl."""

from __future__ import annotations

import os
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

from inloco._artifact.dialects import opencl_text
from inloco._artifact.source import ENTRY, Source
from inloco._base import counters, dtypes
from inloco._base.dtypes import Array
from inloco._base.errors import DeviceError, ShapeError
from inloco._base.recent import Recent
from inloco._devices.device import KEPT_KERNELS, Command, Device, DeviceArray, Memory

_WORD_BYTES = 8
# Up to here an upload goes from a copy, so that it need not wait for the queue.
_COPIED_BYTES = 1 << 16
# The host gets no further ahead than this many such uploads.
_COPIES = 64
# Buffers have no addresses. Each gets a range of its own, beyond those of any pointer.
_ADDRESS_BITS = 64

_lock = threading.Lock()
_devices: weakref.WeakValueDictionary[tuple[int, int], OpenCLDevice] = weakref.WeakValueDictionary()


@cache
def _pyopencl() -> tuple[Any, int]:
    """The module, and the process that first used it."""
    try:
        import pyopencl.array
    except ImportError as error:
        raise DeviceError(
            f"OpenCL needs pyopencl, which cannot be imported ({error}); run: pip install 'inloco[opencl]'"
        ) from None
    return pyopencl, os.getpid()


class _Driver:
    """Gives pyopencl, and turns its errors into ours."""

    def __enter__(self) -> Any:
        cl, process = _pyopencl()
        if process != os.getpid():
            # The driver's threads do not exist here, so any wait would be for ever.
            raise DeviceError(
                "OpenCL cannot be used in a forked child; start processes with the 'spawn' method"
            )
        return cl

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, _pyopencl()[0].MemoryError):
            raise ShapeError(f"there is not enough memory on the OpenCL device: {error}") from None
        if isinstance(error, _pyopencl()[0].Error):
            raise DeviceError(f"the OpenCL driver failed: {error}") from None


_driver = _Driver()


@cache
def _hardware() -> list[Any]:
    """The devices of all platforms, GPUs first."""
    with _driver as cl:
        try:
            platforms = cl.get_platforms()
        except cl.LogicError:
            platforms = []
        found = [each for platform in platforms for each in platform.get_devices()]
        if not found:
            raise DeviceError(
                "no OpenCL driver offers a device; install the one from your GPU's maker, "
                "or PoCL (Debian's pocl-opencl-icd) to run on the processor"
            )
        return sorted(found, key=lambda each: not each.type & cl.device_type.GPU)


def descriptions() -> list[tuple[str, int]]:
    with _driver:
        return [(each.name.strip(), each.global_mem_size) for each in _hardware()]


@cache
def _own_device(number: int) -> OpenCLDevice:
    with _driver as cl:
        if number >= len(_hardware()):
            raise DeviceError(f"there is no device 'opencl:{number}'; `inloco devices` lists what there is")
        return _device_in(cl.Context([_hardware()[number]]), _hardware()[number])


def device(number: int) -> Device:
    with _driver, _lock:
        return _own_device(number)


def _device_in(context: Any, hardware: Any) -> OpenCLDevice:
    key = context.int_ptr, hardware.int_ptr
    return _devices.get(key) or _devices.setdefault(key, OpenCLDevice(context, hardware))


@lru_cache(maxsize=8)
def _owner(context: Any, queue: Any) -> OpenCLDevice:
    with _lock:
        return _device_in(context, context.devices[0] if queue is None else queue.device)


def adopt(value: Any) -> DeviceArray:
    """One of pyopencl's arrays, where it lies."""
    with _driver as cl:
        owner = _owner(value.context, value.queue)
        dtype, buffer, offset = dtypes.as_dtype(value.dtype), value.base_data, int(value.offset)
        shape, strides = tuple(map(int, value.shape)), tuple(map(int, value.strides))
        if 0 in shape:
            return DeviceArray(owner.allocate(0), 0, shape, strides, dtype)
        if not isinstance(buffer, cl.MemoryObjectHolder):
            raise DeviceError("it lies in shared virtual memory; inloco takes arrays that lie in buffers")
        if buffer.context != owner.context:
            raise DeviceError("its buffer and its queue belong to different contexts")
        flags = buffer.flags
        if flags & cl.mem_flags.WRITE_ONLY:
            raise DeviceError("its buffer is write-only; make it with mem_flags.READ_WRITE")
        is_writable = not flags & cl.mem_flags.READ_ONLY
        # Overlap can be seen, and is allowed by OpenCL, only through the whole buffer.
        if (whole := buffer.associated_memobject) is not None:
            buffer, offset = whole, offset + buffer.offset
        memory = Memory(owner, buffer, buffer.int_ptr << _ADDRESS_BITS, value)
        array = DeviceArray(memory, offset, shape, strides, dtype, is_writable)
        low, high = array.reach
        if offset + low < 0 or offset + high > buffer.size:
            raise ShapeError(f"its shape and strides reach outside its buffer of {buffer.size} bytes")
        return array


@dataclass(eq=False)
class _Kernel:
    function: Any
    group_size: int
    # Whether the words come in a buffer, since they are too many to pass by value.
    is_spilled: bool


class OpenCLDevice(Device):
    """One piece of hardware in one context."""

    def __init__(self, context: Any, hardware: Any) -> None:
        whole = hardware
        while whole not in _hardware():
            whole = whole.parent_device
        self.name = f"opencl:{_hardware().index(whole)}"
        self.context, self._hardware = context, hardware
        self.queue = _pyopencl()[0].CommandQueue(context, hardware)
        self._kernels: Recent[_Kernel] = Recent(KEPT_KERNELS)
        # A kernel object holds its arguments, so threads take turns.
        self._lock = threading.Lock()
        # The latest uploads' events. Each holds its copy, and dropping one waits for it.
        self._uploads: deque[Any] = deque()

    def allocate(self, size: int) -> Memory:
        with _driver as cl:
            if size > (most := self._hardware.max_mem_alloc_size):
                raise ShapeError(
                    f"there is not enough memory on {self.name} for {size} bytes; a buffer can have {most}"
                )
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(size, 1))
            return Memory(self, buffer, buffer.int_ptr << _ADDRESS_BITS)

    def release(self) -> None:
        """Nothing is kept: pyopencl's views share a buffer, so only the driver knows when it is free."""

    def upload(self, memory: Memory, offset: int, source: Array) -> None:
        with _driver as cl:
            if source.size > _COPIED_BYTES:
                cl.enqueue_copy(self.queue, memory.handle, source, dst_offset=offset)
            elif source.size:
                event = cl.enqueue_copy(
                    self.queue, memory.handle, source.copy(), dst_offset=offset, is_blocking=False
                )
                with self._lock:
                    self._uploads.append(event)
                    oldest = self._uploads.popleft() if len(self._uploads) > _COPIES else None
                if oldest is not None:
                    oldest.wait()

    def download(self, memory: Memory, offset: int, target: Array) -> None:
        with _driver as cl:
            if target.size:
                cl.enqueue_copy(self.queue, target, memory.handle, src_offset=offset)

    def load(self, source: Source) -> _Kernel:
        with _driver:
            return self._kernels.get(source, lambda: self._build(source))

    def _build(self, source: Source) -> _Kernel:
        cl, hardware = _pyopencl()[0], self._hardware
        if source.needs_float64 and not hardware.double_fp_config:
            raise DeviceError(
                f"this needs float64, which {self.name} ({hardware.name.strip()}) lacks; "
                "use float32, or another device"
            )
        words = sum(source.is_memory) + max(1, len(source.is_memory))
        is_spilled = words * _WORD_BYTES > hardware.max_parameter_size
        # Warnings about generated text are of no use to its users.
        options = ["-w"]
        if hardware.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        program = cl.Program(self.context, opencl_text(source, is_spilled)).build(
            options, [self.queue.device]
        )
        counters.count("kernels_compiled")
        return _Kernel(cl.Kernel(program, ENTRY), source.group_size, is_spilled)

    def launch(self, commands: Iterable[Command]) -> None:
        self._enqueue(map(self._packed, commands))

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        with _driver:
            return partial(self._enqueue, list(map(self._packed, commands)))

    def _packed(self, command: Command) -> tuple[_Kernel, int, list[Any]]:
        """With the arguments as the kernel takes them."""
        kernel, groups, arguments = command
        values = [each[0].handle for each in arguments if isinstance(each, tuple)]
        words = [each[1] if isinstance(each, tuple) else each for each in arguments] or [0]
        values.append(struct.pack(f"{len(words)}q", *words))
        if kernel.is_spilled:
            cl = _pyopencl()[0]
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            values[-1] = cl.Buffer(self.context, flags, hostbuf=values[-1])
        return kernel, groups, values

    def _enqueue(self, launches: Iterable[tuple[_Kernel, int, list[Any]]]) -> None:
        with _driver as cl:
            for kernel, groups, values in launches:
                with self._lock:
                    for number, value in enumerate(values):
                        kernel.function.set_arg(number, value)
                    cl.enqueue_nd_range_kernel(
                        self.queue, kernel.function, (groups * kernel.group_size,), (kernel.group_size,)
                    )
            self.queue.flush()

    def finish(self) -> None:
        with _driver:
            self.queue.finish()

    @contextmanager
    def borrowing(self, blocks: Sequence[Memory]) -> Iterator[None]:
        lenders = [each.lender for each in blocks if each.lender is not None]
        queues = {each.queue for each in lenders} - {None, self.queue}
        with _driver as cl:
            events = [event for each in lenders for event in each.events]
            for queue in queues:
                events.append(cl.enqueue_marker(queue))
                queue.flush()
            if events:
                cl.enqueue_barrier(self.queue, events)
        try:
            yield
        finally:
            with _driver:
                done = cl.enqueue_marker(self.queue)
                self.queue.flush()
                for queue in queues:
                    cl.enqueue_barrier(queue, [done])
                for each in lenders:
                    each.add_event(done)

    def export(self, array: DeviceArray) -> Any:
        with _driver as cl:
            exported = cl.array.Array(
                self.queue,
                array.shape,
                array.dtype,
                data=array.memory.handle,
                offset=array.offset,
                strides=array.strides,
                events=[cl.enqueue_marker(self.queue)],
            )
            self.queue.flush()
            return exported
