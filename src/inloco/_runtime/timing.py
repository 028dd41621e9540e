"""Timing a run kernel by kernel, by handing the native runner its table in pieces."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter_ns

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.symbolic import Symbol
from inloco._compiler.tally import Tally, tally
from inloco._runtime import native
from inloco._runtime.executable import Executable
from inloco._schedule.stage import Stage

_HEADER_WORDS, _DISTANCE_WORDS, _LAUNCH_WORDS = 4, 4, 5


@dataclass(frozen=True, eq=False)
class Kernel:
    """One kernel of a plan, at the sizes of one call."""

    stage: Stage
    tally: Tally
    threads: int


# A kernel, and when it started and ended, in nanoseconds.
Span = tuple[Kernel, int, int]

_spans: ContextVar[list[Span] | None] = ContextVar("spans", default=None)


@contextmanager
def recording() -> Iterator[list[Span]]:
    """Calls that are first made inside append to the list whenever they run."""
    spans: list[Span] = []
    token = _spans.set(spans)
    try:
        yield spans
    finally:
        _spans.reset(token)


def runner(executable: Executable, sizes: Mapping[Symbol, int]) -> native.Run:
    """The native runner, or during a recording a timed one."""
    spans = _spans.get()
    return native.runner() if spans is None else _TimedRun(executable, sizes, spans)


class _TimedRun:
    def __init__(self, executable: Executable, sizes: Mapping[Symbol, int], spans: list[Span]) -> None:
        self._executable, self._sizes, self._spans = executable, sizes, spans
        self._run = native.runner()
        self._pieces: list[tuple[Kernel, Array]] | None = None

    def __call__(self, words: Array, *arrays: Array) -> bytes | None:
        run, clock, record = self._run, perf_counter_ns, self._spans.append
        if self._pieces is None:
            # Only a whole run reports a failure properly.
            status = run(words, *arrays)
            self._pieces = list(self._split(words, [each.nbytes for each in arrays[1:]]))
            if status is not None:
                return status
        for kernel, piece in self._pieces:
            start = clock()
            status = run(piece, *arrays)
            record((kernel, start, clock()))
            if status is not None:
                return status
        return None

    def _split(self, words: Array, array_bytes: list[int]) -> Iterator[tuple[Kernel, Array]]:
        distances, _, pool, most_arguments = words[:_HEADER_WORDS]
        end = _HEADER_WORDS + _DISTANCE_WORDS * distances
        plan = self._executable.plan
        for launch, report in zip(plan.launches, plan.reports, strict=True):
            count, length = len(launch.passes), _LAUNCH_WORDS + 2 * len(launch.arguments)
            records = words[end : end + count * length]
            end += count * length
            threads = int(records[2::length].max(initial=1))
            kernel = Kernel(report.stage, tally(report.stage, self._sizes, array_bytes), threads)
            yield kernel, np.concatenate([[0, count, pool, most_arguments], records])
