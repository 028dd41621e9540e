"""Timing a run piece by piece: a piece is one kernel, or all those of a chain or an outer loop."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import time_ns
from typing import Any, NamedTuple

import numpy as np

from inloco._artifact.artifact import Artifact
from inloco._artifact.instructions import Header
from inloco._base.dtypes import INT64, Array
from inloco._base.memory import address_of
from inloco._base.symbolic import Symbol
from inloco._devices.device import AnyArray
from inloco._runtime import native
from inloco._runtime.arenas import Arena, Arenas
from inloco._runtime.device_run import DeviceRun
from inloco._runtime.executable import Executable
from inloco._runtime.scripts import DeviceExecutable, Script


@dataclass(eq=False)
class Timed:
    """An artifact at the sizes of one call."""

    artifact: Artifact
    sizes: Mapping[Symbol, int]
    # Those of the call's arrays, by position.
    array_bytes: Sequence[int] = ()

    def note_counts(self, last_array: Any) -> None:
        if counts := self.artifact.counts:
            self.sizes = {**self.sizes, **dict(zip(counts, last_array.tolist(), strict=True))}


class Span(NamedTuple):
    call: Timed
    piece: int
    # 0 on a GPU.
    threads: int
    # In nanoseconds.
    start: int
    end: int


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
    if spans is None:
        return executable.run
    return partial(_run_timed, executable.run, Timed(executable.artifact, sizes), spans)


def _run_timed(run: native.Run, call: Timed, spans: list[Span], words: Array, *arrays: Array) -> bytes | None:
    call.array_bytes = [each.nbytes for each in arrays[1:]]
    words, times = words.copy(), np.zeros((len(call.artifact.pieces), 2), INT64)
    words[Header.TIMES] = address_of(times)
    # The runner reads the same clock.
    start = time_ns()
    status = run(words, *arrays)
    call.note_counts(arrays[-1])
    for piece, (end, threads) in enumerate(times.tolist()):
        if end:
            spans.append(Span(call, piece, threads, start, end))
            start = end
    return status


def device_runner(executable: DeviceExecutable, sizes: Mapping[Symbol, int], *settings: Any) -> DeviceRun:
    """A `DeviceRun` with these settings, or during a recording a timed one."""
    spans = _spans.get()
    if spans is None:
        return DeviceRun(executable, *settings)
    return _TimedDeviceRun(executable, Timed(executable.artifact, sizes), spans, settings)


class _TimedDeviceRun(DeviceRun):
    """It waits for each kernel, so a span includes the time that a launch takes to reach the device."""

    def __init__(
        self, executable: DeviceExecutable, call: Timed, spans: list[Span], settings: Sequence[Any]
    ) -> None:
        super().__init__(executable, *settings)
        self._call, self._spans = call, spans

    def bound(self, script: Script, arrays: Sequence[AnyArray], fixed: Collection[int]) -> Callable[[], Any]:
        return partial(self, script, Arenas(), *arrays)

    def _launch(self, script: Script, arena: Arena, arrays: Sequence[AnyArray]) -> None:
        self._call.array_bytes = [each.nbytes for each in arrays]
        bases = self._bases(script, arena, arrays)
        self.device.finish()
        for number, piece in enumerate(script.pieces):
            start = time_ns()
            if not self._launch_pieces(script, arena, [piece], bases):
                return
            self.device.finish()
            self._spans.append(Span(self._call, number, 0, start, time_ns()))
        self._call.note_counts(arrays and arrays[-1])
