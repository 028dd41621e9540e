"""How many threads a program may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from inloco._base.control_groups import enclosing_groups, read_text
from inloco._base.errors import ArgumentError

THREAD_LIMIT = 256


def check_threads(threads: object, name: str = "threads") -> None:
    if threads is not None and (type(threads) is not int or not 1 <= threads <= THREAD_LIMIT):
        raise ArgumentError(f"{name} must be a whole number from 1 to {THREAD_LIMIT}, not {threads!r}")


def thread_count(requested: int | None) -> int:
    """`INLOCO_NUM_THREADS` is the default, and a limit on what a program asks for."""
    text = os.environ.get("INLOCO_NUM_THREADS", "").strip()
    if not text:
        return requested or _usable_cores()
    limit = int(text) if text.isdecimal() and len(text) < 10 else text
    check_threads(limit, "INLOCO_NUM_THREADS")
    return min(int(limit), requested or THREAD_LIMIT)


@cache
def _usable_cores() -> int:
    return usable_cores(Path("/"))


if hasattr(os, "register_at_fork"):
    # A forked worker is often given an affinity mask of its own.
    os.register_at_fork(after_in_child=_usable_cores.cache_clear)


def usable_cores(root: Path) -> int:
    """Physical cores in the affinity mask, within the CPU quota of every enclosing control group."""
    processors = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Two threads of one core share its vector units.
    cores = {
        read_text(root / f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list") or number
        for number in processors
    }
    return max(1, min(len(cores), THREAD_LIMIT, *_quotas(root)))


def _quotas(root: Path) -> Iterator[int]:
    for folder in enclosing_groups(root, "cpu"):
        fields = " ".join(
            read_text(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        )
        # No quota is spelled "max" in version 2, and -1 in version 1.
        with suppress(ValueError):
            quota, period = map(int, fields.split())
            if quota > 0:
                yield quota // period
