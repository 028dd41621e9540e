"""`range`, and the iterator that has a `for` statement run its body for tracing."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, INT64
from inloco._base.errors import ArgumentError, DTypeError
from inloco._base.symbolic import Integer, ceiling_divide
from inloco._graph import build
from inloco._graph.origin import Origin, stamped
from inloco._tracing.capture.exposure import refuse_advancing
from inloco._tracing.capture.reachable import Reachable, reachable_from
from inloco._tracing.capture.rewriting import is_watched
from inloco._tracing.counts import fail_if, read_count
from inloco._tracing.loops.carrying import Carrying, Slot, Verdict
from inloco._tracing.loops.frames import ForStatement, local_place, starting_statement
from inloco._tracing.loops.values import Kind, described, kind_of, operand_of
from inloco._tracing.number import Number, as_position, data_number, lift, size_number, varies
from inloco._tracing.operands import as_tensor
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import call_site, current_trace, operating

# For a loop whose length comes from data. So many turns would take weeks.
_MOST_TURNS = 1 << 52
_ZERO_STEP = "its step cannot be 0"


def range(*bounds: Any) -> Any:
    """Python's `range`. But under `jit`, a `for` over it is compiled once, whatever the number of turns."""
    if not is_watched():
        return builtins.range(*bounds)
    bounds = tuple(map(_bound, bounds))
    with operating("range"):
        if not 1 <= len(bounds) <= 3:
            raise ArgumentError(f"it takes one to three arguments, not {len(bounds)}")
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        return Range(start, step, *_length(start, stop, step))


def _bound(value: Any) -> Any:
    """As a Python int, or the stand-in for one."""
    if isinstance(value, Number) and type(value.example) is int:
        return value
    if isinstance(value, Number) and value.symbolic is not None:
        return size_number(as_position(value))
    if hasattr(value, "__index__") and not isinstance(value, Tensor | Number | np.ndarray):
        return int(value.__index__())
    kind, operand = kind_of(value), operand_of(value)
    with operating("range"):
        if kind is None or kind.shape or not (dtypes.is_integer(kind.dtype) or kind == Kind("number", BOOL)):
            raise DTypeError(f"it takes single integers, not {described(value)}")
        return data_number(as_tensor(operand, INT64).node)


def _is_symbolic(*numbers: Any) -> bool:
    return all(isinstance(each, int) or each.symbolic is not None for each in numbers)


def _length(start: Any, stop: Any, step: Any) -> tuple[Integer, bool]:
    """The number of turns, which may be less than 0, and whether it is certain to be more."""
    if not varies(step):
        lift(_refuse_zero, step)
    if _is_symbolic(start, stop, step):
        span, stride = as_position(stop) - as_position(start), as_position(step)
        for sign in (1, -1):
            if guards.is_always_at_most(1, stride * sign):
                return _settled(ceiling_divide(span * sign, stride * sign))
    if any(map(varies, (start, stop, step))):
        return _counted(_length_from_data(start, stop, step), 0), False
    length = lift(lambda *each: len(builtins.range(*each)), start, stop, step)
    has_turns = lift(bool, length)
    current_trace().require(has_turns.slot(), has_turns.example)
    return (_counted(as_tensor(length), 1), True) if has_turns.example else (0, False)


