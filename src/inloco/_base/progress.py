"""Lets the command line follow a long compile."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_Item = TypeVar("_Item")
# Is told how many steps are done, and how many there are.
Watcher = Callable[[int, int], None]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def over(steps: Sequence[_Item]) -> Iterator[_Item]:
    watcher = _watcher.get() or (lambda done, count: None)
    for done, step in enumerate(steps):
        watcher(done, len(steps))
        yield step
    watcher(len(steps), len(steps))
