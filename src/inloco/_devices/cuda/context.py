"""Calling the driver: its errors, a GPU's primary context, and the order of streams."""

import os
import threading
from collections import deque
from typing import Any

from cuda.bindings import driver

from inloco._base.errors import DeviceError

# The legacy default stream, on which PyTorch and CuPy work unless told otherwise. DLPack also calls it 1.
QUEUE_NUMBER = int(driver.CU_STREAM_LEGACY)
QUEUE = driver.CUstream(QUEUE_NUMBER)
# Resources that need an idle GPU to be freed are gathered, so that one wait serves many.
_IDLE_BYTES, _IDLE_COUNT = 256 << 20, 256
FORKED = "CUDA cannot be used in a process forked from one that used it; start the process by 'spawn'"

_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


def watch_for_forks() -> None:
    """To be called once the driver has started."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)


def refuse_if_forked() -> None:
    if _is_forked:
        raise DeviceError(FORKED)


def failure(function: Any, status: Any) -> DeviceError:
    unknown, text = driver.cuGetErrorString(status)
    reason = "" if unknown else f" ({text.decode(errors='replace')})"
    return DeviceError(f"CUDA's {function.__name__} failed with {status.name}{reason}")


def call(function: Any, *arguments: Any) -> Any:
    """The function's result, if it has one besides its status."""
    results = function(*arguments)
    if results[0]:
        raise failure(function, results[0])
    return results[-1]


class Context:
    """Inside `with`, it is the thread's current context; afterwards the caller's is again.

    Finalisers run at any moment: in a forked child, at exit, or while another library captures a graph. So
    they never call the driver, and only leave a note here for the next call that makes something.
    """

    def __init__(self, gpu: Any) -> None:
        # Never released: other libraries share it, and it ends with the process.
        self._handle = call(driver.cuDevicePrimaryCtxRetain, gpu)
        # Each is a function of the driver and its arguments.
        self.discarded: deque[tuple[Any, ...]] = deque()
        # The same after a number of bytes, for what the GPU may still be using outside the queue's order.
        self.discarded_busy: deque[tuple[Any, ...]] = deque()
        self._waiting: list[list[Any]] = []
        self._waiting_bytes = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        refuse_if_forked()
        call(driver.cuCtxPushCurrent, self._handle)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def collect(self, everything: bool = False) -> None:
        """Frees what finalisers have left. The context must be current."""
        if not (everything or self.discarded or self.discarded_busy):
            return
        with self._lock:
            while self.discarded_busy:
                size, *release = self.discarded_busy.popleft()
                self._waiting.append(release)
                self._waiting_bytes += size
            # A graph goes before the modules that it names.
            while self.discarded:
                call(*self.discarded.popleft())
            if self._waiting and (
                everything or self._waiting_bytes >= _IDLE_BYTES or len(self._waiting) >= _IDLE_COUNT
            ):
                call(driver.cuCtxSynchronize)
                self._waiting_bytes = 0
                while self._waiting:
                    call(*self._waiting.pop())

    def order(self, first: int, second: int) -> None:
        """Makes later work on the stream `second` wait for what `first` holds now."""
        with self:
            event = call(driver.cuEventCreate, int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                call(driver.cuEventRecord, event, driver.CUstream(first))
                call(driver.cuStreamWaitEvent, driver.CUstream(second), event, 0)
            finally:
                driver.cuEventDestroy(event)

    def finish(self) -> None:
        with self:
            call(driver.cuStreamSynchronize, QUEUE)

    def finish_all_streams(self) -> None:
        with self:
            call(driver.cuCtxSynchronize)
