"""Scratch memory on a device, kept from call to call."""

import math
import weakref
from collections.abc import Callable

from inloco._devices.device import Device
from inloco._runtime.scripts import Bases, Piece, Script

# A recording, or pieces that are launched one by one.
Replay = Callable[[], None] | list[Piece]


class Arena:
    """It serves one run at a time."""

    def __init__(self, device: Device, size: int) -> None:
        self.memory, self.size = device.allocate(size), size
        # How many bytes at its start are known to be zero.
        self.clean = 0
        # By block of status words: the variables that its kernels saw, for an error's message.
        self.variables: dict[int, Bases] = {}
        # How the scripts that have run here are launched; None for one that has run only once.
        self.replays: weakref.WeakKeyDictionary[Script, list[Replay] | None] = weakref.WeakKeyDictionary()


class Arenas:
    """The idle ones of a function. Taking and returning one are single steps under the GIL."""

    def __init__(self, most_bytes: float = math.inf) -> None:
        self._most_bytes = most_bytes
        self._idle: dict[Device, list[Arena]] = {}

    def take(self, device: Device, size: int) -> Arena:
        try:
            arena = self._idle.setdefault(device, []).pop()
        except IndexError:
            return Arena(device, size)
        if arena.size >= size:
            return arena
        del arena
        return Arena(device, size)

    def give_back(self, arena: Arena) -> None:
        if arena.size <= self._most_bytes:
            self._idle.setdefault(arena.memory.device, []).append(arena)

    def release(self) -> None:
        for device, idle in list(self._idle.items()):
            idle.clear()
            device.release()
