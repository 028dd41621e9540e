"""A plan as the table of 64-bit words that `native.ll` runs.

    header    distances, launches, threads to start (0: keep the GIL), most arguments of a launch
    distance  base, other base, least, range: run only if base - other - least is in 0..range, unsigned
    launch    function, units, threads, arguments, the lowest site from here on; then a base and an
              addend for each argument

Base 0 is zero, base 1 the run's status words, and the others are the arrays passed: the arena first.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.memory import LINE_BYTES, address_of
from inloco._base.symbolic import Integer, Symbol, evaluate
from inloco._compiler.plan import Plan
from inloco._runtime.aliasing import Distance
from inloco._schedule.emitter import PASS, STATUS
from inloco._schedule.stage import Check, Storage

_STATUS, _ARENA, _FIRST_ARRAY = 1, 2, 3
# Operations on elements that make a thread worth its hand-over: about 5 µs.
_WORK_PER_THREAD = 150_000
# A run this short keeps the GIL, since taking it back can cost far more than the run.
_BRIEF_WORK = 100_000


@dataclass(frozen=True)
class Table:
    words: Array
    scratch_bytes: int


class Executable:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        runs = [
            (launch, each, len(launch.passes) - number)
            for launch in plan.launches
            for number, each in enumerate(launch.passes, 1)
        ]
        found = [[each for each in launch.arguments if isinstance(each, Check)] for launch, *_ in runs]
        # A check's site is its place in this list, from 1.
        self.checks = sorted(dict.fromkeys(chain.from_iterable(found)), key=lambda check: check.order)
        self._sites = {check: site for site, check in enumerate(self.checks, 1)}
        lowest = [min(map(self._sites.__getitem__, checks), default=len(self.checks) + 1) for checks in found]
        # Each word is an entry of one short list: the distinct expressions, then the slots' offsets, then
        # the thread counts. A new shape evaluates that list and gathers.
        self._expressions: dict[Integer, int] = {}
        self._slots = [list({self._number(storage.size) for storage in slot}) for slot in plan.slots]
        self._loads = list(
            dict.fromkeys((self._number(each.units), self._number(each.work)) for _, each, _ in runs)
        )
        load_numbers = {load: number for number, load in enumerate(self._loads)}
        slot_of = {storage: number for number, slot in enumerate(plan.slots) for storage in slot}
        picks: list[int] = []
        self._launch_work = [self._number(each.work) for _, each, _ in runs]
        for (launch, run, remaining), earliest in zip(
            runs, list(accumulate(reversed(lowest), min))[::-1], strict=True
        ):
            load = load_numbers[self._number(run.units), self._number(run.work)]
            threads = load - len(self._loads)
            picks += [
                self._number(launch.address),
                self._number(run.units),
                threads,
                self._number(len(launch.arguments)),
                self._number(earliest),
            ]
            for argument in launch.arguments:
                if isinstance(argument, Storage) and argument in slot_of:
                    picks += [self._number(_ARENA), slot_of[argument] - len(self._slots) - len(self._loads)]
                else:
                    picks += map(
                        self._number, self._base_and_addend(remaining if argument is PASS else argument)
                    )
        self._picks = np.array(picks, np.intp)
        self._most_arguments = max((len(launch.arguments) for launch in plan.launches), default=0)

    def _number(self, expression: Integer) -> int:
        return self._expressions.setdefault(expression, len(self._expressions))

    def _base_and_addend(self, argument: Storage | Check | Integer) -> tuple[int, Integer]:
        if isinstance(argument, Check):
            return 0, self._sites[argument]
        if not isinstance(argument, Storage):
            return 0, argument
        if argument is STATUS:
            return _STATUS, 0
        if argument.constant is not None:
            return 0, address_of(argument.constant)
        assert argument.position is not None
        return _FIRST_ARRAY + argument.position, 0

    def table(self, sizes: Mapping[Symbol, int], threads: int, distances: Sequence[Distance]) -> Table:
        values = [evaluate(expression, sizes) for expression in self._expressions]
        offsets = [0]
        for slot in self._slots:
            offsets.append(
                offsets[-1] + -(-max(values[number] for number in slot) // LINE_BYTES) * LINE_BYTES
            )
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
        return Table(np.concatenate([np.array(header, np.int64), entries[self._picks]]), offsets[-1])
