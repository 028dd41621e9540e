"""One rare path for a long run of checked element-wise terms.

A rare path of its own for each test would be many times the code of the arithmetic. So the tests of such a
run only feed a probe. On a hit the run is computed again, from a table, by an interpreter that has code for
each kind of step and not for each step.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from inloco._artifact.checks import Check
from inloco._base import dtypes
from inloco._base.dtypes import INT64, UINT32, UINT64, Array, DType
from inloco._base.target import Machine
from inloco._graph.origin import NAN
from inloco._kernel import arithmetic, conversion
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Kernel, Value
from inloco._schedule import reporting
from inloco._schedule.stage import Term, term, walk

# So few tests are less code with rare paths of their own.
_FEW = 3
# Where a NaN or Inf is tolerated a hit need not be rare, and has to be screened first. That is more code.
_FEW_TOLERANT = 16
# A kernel may have that many in each of a few loops.
_LOOPS = 3
_WORD_BYTES = 4


class _Form(NamedTuple):
    """A kind of step. Its words in the table are its number, then its slots, then any of its own."""

    # "literal", "check", or an element-wise operation.
    operation: str
    # Those of its slots. A result comes first, and a check has its position, value, worst and details.
    types: tuple[DType, ...]
    kinds: int = 0


# A term, and those whose values it needs. A check needs its position, value, worst and details.
_Step = tuple[Term, list[Term]]


@dataclass(frozen=True)
class Replay:
    # The terms whose values the kernel must put into slots. A slot's offset counts the bytes of one lane.
    given: dict[Term, int]
    lane_bytes: int
    forms: tuple[_Form, ...]
    table: Array
    steps: Sequence[_Step]


class Run:
    """The `terms` that are about to be computed, operands first, given those that are `known`."""

    def __init__(self, terms: Sequence[Term], known: Container[Term], rare_paths: int) -> None:
        """The kernel has so many `rare_paths` already."""
        self._inner = {each for each in terms if each.kind in ("map", "check") and each not in known}
        self._outer = set(terms) - self._inner
        self._is_at_hand: dict[Term, bool] = {}
        self._known = known
        checks = [
            each for each in terms if each.kind == "check" and each in self._inner and self._suits(each)
        ]
        every = [
            one for each in checks for one in (each, *each.operands[2 + len(each.detail.operand_types) :])
        ]
        self.is_tolerant = any(each.operands[1].kind != "literal" for each in every)
        few = _FEW_TOLERANT if self.is_tolerant else _FEW
        # The checks that are left to the replay.
        self.deferred = dict.fromkeys(checks if len(every) > few or rare_paths >= _LOOPS * few else ())
        self._outer |= {each for each in self._is_at_hand if each in known}

    def _suits(self, check: Term) -> bool:
        """Not if a hit takes a loop, as for the operands of a matmul."""
        return bool(check.detail.kinds) and all(map(self._is_cheap, check.operands[1:]))

    def _is_cheap(self, needed: Term) -> bool:
        if needed in self._inner or needed in self._outer or needed.kind in ("literal", "integer"):
            return True
        if needed not in self._is_at_hand:
            self._is_at_hand[needed] = needed in self._known or (
                (needed.kind == "map" or (needed.kind == "check" and bool(needed.detail.kinds)))
                and all(map(self._is_cheap, needed.operands))
            )
        return self._is_at_hand[needed]

    def replay(self, argument_of: Callable[[Check], int]) -> Replay:
        """`argument_of` gives a site's place among the kernel's arguments."""

        def is_given(each: Term) -> bool:
            return each.kind != "literal" and (each in self._outer or each.kind not in ("map", "check"))

        def is_tested(each: Term) -> bool:
            return each.kind == "check" and (each in self.deferred or each not in self._inner)

        def needs(each: Term) -> Sequence[Term]:
            if is_tested(each):
                return term("integer", INT64, integers=each.integers), *each.operands
            return each.operands[:1] if each.kind == "check" else each.operands

        # A check has the value of what it tests.
        values: dict[Term, Term] = {}
        steps: list[_Step] = []
        for each in walk(self.deferred, lambda each: not is_given(each), needs):
            values[each] = values[each.operands[0]] if each.kind == "check" and not is_given(each) else each
            if not is_given(each) and (each.kind != "check" or is_tested(each)):
                count = 3 + len(each.detail.operand_types) if each.kind == "check" else None
                steps.append((each, [values[one] for one in needs(each)[:count]]))
        return _assembled([each for each in values if is_given(each)], steps, argument_of)


def _assembled(
    given: Collection[Term], steps: Sequence[_Step], argument_of: Callable[[Check], int]
) -> Replay:
    last_use = {operand: number for number, (_, operands) in enumerate(steps) for operand in operands}
    slots: dict[Term, int] = {}
    free: dict[int, list[int]] = {size: [] for size in (1, 2, 4, 8)}
    forms: dict[_Form, int] = {}
    words: list[int] = []
    used = 0

    def allocate(each: Term) -> int:
        nonlocal used
        size = each.dtype.itemsize
        slots[each], used = (free[size].pop(), used) if free[size] else (used, used + size)
        return slots[each]

    places = {each: allocate(each) for each in given}
    for number, (each, operands) in enumerate(steps):
        types, sources = tuple(one.dtype for one in operands), [slots[one] for one in operands]
        for one in dict.fromkeys(operands):
            if last_use[one] == number:
                free[one.dtype.itemsize].append(slots[one])
        if each.kind == "check":
            form, own = _Form("check", types, each.detail.kinds), [*sources, argument_of(each.detail)]
        elif each.kind == "literal":
            form, own = _Form("literal", (each.dtype,)), [allocate(each), *divmod(each.detail, 1 << 32)]
        else:
            form, own = _Form(each.detail, (each.dtype, *types)), [allocate(each), *sources]
        words += [forms.setdefault(form, len(forms)), *own]
    return Replay(places, used, tuple(forms), np.array(words, np.uint32), steps)


class Probe:
    """Gathers what the deferred checks test, so that one branch serves them all."""

    def __init__(self) -> None:
        self._totals: dict[tuple[DType, int], Value] = {}

    def take(self, value: Value, kinds: int) -> None:
        # An Inf spoils only the second of these sums, and a NaN both.
        builder, key = value.builder, (value.dtype, value.lanes)
        total = self._totals[key] if key in self._totals else builder.constant(0, *key)
        self._totals[key] = total + abs(value) if kinds == NAN else builder.fma(value, 0, total)

    def hits(self) -> list[Value]:
        """Masks of the lanes that may be of a forbidden kind."""
        return [each.differs(each) for each in self._totals.values()]


def run(
    replay: Replay, table: Buffer, status: Buffer, values: Sequence[Value], lanes: int, active: Value | None
) -> None:
    """`values` are those of `replay.given`, and `table` holds `replay.table`."""
    builder = values[0].builder
    slots = builder.scratch(replay.lane_bytes * lanes)
    for place, value in zip(replay.given.values(), values, strict=True):
        stored = conversion.to_memory(value)
        builder.store(slots, place * lanes, builder.coerce(stored, stored.dtype, lanes))
    width = min(lanes, builder.machine.vector_bytes // 4)
    sizes = (
        builder.coerce(each, INT64)
        for each in (len(replay.steps), lanes, lanes if active is None else active)
    )
    builder.call(
        _interpreter(builder.machine, replay.forms, width),
        [table, builder.arguments(), status, slots, *sizes],
    )


@lru_cache(maxsize=64)
def _interpreter(machine: Machine, forms: tuple[_Form, ...], width: int) -> Kernel:
    builder = Builder(machine, is_routine=True)
    table, arguments, status, slots = (builder.buffer_parameter() for _ in range(4))
    steps, lanes, active = (builder.integer_parameter() for _ in range(3))

    def perform(form: _Form, entry: Buffer, first: Value) -> int:
        """Gives the words of the step."""

        def word(number: int) -> Value:
            return builder.load(entry, (1 + number) * _WORD_BYTES, UINT32).convert(INT64)

        def offset(number: int) -> Value:
            return word(number) * lanes + first * form.types[number].itemsize

        def read(number: int) -> Value:
            stored = builder.load(slots, offset(number), conversion.memory_type(form.types[number]), width)
            return conversion.from_memory(stored, form.types[number])

        count = len(form.types)
        if form.operation == "check":
            value = conversion.widen(read(1), form.types[1])
            with builder.when(reporting.is_suspect(value, form.kinds), rare=True):
                is_live = builder.first_lanes(active - first, width, INT64)
                reporting.examine(
                    status,
                    builder.load(arguments, word(count) * 8, INT64),
                    form.kinds,
                    value,
                    partial(read, 2),
                    lambda wrong: wrong & is_live,
                    lambda: [read(0), *map(read, range(3, count))],
                )
            return count + 2
        if form.operation == "literal":
            bits = (word(1) << 32 | word(2)).bitcast(UINT64).convert(dtypes.unsigned_like(form.types[0]))
            builder.store(slots, offset(0), builder.coerce(bits, bits.dtype, width))
            return count + 3
        result = arithmetic.compute(
            form.operation, list(map(read, range(1, count))), form.types[-1], form.types[0]
        )
        builder.store(slots, offset(0), conversion.to_memory(result))
        return count + 1

    with builder.loop(0, active, width) as first:
        cursor = builder.variable(builder.constant(0))
        with builder.loop(0, steps):
            entry = builder.moved(table, cursor.get())
            number = builder.load(entry, 0, UINT32)
            for candidate, form in enumerate(forms):
                with builder.when(number.equals(candidate)):
                    length = perform(form, entry, first)
                    cursor.set(cursor.get() + length * _WORD_BYTES)
    return builder.kernel
