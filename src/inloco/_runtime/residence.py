"""Memory that lies on the host or on a device, and moves when it is wanted elsewhere."""

from __future__ import annotations

import os
import threading
import weakref

import numpy as np

from inloco._base.dtypes import UINT8, Array
from inloco._base.memory import address_of
from inloco._devices.device import Device, DeviceArray, Memory


class Residence:
    """That of a packed array and its views. Whoever moves it, or runs kernels on it, holds the lock."""

    def __init__(self, home: Array) -> None:
        self.lock = threading.RLock()
        # Where it lies; None is the host.
        self.mirror: Memory | None = None
        self._home, self._address = home.reshape(-1).view(UINT8), address_of(home)
        # The mirror's count of writes when the host last had its values.
        self._seen = 0
        # A binding that holds a mirror finds the values at the same address when they come back.
        self._mirrors: weakref.WeakValueDictionary[Device, Memory] = weakref.WeakValueDictionary()
        self._windows: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        _residences.add(self)

    def move_to(self, device: Device | None) -> None:
        if device is (self.mirror and self.mirror.device):
            return
        self._refresh()
        mirror = None
        if device is not None:
            mirror = self._mirrors[device] = self._mirrors.get(device) or device.allocate(self._home.size)
            device.upload(mirror, 0, self._home)
            mirror.is_mirror, self._seen = True, mirror.writes
        self.mirror = mirror

    def mirrored(self, part: Array) -> DeviceArray:
        assert self.mirror is not None
        return DeviceArray(self.mirror, self._offset(part), part.shape, part.strides, part.dtype)

    def window(self, part: Array) -> Array:
        """A read-only view. While it or any view of it is alive, the host is kept up to date."""
        # NumPy makes an array over a foreign buffer the base of all views that come from it.
        whole = np.asarray(self._home.data.toreadonly())
        self._windows[id(whole)] = whole
        if self.mirror is not None:
            with self.lock:
                self._refresh()
        return np.ndarray(part.shape, part.dtype, whole, self._offset(part), part.strides)

    def is_seen_through(self, array: Array) -> bool:
        """Whether the array may be a view of a window."""
        return bool(self._windows) and np.may_share_memory(array, self._home)

    def keep_live(self) -> None:
        if self._windows:
            self._refresh()

    def _offset(self, part: Array) -> int:
        return address_of(part) - self._address if part.size else 0

    def _refresh(self) -> None:
        if self.mirror is not None and self.mirror.writes != self._seen:
            self.mirror.device.download(self.mirror, 0, self._home)
            self._seen = self.mirror.writes


_residences: weakref.WeakSet[Residence] = weakref.WeakSet()


def _renew_locks() -> None:
    for residence in _residences:
        residence.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # A thread that held a lock does not exist in the child.
    os.register_at_fork(after_in_child=_renew_locks)
