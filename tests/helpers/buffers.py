"""Arrays in awkward places: against unreadable pages, strided, reversed and misaligned."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from inloco._dispatch import dispatcher

_libc = None if sys.platform == "win32" else ctypes.CDLL(None)


def _forbid(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(before))
    else:
        assert _libc.mprotect(*page, 0) == 0


def fenced_bytes(size, at_end=True):
    """`size` bytes that end, or start, at a page which may not be touched."""
    page = mmap.PAGESIZE
    inner = -(-max(size, 1) // page) * page
    block = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        _forbid(block.ctypes.data + offset)
    start = page + inner - size if at_end else page
    return block[start : start + size]


def fenced(values, at_end=True):
    array = np.ndarray(values.shape, values.dtype, fenced_bytes(values.nbytes, at_end))
    array[...] = values
    return array


@pytest.fixture
def spoilt_arenas(monkeypatch):
    """Scratch memory holds no zeros, and ends at a fence."""

    def take(_, size):
        arena = fenced_bytes(size)
        arena.fill(0xFE)
        return arena

    monkeypatch.setattr(dispatcher.Dispatcher, "_take_arena", take)


def scattered(values, random):
    """The same values in a random layout whose last (or first) byte touches a fence."""
    if values.size == 0 or random.random() < 0.4:
        return fenced(values, random.random() < 0.7)
    order = list(range(values.ndim))
    if random.random() < 0.5:
        random.shuffle(order)
    strides = [0] * values.ndim
    stride = values.itemsize * random.choice([1, 1, 1, 2, 3, 5]) + random.choice([0, 0, 0, 1])
    for axis in reversed(order):
        strides[axis] = stride * random.choice([1, 1, 1, -1])
        stride = stride * values.shape[axis] + random.choice([0, 0, values.itemsize])
    spans = [(size - 1) * step for size, step in zip(values.shape, strides, strict=True)]
    block = fenced_bytes(sum(map(abs, spans)) + values.itemsize, random.random() < 0.7)
    array = np.ndarray(values.shape, values.dtype, block, -sum(min(span, 0) for span in spans), strides)
    array[...] = values
    return array
