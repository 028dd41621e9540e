"""LLVM text to images of machine code: from memory, else from disk, else newly compiled.

LLVM is loaded only when something must be compiled.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence

from inloco._artifact import cache
from inloco._artifact.encoding import dumps, loads
from inloco._artifact.image import KERNEL_ENTRY, Image
from inloco._base import counters
from inloco._base.forks import no_fork
from inloco._base.target import Target
from inloco._llvm.linker import ROUTINES, link
from inloco._llvm.workers import Workers

# How far scheduling may run ahead of LLVM. The kernels before these are on disk, should the process end.
_BACKLOG = 24
_live: weakref.WeakValueDictionary[str, Image] = weakref.WeakValueDictionary()
# Keeps the latest kernels in `_live` after their programs have gone.
_kept: deque[Image] = deque(maxlen=256)


def _job(text: str, target: Target, exports: Sequence[str], optimises: bool) -> Callable[[], Image]:
    from inloco._llvm import codegen

    return lambda: link(codegen.object_code(text, target, optimises), exports)


def image_of(text: str, target: Target, exports: Sequence[str], optimises: bool = True) -> Image:
    """A module that imports nothing, and is not counted as a kernel.

    Unoptimised, control code takes a seventh of the time to compile, and costs a call some nanoseconds.
    """
    key = cache.key_of(text, target, tuple(exports), optimises)
    with no_fork:
        if (data := cache.read(key)) is None:
            cache.write(key, data := dumps(_job(text, target, exports, optimises)()))
    image: Image = loads(data)
    return image


def image_by_key(key: str, text: Callable[[], str], target: Target) -> Image:
    """One kernel, whose text is written only if no cache has the key."""
    with no_fork, Workers(1) as workers:
        batch = Batch(target, workers)
        return batch.image(key if batch.finds(key) else batch.add(text(), key=key))


class Batch:
    """Kernels that LLVM compiles on other threads while the caller writes the next. Each has a key."""

    def __init__(self, target: Target, workers: Workers) -> None:
        self._target, self._workers = target, workers
        self._ready: dict[str, Image] = {}
        self._started: dict[str, Callable[[], Image]] = {}
        self._routines: set[str] = set()

    def add(self, text: str, has_routines: bool = False, is_routine: bool = False, key: str = "") -> str:
        key = key or cache.key_of(text, self._target)
        if not self.finds(key, is_routine):
            exports = [KERNEL_ENTRY, ROUTINES] if has_routines else [KERNEL_ENTRY]
            self._started[key] = self._workers.start(_job(text, self._target, exports, True))
            if len(self._started) > _BACKLOG:
                self.image(next(iter(self._started)))
        return key

    def finds(self, key: str, is_routine: bool = False) -> bool:
        """Whether `image` can give this kernel without its text."""
        if is_routine:
            self._routines.add(key)
        if key in self._ready or key in self._started:
            return True
        if image := _live.get(key):
            self._ready[key] = image
        elif data := cache.read(key):
            self._keep(key, loads(data), "kernels_from_disk")
        return key in self._ready

    def image(self, key: str) -> Image:
        if key in self._started:
            self._keep(key, self._started.pop(key)(), "kernels_compiled")
            cache.write(key, dumps(self._ready[key]))
        return self._ready[key]

    def _keep(self, key: str, image: Image, counter: str) -> None:
        if key not in self._routines:
            counters.count(counter)
        _live[key] = self._ready[key] = image
        _kept.append(image)
