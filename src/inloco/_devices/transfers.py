"""Arrays on their way between the host and a device."""

import math
import weakref
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from inloco._base.dtypes import UINT8, Array, DType, unsigned_like
from inloco._base.memory import reach_of
from inloco._devices.device import Device, DeviceArray, Memory


def packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(size, 1)
    return tuple(strides[::-1])


def empty(device: Device, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
    memory = device.allocate(math.prod(shape) * dtype.itemsize)
    return DeviceArray(memory, 0, shape, packed_strides(shape, dtype.itemsize), dtype)


def _is_dense(array: Array) -> bool:
    """Whether its elements fill a stretch of memory, in any order."""
    covered = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if stride and size > 1:
            if stride != covered:
                return False
            covered *= size
    return True


def travelling_strides(array: Array) -> tuple[int, ...]:
    """Those that a host array has on a device: its own if it is dense. Broadcast axes stay so."""
    if array.flags.forc or _is_dense(array):
        return array.strides
    packed = packed_strides(_distinct(array).shape, array.itemsize)
    return tuple(new if old else 0 for old, new in zip(array.strides, packed, strict=True))


def _distinct(array: Array) -> Array:
    """Its bits, with one entry of each broadcast axis."""
    bits: Array = array if array.dtype.kind == "c" else array.view(unsigned_like(array.dtype))
    return bits[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def _row(array: Array) -> Array | None:
    """The bytes of a dense array, where they lie."""
    if array.flags.c_contiguous:
        return np.asarray(array).reshape(-1).view(UINT8)
    if not _is_dense(array):
        return None
    low, high = reach_of(array)
    forward = _distinct(array)[tuple(slice(None, None, -1 if each < 0 else 1) for each in array.strides)]
    return as_strided(forward, ((high - low) // array.itemsize,), (array.itemsize,)).view(UINT8)


def bytes_of(array: Array) -> Array:
    """The row of bytes that holds the array with its travelling strides."""
    row = _row(array)
    return np.ascontiguousarray(_distinct(array)).reshape(-1).view(UINT8) if row is None else row


def send(device: Device, array: Array) -> DeviceArray:
    row = bytes_of(array)
    placed = DeviceArray(device.allocate(row.size), 0, array.shape, travelling_strides(array), array.dtype)
    device.upload(placed.memory, 0, row)
    return replace(placed, offset=-placed.reach[0])


_mirrors: dict[tuple[Device, int], DeviceArray] = {}


def mirror_of(device: Device, array: Array) -> DeviceArray:
    """The copy of an array that never changes. It stays on the device for as long as the array lives."""
    key = device, id(array)
    if key not in _mirrors:
        mirror = replace(send(device, array), is_writable=False)
        mirror.memory.is_mirror = True
        weakref.finalize(array, _mirrors.pop, key, None).atexit = False
        _mirrors[key] = mirror
    return _mirrors[key]


def receive(memory: Memory, offset: int, array: Array) -> None:
    """Fills the array from such a row, and leaves its gaps alone."""
    row = _row(array)
    if row is not None:
        memory.device.download(memory, offset, row)
        return
    bits = _distinct(array)
    packed = np.empty(bits.shape, bits.dtype)
    memory.device.download(memory, offset, packed.reshape(-1).view(UINT8))
    bits[...] = packed