def _length_from_data(start: Any, stop: Any, step: Any) -> Any:
    if varies(step):
        fail_if((as_tensor(step) == 0).node, _ZERO_STEP, ArgumentError)
    span = as_tensor(stop) - start
    return OPERATORS["maximum"](span if type(step) is int and step == 1 else -(-span // step), 0)


def _refuse_zero(step: int) -> None:
    if not step:
        raise ArgumentError(_ZERO_STEP)


def _counted(length: Tensor, low: int) -> Integer:
    count = read_count(length.node, _MOST_TURNS, low)
    guards.make_local([count])
    return count


def _settled(length: Integer) -> tuple[Integer, bool]:
    trace, length = current_trace(), guards.resolve(length)
    if not guards.has_counts(length):
        return (length, True) if guards.is_less(0, length) else (0, False)
    return (0, False) if trace.proves_at_most(length, 0) else (length, trace.proves_at_most(1, length))


@dataclass(frozen=True)
class Range:
    """What `range` gives inside a jitted function. Anywhere but in a `for` statement, it unrolls."""

    start: Any
    step: Any
    length: Integer
    is_certain: bool

    def __iter__(self) -> Iterator[Any]:
        return Turns(self).started(sys._getframe(1))

    def __reversed__(self) -> Turns:
        return Turns(replace(self, start=self.item(self.length - 1), step=-self.step))

    def enumerated(self, start: Any = 0) -> Any:
        return Turns(self).enumerated(start)

    def __len__(self) -> int:
        with operating("range"):
            return max(guards.specialise(self.length), 0)

    def __getitem__(self, key: Any) -> Any:
        return self._plain()[key]

    def __contains__(self, value: Any) -> bool:
        return value in self._plain()

    def __eq__(self, other: object) -> bool:
        return self._plain() == (other._plain() if isinstance(other, Range) else other)

    def __hash__(self) -> int:
        return hash(self._plain())

    def _plain(self) -> builtins.range:
        return builtins.range(self.start, self.start + len(self) * self.step, self.step)

    def positions(self) -> tuple[Integer, Integer] | None:
        """Its start and step, unless they come from data."""
        is_known = _is_symbolic(self.start, self.step)
        return (as_position(self.start), as_position(self.step)) if is_known else None

    def item(self, number: Integer) -> Any:
        if known := self.positions():
            return size_number(known[0] + number * known[1])
        with operating("range"):
            # It lies between the bounds, so it needs no test for overflow.
            return data_number((Tensor(build.formula((), number)) * self.step + self.start).node)


class Turns:
    """An iterator over a `Range`. With `numbers`, it gives pairs, as `enumerate` does."""

    def __init__(self, items: Range, numbers: Any = None) -> None:
        self._items, self._numbers = items, numbers
        self._body = current_trace().body
        # How many items it has given; None once a compiled loop has taken them all.
        self._taken: int | None = 0

    def enumerated(self, start: Any = 0) -> Any:
        if self._taken != 0 or self._numbers is not None:
            return enumerate(self, start)
        self._check_body()
        self._taken = None
        return Turns(self._items, _bound(start))

    def __iter__(self) -> Iterator[Any]:
        return self.started(sys._getframe(1))

    def started(self, frame: FrameType) -> Iterator[Any]:
        statement = starting_statement(frame) if self._taken == 0 else None
        if statement is None:
            return self
        self._check_body()
        self._taken = None
        return self._compiled(frame, statement)

    def __next__(self) -> Any:
        self._check_body()
        if self._taken is None or self._taken >= len(self._items):
            raise StopIteration
        self._taken += 1
        return self._item(self._taken - 1)

    def _check_body(self) -> None:
        if current_trace().body is not self._body:
            refuse_advancing()

    def _item(self, number: Integer) -> Any:
        item = self._items.item(number)
        return item if self._numbers is None else (self._numbers + size_number(number), item)

    def _compiled(self, frame: FrameType, statement: ForStatement) -> Iterator[Any]:
        origin = stamped(Origin("range", call_site()))
        length, is_certain, peels = self._items.length, self._items.is_certain, 0
        start, stride = self._items.positions() or (0, 1)
        while length != 0:
            verdict = Verdict.PEEL if length == 1 else Verdict.AGAIN
            if verdict is Verdict.AGAIN:
                reachable = reachable_from(dict(frame.f_locals))
                slots = _slots(frame, statement, reachable, is_certain)
                carrying = Carrying(origin, slots, reachable, is_certain, peels)
            while verdict is Verdict.AGAIN:
                body = carrying.begin(length, start + peels * stride, stride)
                yield self._item(body.counter + peels)
                verdict = carrying.review()
            if verdict is Verdict.DONE:
                carrying.finish()
                return
            yield self._item(peels)
            (length, is_certain), peels = _settled(length - 1), peels + 1


def _slots(frame: FrameType, statement: ForStatement, reachable: Reachable, is_certain: bool) -> list[Slot]:
    code, slots = frame.f_code, []
    for name in dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars)):
        is_cell = name in code.co_cellvars or name in code.co_freevars
        if not is_cell and name not in statement.bound:
            continue
        place = local_place(frame, name)
        is_shared = is_cell and (reachable.forget_cell(place) or name in code.co_freevars)
        # Whatever else binds a cell may also read it.
        is_shared |= name not in statement.bound
        slot = Slot(
            place, is_shared or name in statement.live_in_body, is_cell or name in statement.live_after
        )
        is_carried = slot.is_read or (slot.is_used_later and not is_certain)
        # A free variable may be the caller's, which must never see a stand-in.
        if name in statement.bound and name not in code.co_freevars and is_carried:
            slot.expect_change()
        slots.append(slot)
    return slots
