"""What runs inside a contestant's process."""

import re
import statistics
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.libraries import Feeds, Forms, ModelTask, Task

TURN_SECONDS = 0.025
BATCHES = 3

_prepared: dict[str, Forms] = {}


def _library(name: str) -> ModuleType:
    return import_module(f"benchmarks.libraries.{name}")


def prepare(library: str, task: Task | ModelTask) -> list[str]:
    """Compiles every form in which the library does the task, checks their results, and names them."""
    forms = _prepared[task.work] = _library(library).forms(task)
    for form in forms.values():
        # The second call is the first to reuse a buffer.
        form()
        task.check(form())
    return list(forms)


def forget() -> None:
    _prepared.clear()


def take_turn(work: str, name: str) -> float:
    """Seconds for one call of a form."""
    form = _prepared[work][name]
    # A batch that is not counted wakes the pool, refills the caches, and sizes the others.
    count, deadline = 0, time.perf_counter() + TURN_SECONDS / (BATCHES + 1)
    while not count or time.perf_counter() < deadline:
        form()
        count += 1
    seconds = []
    for _ in range(BATCHES):
        start = time.perf_counter()
        for _ in range(count):
            form()
        seconds.append((time.perf_counter() - start) / count)
    return statistics.median(seconds)


def run_once(library: str, path: str, feeds: Feeds) -> Feeds:
    return _library(library).load(path, {})(feeds)


def _memory(field: str) -> float:
    """Bytes, on Linux only: `getrusage` would report the peak of the parent if that is higher."""
    status = Path("/proc/self/status")
    match = status.exists() and re.search(rf"{field}:\s*(\d+) kB", status.read_text())
    return int(match[1]) * 1024 if match else float("nan")


def start_model(library: str, task: ModelTask) -> tuple[float, float]:
    """Seconds from loading to the first result, and the peak bytes above those of the imports."""
    load = _library(library).load
    for name in _library(library).IMPORTED_ON_LOAD:
        import_module(name)
    resident, start = _memory("VmRSS"), time.perf_counter()
    result = load(task.path, task.options)(task.feeds)
    figures = time.perf_counter() - start, _memory("VmHWM") - resident
    task.check(result)
    return figures


def run_new_shapes(
    library: str, path: str, options: Mapping[str, Any], batches: Sequence[Feeds]
) -> tuple[float, int]:
    """After the first batch: the median of a first run's time over a repeat's, and the kernels compiled."""
    from inloco import stats

    run = _library(library).load(path, options)

    def seconds(feeds: Feeds) -> float:
        start = time.perf_counter()
        run(feeds)
        return time.perf_counter() - start

    def kernels() -> int:
        return stats()["kernels_compiled"] + stats()["kernels_from_disk"]

    run(batches[0])
    before = kernels()
    ratios = [seconds(feeds) / statistics.median(seconds(feeds) for _ in range(3)) for feeds in batches[1:]]
    return statistics.median(ratios), kernels() - before
