"""A plan as the table of 64-bit words that `native.ll` runs.

    header    distances, launches, threads to start (0: keep the GIL), most arguments of a launch
    distance  base, other base, least, range: run only if base - other - least is in 0..range, unsigned
    launch    function, units, threads, arguments, the lowest site from here on; then a base and an
              addend for each argument

Base 0 is zero, base 1 the run's status words, and the others are the arrays passed: the arena first.
Negative bases are the counters and cursors of loops; "most arguments" covers their number too. A loop is
three launches of pseudo-functions around those of its body, with the number of steps for units:

    0, enter  the counter's base
    1, head   the counter's base; for each cursor its base, first, odd, even, start and stride
    2, tail   the counter's base, and the words and launches from here to the head
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from inloco._artifact.image import Image
from inloco._base.dtypes import UINT8, Array
from inloco._base.errors import ShapeError
from inloco._base.memory import LINE_BYTES, address_of, aligned_empty
from inloco._base.symbolic import Integer, Symbol, evaluate
from inloco._compiler.plan import Loop, Plan
from inloco._compiler.scan_loops import Cursor
from inloco._runtime.aliasing import Distance
from inloco._runtime.code import Code
from inloco._schedule.addresses import PASS, STATUS, Argument
from inloco._schedule.stage import Check, Storage

_STATUS, _ARENA, _FIRST_ARRAY = 1, 2, 3
_ENTER, _HEAD, _TAIL = range(3)
_RECORD_WORDS = 5
# What a step of a loop costs besides its kernels, in operations on elements.
_STEP_WORK = 1000
# Operations on elements that make a thread worth its hand-over: about 5 µs.
_WORK_PER_THREAD = 150_000
# A run this short keeps the GIL, since taking it back can cost far more than the run.
_BRIEF_WORK = 100_000


def new_arena(size: int) -> Array:
    try:
        return aligned_empty((size,), UINT8)
    except MemoryError:
        raise _too_large(size) from None


def _too_large(size: int) -> ShapeError:
    return ShapeError(f"there is not enough memory for the {size} bytes of its intermediate values")


@dataclass(frozen=True)
class Table:
    # On a GPU, a `Script`.
    words: Any
    scratch_bytes: int
    is_atomic: bool = False


@dataclass(frozen=True)
class _Record:
    function: int
    units: Integer
    work: Integer
    arguments: Sequence[Argument]
    # How many times it runs.
    turns: Integer = 1

    @property
    def words(self) -> int:
        return _RECORD_WORDS + 2 * len(self.arguments)


class Runnable(ABC):
    """A plan that is ready for the sizes of a call, on the CPU or on a GPU."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        found = (each for launch in plan.launches for each in launch.arguments if isinstance(each, Check))
        # A check's site is its place in this list, from 1.
        self.checks = sorted(dict.fromkeys(found), key=lambda check: check.order)
        self._sites = {check: site for site, check in enumerate(self.checks, 1)}
        self._expressions: dict[Integer, int] = {}
        self._slots = [list({self._number(storage.size) for storage in slot}) for slot in plan.slots]
        self._slot_of = {storage: number for number, slot in enumerate(plan.slots) for storage in slot}

    @abstractmethod
    def table(self, sizes: Mapping[Symbol, int], threads: int, distances: Sequence[Distance]) -> Table: ...

    def _number(self, expression: Integer) -> int:
        return self._expressions.setdefault(expression, len(self._expressions))

    def _evaluated(self, sizes: Mapping[Symbol, int], alignment: int) -> tuple[list[int], list[int]]:
        """The values of the numbered expressions; and the offsets of the slots, then their end."""
        values = [evaluate(expression, sizes) for expression in self._expressions]
        offsets = [0]
        for slot in self._slots:
            offsets.append(offsets[-1] + -(-max(values[number] for number in slot) // alignment) * alignment)
        if offsets[-1] >> 62:
            raise _too_large(offsets[-1])
        return values, offsets


class Executable(Runnable):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._code = Code(each.code for each in plan.launches if isinstance(each.code, Image))
        cursors = [cursor for loop in plan.loops for cursor in loop.cursors]
        self._cursors = {cursor: ~number for number, cursor in enumerate(cursors, len(plan.loops))}
        records: list[_Record] = []
        # The launches, words and records of each piece that can run by itself: a kernel, or an outer loop.
        self.pieces: list[tuple[range, int, int]] = []
        for launches, piece in self._pieces(range(len(plan.launches)), deque(enumerate(plan.loops)), 1):
            self.pieces.append((launches, sum(each.words for each in piece), len(piece)))
            records += piece
        found = [[each for each in record.arguments if isinstance(each, Check)] for record in records]
        lowest = [min(map(self._sites.__getitem__, checks), default=len(self.checks) + 1) for checks in found]
        # Each word is an entry of one short list: the distinct expressions, then the slots' offsets, then
        # the thread counts. A new shape evaluates that list and gathers.
        loads = [(self._number(each.units), self._number(each.work)) for each in records]
        self._loads = list(dict.fromkeys(loads))
        load_numbers = {load: number for number, load in enumerate(self._loads)}
        slot_of = self._slot_of
        picks: list[int] = []
        self._launch_work = [self._number(each.work * each.turns) for each in records]
        for record, load, earliest in zip(
            records, loads, list(accumulate(reversed(lowest), min))[::-1], strict=True
        ):
            picks += [
                self._number(record.function),
                self._number(record.units),
                load_numbers[load] - len(self._loads),
                self._number(len(record.arguments)),
                self._number(earliest),
            ]
            for argument in record.arguments:
                if isinstance(argument, Storage) and argument in slot_of:
                    picks += [self._number(_ARENA), slot_of[argument] - len(self._slots) - len(self._loads)]
                else:
                    picks += map(self._number, self._base_and_addend(argument))
        self._picks = np.array(picks, np.intp)
        self._most_arguments = max(
            [len(plan.loops) + len(cursors), *(len(each.arguments) for each in records)]
        )

    def _pieces(
        self, launches: range, loops: deque[tuple[int, Loop]], turns: Integer
    ) -> Iterator[tuple[range, list[_Record]]]:
        """`loops` are those that have not been met yet."""
        number = launches.start
        while number < launches.stop:
            if loops and loops[0][1].launches.start == number:
                covered, records = loops[0][1].launches, self._loop(loops, turns)
            else:
                launch = self.plan.launches[number]
                covered, records = range(number, number + 1), []
                assert isinstance(launch.code, Image)
                address = self._code.address(launch.code)
                for done, run in enumerate(launch.passes, 1):
                    left = len(launch.passes) - done
                    arguments = [left if each is PASS else each for each in launch.arguments]
                    records.append(_Record(address, run.units, run.work, arguments, turns))
            yield covered, records
            number = covered.stop

    def _loop(self, loops: deque[tuple[int, Loop]], turns: Integer) -> list[_Record]:
        number, loop = loops.popleft()
        aims: list[Argument] = [~number]
        for each in loop.cursors:
            aims += [self._cursors[each], each.first or 0, each.odd, each.even, each.start, each.stride]
        records = [_Record(_HEAD, loop.steps, _STEP_WORK, aims, turns * loop.steps)]
        for _, piece in self._pieces(loop.launches, loops, turns * loop.steps):
            records += piece
        back = [~number, -sum(each.words for each in records), -len(records)]
        return [_Record(_ENTER, 0, 0, [~number]), *records, _Record(_TAIL, loop.steps, 0, back)]

    def _base_and_addend(self, argument: Argument) -> tuple[int, Integer]:
        if isinstance(argument, Check):
            return 0, self._sites[argument]
        if not isinstance(argument, Storage):
            return 0, argument
        if argument is STATUS:
            return _STATUS, 0
        if isinstance(argument, Cursor):
            return self._cursors[argument], 0
        if argument.constant is not None:
            return 0, address_of(argument.constant)
        assert argument.position is not None
        return _FIRST_ARRAY + argument.position, 0

    def table(self, sizes: Mapping[Symbol, int], threads: int, distances: Sequence[Distance]) -> Table:
        values, offsets = self._evaluated(sizes, LINE_BYTES)
        counts = [
            max(1, min(threads, values[units], values[work] // _WORK_PER_THREAD))
            for units, work in self._loads
        ]
        is_brief = sum(values[work] for work in self._launch_work) < _BRIEF_WORK
        header = [
            len(distances),
            len(self._launch_work),
            0 if is_brief else max(counts),
            self._most_arguments,
        ]
        for each in distances:
            header += [_FIRST_ARRAY + each.one, _FIRST_ARRAY + each.other, each.least, each.range]
        # Only estimates of work can pass 64 bits, and no word is one.
        entries = np.array([min(value, 1 << 62) for value in values] + offsets[:-1] + counts, np.int64)
        words = np.concatenate([np.array(header, np.int64), entries[self._picks]])
        return Table(words, offsets[-1], is_brief and not (self.checks or self.plan.loops))
