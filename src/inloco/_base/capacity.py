"""How much memory the process can have.

Systems grant more than they can back, and kill the process that then uses it. So we refuse first.
"""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from inloco._base.control_groups import enclosing_groups, read_text
from inloco._base.errors import ShapeError, private
from inloco._base.forks import imported


@private
class MemoryShortage(ShapeError):
    """Unlike other faults of sizes, no guard tells which calls have it."""


@cache
def capacity() -> float:
    """In bytes: memory and swap, or the limit of the process or its container. Infinite if unknown."""
    return min(_limits(Path("/")), default=math.inf)


def _limits(root: Path) -> Iterator[int]:
    if sys.platform == "win32":
        # A MEMORYSTATUSEX starts with its own size. Its fourth word is what the process may commit.
        status = (ctypes.c_uint64 * 8)(64)
        if ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            yield status[3]
        return
    resource = imported("resource")
    if (soft := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        yield soft
    swap = 0
    for line in read_text(root / "proc/meminfo").splitlines():
        if line.startswith("SwapTotal:"):
            swap = int(line.split()[1]) * 1024
    with suppress(OSError, ValueError):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + swap
    # The host's swap is not a container's to count on.
    for folder in enclosing_groups(root, "memory"):
        limits = (read_text(folder / name).strip() for name in ("memory.max", "memory.limit_in_bytes"))
        yield from (int(each) for each in limits if each.isdigit())


def require(size: int, purpose: str) -> None:
    if size > capacity():
        raise MemoryShortage(
            f"there is not enough memory for {purpose}: that takes {size} bytes, "
            f"and the process can have {capacity()}"
        )


@contextmanager
def allocating(purpose: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MemoryShortage(f"there is not enough memory for {purpose}. {error}".strip()) from None
