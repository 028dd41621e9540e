"""Timing a run kernel by kernel, by handing the native runner its table in pieces."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter_ns

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.symbolic import Symbol, evaluate, product
from inloco._compiler.tally import Tally, tally
from inloco._runtime import native
from inloco._runtime.executable import Executable
from inloco._schedule.stage import Stage

_HEADER_WORDS, _DISTANCE_WORDS, _LAUNCH_WORDS = 4, 4, 5


@dataclass(frozen=True, eq=False)
class Kernel:
    """One kernel of a plan at the sizes of one call, or all those of a loop that runs natively."""

    stages: tuple[Stage, ...]
    is_loop: bool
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
            self._pieces = list(self._split(words, [each.nbytes for each in arrays[1:]]))
        # A table with no launches tests only that the arrays overlap as planned.
        header = words[: _HEADER_WORDS + _DISTANCE_WORDS * words[0]].copy()
        header[1] = 0
        if (refusal := run(header, *arrays)) is not None:
            return refusal
        for kernel, piece in self._pieces:
            start = clock()
            status = run(piece, *arrays)
            record((kernel, start, clock()))
            if status is not None:
                # Only a whole run can tell which failure came first.
                return run(words, *arrays) or status
        return None

    def _split(self, words: Array, array_bytes: list[int]) -> Iterator[tuple[Kernel, Array]]:
        distances, _, pool, most_arguments = words[:_HEADER_WORDS]
        end = _HEADER_WORDS + _DISTANCE_WORDS * distances
        plan = self._executable.plan
        for launches, length, count in self._executable.pieces:
            records, end = words[end : end + length], end + length
            threads, start = 1, 0
            while start < length:
                threads = max(threads, int(records[start + 2]))
                start += _LAUNCH_WORDS + 2 * records[start + 3]
            stages = tuple(plan.reports[number].stage for number in launches)
            is_loop = any(launches.start in loop.launches for loop in plan.loops)
            totals = map(sum, zip(*(self._tally(number, array_bytes) for number in launches), strict=True))
            kernel = Kernel(stages, is_loop, Tally(*totals), threads)
            yield kernel, np.concatenate([[0, count, pool, most_arguments], records])

    def _tally(self, number: int, array_bytes: list[int]) -> Tally:
        plan = self._executable.plan
        loops = [loop for loop in plan.loops if number in loop.launches]
        if loops:
            # The positions in a body are those of its cursors, whose memory has no stated end.
            array_bytes = [sys.maxsize] * len(loops[-1].cursors)
        turns = evaluate(product(loop.steps for loop in loops), self._sizes)
        return Tally(*(turns * each for each in tally(plan.reports[number].stage, self._sizes, array_bytes)))
