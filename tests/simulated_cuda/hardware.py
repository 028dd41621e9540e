"""A simulated GPU's memory and streams."""

from bisect import bisect_right, insort
from collections import deque

import numpy as np

ALIGNMENT = 256
# Fresh memory holds NaN, and -1.
POISON = 0xFF


class Violation(Exception):
    """A documented rule was broken. The arguments are the driver's status, and what happened."""


def require(condition, status, text):
    if not condition:
        raise Violation(status, text)


class Stream:
    """Work is done as late as the rules allow, so a missing dependency gives a wrong result."""

    def __init__(self, gpu):
        self.gpu, self.pending, self.done = gpu, deque(), 0

    def add(self, work):
        self.pending.append(work)

    def mark(self):
        """What an event captures: calling it completes the work that the stream holds now."""
        end = self.done + len(self.pending)

        def complete():
            while self.done < end:
                self.done += 1
                self.pending.popleft()()

        return complete

    def finish(self):
        self.mark()()


class Gpu:
    def __init__(self, name, architecture, capacity):
        self.name, self.architecture, self.capacity = name, architecture, capacity
        self.legacy = Stream(self)
        self.streams = [self.legacy]
        self.used = 0
        self._blocks, self._starts, self._ranges = {}, [], None
        # Kept for a while, so that a stale address does not meet a new block.
        self._freed = deque(maxlen=16)

    def allocate(self, size):
        padded = np.full(size + 2 * ALIGNMENT, POISON, np.uint8)
        block = padded[-padded.ctypes.data % ALIGNMENT :][:size]
        address = block.ctypes.data
        self._blocks[address], self._ranges = block, None
        insort(self._starts, address)
        return address

    def free(self, address):
        self._freed.append(self._blocks.pop(address))
        self._starts.remove(address)
        self._ranges = None

    def holds(self, address):
        return address in self._blocks

    def bytes_at(self, address, size):
        place = bisect_right(self._starts, address)
        start = self._starts[place - 1] if place else None
        is_inside = place and address + size <= start + self._blocks[start].size
        require(is_inside, "INVALID_VALUE", f"{size} bytes at {address:#x} are not inside a live allocation")
        return self._blocks[start][address - start :][:size]

    def ranges(self):
        if self._ranges is None:
            self._ranges = np.uint64([(each, each + self._blocks[each].size) for each in self._starts])
        return self._ranges

    def finish(self):
        for stream in self.streams:
            stream.finish()
