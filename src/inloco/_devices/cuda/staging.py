"""Copies to a GPU. Small ones go through pinned memory, so that they need not wait for the queue."""

import ctypes
import threading

from cuda.bindings import driver

from inloco._base.dtypes import Array
from inloco._devices.cuda.context import QUEUE, Context, call

_RING_BYTES, _MOST_STAGED_BYTES, _ALIGNMENT = 1 << 20, 1 << 16, 64


class Uploader:
    def __init__(self, context: Context) -> None:
        self._context, self._lock, self._used = context, threading.Lock(), 0
        with context:
            self._address = int(call(driver.cuMemAllocHost, _RING_BYTES))
        self._ring = memoryview((ctypes.c_char * _RING_BYTES).from_address(self._address)).cast("B")

    def upload(self, target: int, source: Array) -> None:
        size = source.nbytes
        if size > _MOST_STAGED_BYTES:
            # The asynchronous copy could read the caller's memory after it returns.
            with self._context:
                call(driver.cuMemcpyHtoD, target, source, size)
        elif size:
            with self._context, self._lock:
                if self._used + size > _RING_BYTES:
                    self._context.finish()
                    self._used = 0
                start, self._used = self._used, self._used + size + -size % _ALIGNMENT
                self._ring[start : start + size] = source.tobytes()
                call(driver.cuMemcpyHtoDAsync, target, self._address + start, size, QUEUE)
