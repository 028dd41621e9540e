"""A cache for what is costly to make again. Unlike `functools.lru_cache`, it never holds two for one key."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """Finds the values that are still in use elsewhere, and itself keeps the latest `count` alive."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._alive: weakref.WeakValueDictionary[Hashable, _Value] = weakref.WeakValueDictionary()
        self._kept: OrderedDict[Hashable, _Value] = OrderedDict()
        self._lock = threading.RLock()
        _caches.add(self)

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Threads that ask at once wait for one of them to make it."""
        with self._lock:
            value = self._alive.get(key)
            if value is None:
                value = self._alive[key] = make()
            self._kept[key] = value
            self._kept.move_to_end(key)
            if len(self._kept) > self._count:
                self._kept.popitem(last=False)
            return value


def _renew_locks() -> None:
    for each in _caches:
        each._lock = threading.RLock()


_caches: weakref.WeakSet[Recent[Any]] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
