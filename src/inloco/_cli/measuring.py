"""Timing repeated runs."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from inloco._base.dtypes import Array

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2.0, 5, 100_000
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}

Run = Callable[[Mapping[str, Array]], dict[str, Any]]


@dataclass(frozen=True)
class Figures:
    load_seconds: float
    first_run_seconds: float
    runs: int
    latency_seconds: dict[str, float]
    # Above what the process held before loading. None where the system does not tell.
    peak_bytes: int | None


def repeats(runs: int | None) -> Iterator[int]:
    """`runs` numbers; by default, as many as the caller gets through in a short while."""
    deadline = time.monotonic() + _SECONDS
    for number in range(runs or _MOST_RUNS):
        if runs is None and number >= _FEWEST_RUNS and time.monotonic() > deadline:
            return
        yield number


def measure(
    load: Callable[[], Run], get_feeds: Callable[[], Mapping[str, Array]], runs: int | None
) -> tuple[Figures, dict[str, Any]]:
    """The figures of one runtime, and its results. `get_feeds` is called after `load`."""
    clock, resident = time.perf_counter, _memory("VmRSS")
    start = clock()
    run = load()
    load_seconds = clock() - start
    feeds = get_feeds()
    start = clock()
    run(feeds)
    first_run_seconds = clock() - start
    # Runtimes settle their memory in the second run.
    run(feeds)
    seconds = []
    for _ in repeats(runs):
        start = clock()
        run(feeds)
        seconds.append(clock() - start)
    peak = _memory("VmHWM")
    latency = {name: float(np.percentile(seconds, rank)) for name, rank in _PERCENTILES.items()}
    used = None if peak is None or resident is None else peak - resident
    return Figures(load_seconds, first_run_seconds, len(seconds), latency, used), run(feeds)


def _memory(field: str) -> int | None:
    """On Linux only: `getrusage` would report the peak of the parent if that is higher."""
    with suppress(OSError):
        if match := re.search(rb"%s:\s*(\d+) kB" % field.encode(), Path("/proc/self/status").read_bytes()):
            return int(match[1]) * 1024
    return None
