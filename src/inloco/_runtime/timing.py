"""Timing a run kernel by kernel, by running its table or script in pieces."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns
from typing import Any

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.symbolic import Symbol, evaluate, product
from inloco._compiler.plan import Plan
from inloco._compiler.tally import Tally, tally
from inloco._devices.device import AnyArray
from inloco._runtime import native
from inloco._runtime.arenas import Arena, Arenas
from inloco._runtime.device_run import DeviceRun
from inloco._runtime.executable import Executable
from inloco._runtime.scripts import DeviceExecutable, Script
from inloco._schedule.stage import Stage

_HEADER_WORDS, _DISTANCE_WORDS, _LAUNCH_WORDS = 4, 4, 5


@dataclass(frozen=True, eq=False)
class Kernel:
    """One kernel of a plan at the sizes of one call, or all those of a loop that runs natively."""

    stages: tuple[Stage, ...]
    is_loop: bool
    tally: Tally
    # 0 on a GPU.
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


def device_runner(executable: DeviceExecutable, sizes: Mapping[Symbol, int], *settings: Any) -> DeviceRun:
    """A `DeviceRun` with these settings, or during a recording a timed one."""
    spans = _spans.get()
    return (
        DeviceRun(executable, *settings)
        if spans is None
        else _TimedDeviceRun(executable, sizes, spans, settings)
    )


class _TimedDeviceRun(DeviceRun):
    """It waits for each kernel, so a span includes the time that a launch takes to reach the device."""

    def __init__(
        self,
        executable: DeviceExecutable,
        sizes: Mapping[Symbol, int],
        spans: list[Span],
        settings: Sequence[Any],
    ) -> None:
        super().__init__(executable, *settings)
        self._sizes, self._spans = sizes, spans
        self._kernels: list[Kernel] = []

    def bound(self, script: Script, arrays: Sequence[AnyArray], fixed: Collection[int]) -> Callable[[], Any]:
        return partial(self, script, Arenas(), *arrays)

    def _launch(self, script: Script, arena: Arena, arrays: Sequence[AnyArray]) -> None:
        plan, array_bytes = self.executable.plan, [each.nbytes for each in arrays]
        self._kernels = self._kernels or [
            _kernel(plan, piece.launches, self._sizes, array_bytes, 0) for piece in script.pieces
        ]
        bases = self._bases(script, arena, arrays)
        self.device.finish()
        for kernel, piece in zip(self._kernels, script.pieces, strict=True):
            start = perf_counter_ns()
            if not self._launch_pieces(script, arena, [piece], bases):
                return
            self.device.finish()
            self._spans.append((kernel, start, perf_counter_ns()))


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
            kernel = _kernel(plan, launches, self._sizes, array_bytes, threads)
            yield kernel, np.concatenate([[0, count, pool, most_arguments], records])


def _kernel(
    plan: Plan, launches: range, sizes: Mapping[Symbol, int], array_bytes: list[int], threads: int
) -> Kernel:
    stages = tuple(plan.reports[number].stage for number in launches)
    is_loop = any(launches.start in loop.launches for loop in plan.loops)
    totals = map(sum, zip(*(_tally(plan, number, sizes, array_bytes) for number in launches), strict=True))
    return Kernel(stages, is_loop, Tally(*totals), threads)


def _tally(plan: Plan, number: int, sizes: Mapping[Symbol, int], array_bytes: list[int]) -> Tally:
    loops = [loop for loop in plan.loops if number in loop.launches]
    if loops:
        # The positions in a body are those of its cursors, whose memory has no stated end.
        array_bytes = [sys.maxsize] * len(loops[-1].cursors)
    turns = evaluate(product(loop.steps for loop in loops), sizes)
    return Tally(*(turns * each for each in tally(plan.reports[number].stage, sizes, array_bytes)))
