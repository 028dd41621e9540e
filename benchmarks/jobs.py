"""What runs inside a contestant's process."""

import re
import statistics
import time
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.libraries import Feeds, Forms, ModelTask, Task
from benchmarks.published.ranges import Ranges

TURN_SECONDS = 0.025
BATCHES = 3
# Batches stop once they have taken this long. A call so slow evens out brief disturbances by itself.
ENOUGH_SECONDS = 0.1

_prepared: dict[str, Forms] = {}
_held: list[object] = []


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


def first_call(library: str, task: Task) -> float:
    """Its seconds, for a library with one form."""
    (form,) = _library(library).forms(task).values()
    start = time.perf_counter()
    form()
    return time.perf_counter() - start


def result(library: str, task: Task) -> np.ndarray:
    """For a library with one form."""
    (form,) = _library(library).forms(task).values()
    return np.asarray(form())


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
    seconds: list[float] = []
    while len(seconds) < BATCHES and count * sum(seconds) < ENOUGH_SECONDS:
        start = time.perf_counter()
        for _ in range(count):
            form()
        seconds.append((time.perf_counter() - start) / count)
    return statistics.median(seconds)


def run_once(library: str, path: str, feeds: Feeds) -> Feeds:
    return _library(library).load(path, {})(feeds)


def import_library(library: str) -> None:
    _library(library)


def hold_model(library: str, task: ModelTask) -> None:
    run = _library(library).load(task.path, {})
    task.check(run(task.feeds))
    _held.append(run)


def proportional_memory() -> int:
    """Bytes, with each page divided among the processes that share it. Only Linux tells."""
    match = re.search(r"Pss:\s*(\d+) kB", Path("/proc/self/smaps_rollup").read_text())
    assert match
    return int(match[1]) * 1024


def compile_chain(length: int, is_checked: bool) -> float:
    """Seconds for the first call of a chain of element-wise operators, once the compiler is imported."""
    import inloco as il

    def chain(x: Any) -> Any:
        for number in range(length // 3):
            x = abs(x * 0.75 - number / length)
        return x

    x = np.linspace(-4, 4, 1024, dtype=np.float32)
    il.jit(lambda x: x + 1, check_numerics=is_checked)(x)
    start = time.perf_counter()
    result = il.jit(chain, check_numerics=is_checked)(x)
    seconds = time.perf_counter() - start
    np.testing.assert_array_equal(result, chain(x))
    return seconds


def run_new_shapes(
    path: str, ranges: Ranges, calls: Sequence[Sequence[int]]
) -> tuple[list[Sequence[float]], int]:
    """After `prepare`, the seconds of each call when it is new, at once again, and in a second pass.

    Also gives how much those built.
    """
    import inloco as il

    program, random = il.load(path).prepare(ranges.shapes), np.random.default_rng(0)

    def seconds(feeds: Feeds) -> float:
        start = time.perf_counter()
        program.run(feeds)
        return time.perf_counter() - start

    def all_feeds() -> Iterator[Feeds]:
        return (ranges.feeds(random, *sizes) for sizes in calls)

    before = sum(il.stats().values())
    first, at_once = zip(*((seconds(feeds), seconds(feeds)) for feeds in all_feeds()), strict=True)
    later = [seconds(feeds) for feeds in all_feeds()]
    return [first, at_once, later], sum(il.stats().values()) - before
