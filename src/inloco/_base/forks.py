"""Keeping a forked child from inheriting a lock without the thread that was to release it."""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

_Value = TypeVar("_Value")

# Held while the compiler, a parser or a library is imported, and while LLVM works. A fork waits for it.
no_fork = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
    )


@functools.cache
def imported(name: str) -> ModuleType:
    with no_fork:
        return import_module(name)


class cached_property(functools.cached_property[_Value]):
    """Python 3.11's has one lock for all instances. Later ones have none."""

    def __init__(self, function: Callable[[Any], _Value]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
