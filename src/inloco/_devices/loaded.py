"""The kernels that a driver has loaded."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from inloco._artifact.source import Source

_Kernel = TypeVar("_Kernel")
# Kernels that no program holds are unloaded once this many others have been asked for.
_RECENT_LIMIT = 256


class Loaded(Generic[_Kernel]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._alive: weakref.WeakValueDictionary[Source, _Kernel] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[Source, _Kernel] = OrderedDict()

    def kernel(self, source: Source, load: Callable[[Source], _Kernel]) -> _Kernel:
        with self._lock:
            kernel = self._alive.get(source) or load(source)
            self._alive[source] = self._recent[source] = kernel
            self._recent.move_to_end(source)
            if len(self._recent) > _RECENT_LIMIT:
                self._recent.popitem(last=False)
        return kernel
