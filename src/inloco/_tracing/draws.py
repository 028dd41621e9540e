"""What makes random numbers differ from run to run: a hidden input with the number of the draw.

It is filled in just before the kernels run, so that tracing, planning and binding use up no draw.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from inloco._artifact.encoding import stored
from inloco._base.dtypes import UINT64, Array
from inloco._base.errors import UnsupportedError
from inloco._graph.nodes import Node
from inloco._runtime.native import Run
from inloco._tracing.trace import current_trace
from inloco._tracing.traced import Traced
from inloco._tracing.variable import Variable


@stored
@dataclass(frozen=True, eq=False)
class Stream:
    """The draws of one operator. `count` says how many there have been; without it they are unpredictable."""

    seed: int = 0
    count: Variable | None = None

    def __call__(self, *_: Any) -> int:
        """As a step of a trace, it only holds the place of the draw's number."""
        return 0

    def hidden_count(self) -> Node:
        trace = current_trace()
        if trace.body is not None:
            raise UnsupportedError("a compiled loop or branch cannot count random draws; draw before it")
        node = trace.scalar_input(trace.new_step(self), 0, UINT64)
        trace.scalars[-1] = replace(trace.scalars[-1], stream=self)
        return node

    def take(self) -> int:
        if self.count is None:
            return int.from_bytes(os.urandom(8))
        with self.count._residence.lock:
            self.count._residence.move_to(None)
            number = int(self.count._array)
            self.count._array[...] = (number + 1) % 2**64
        return number

    def give_back(self, numbers: range) -> None:
        """Unless another thread has drawn since."""
        if self.count is not None:
            with self.count._residence.lock:
                if int(self.count._array) == numbers.stop % 2**64:
                    self.count._array[...] = numbers.start


# The latest unbroken row of draws that the call under way has taken from each stream.
_taken: ContextVar[dict[Stream, range]] = ContextVar("taken")


@contextmanager
def undoing_draws() -> Iterator[None]:
    """For a call of several runs: if a later one fails, the earlier ones use up no draw either."""
    taken: dict[Stream, range] = {}
    token = _taken.set(taken)
    try:
        yield
    except BaseException:
        for stream, numbers in taken.items():
            stream.give_back(numbers)
        raise
    finally:
        _taken.reset(token)


class Drawing:
    """Called as the run that it wraps. One that fails, or that is refused, uses up no draw."""

    def __init__(self, run: Run, streams: Sequence[tuple[int, Stream]]) -> None:
        self.run, self._streams = run, streams

    def __call__(self, words: Any, arena: Any, *arrays: Any) -> bytes | None:
        return self.around(partial(self.run, words, arena, *arrays), arrays)

    def around(self, run: Callable[[], bytes | None], arrays: Sequence[Any]) -> bytes | None:
        taken = []
        status: bytes | None = b""
        try:
            for position, stream in self._streams:
                arrays[position][...] = number = stream.take()
                taken.append((stream, number))
            status = run()
            return status
        finally:
            if status is not None:
                for stream, number in reversed(taken):
                    stream.give_back(range(number, number + 1))
            elif (rows := _taken.get(None)) is not None:
                for stream, number in taken:
                    row = rows.get(stream)
                    rows[stream] = range(row.start if row and row.stop == number else number, number + 1)


def _streams(traced: Traced, first: int) -> list[tuple[int, Stream]]:
    return [(at, each.stream) for at, each in enumerate(traced.scalars, first) if each.stream is not None]


def drawing(run: Run, traced: Traced) -> Run:
    streams = _streams(traced, len(traced.inputs) - len(traced.scalars))
    return Drawing(run, streams) if streams else run


def draw(traced: Traced, scalars: Sequence[Array]) -> None:
    """For a call whose hidden inputs are sent elsewhere."""
    for position, stream in _streams(traced, 0):
        scalars[position][...] = stream.take()


def has_seeds(traced: Traced) -> bool:
    """If so, the trace belongs to one copy of a model, whose counts it advances."""
    return any(stream.count is not None for _, stream in _streams(traced, 0))
