"""A plan as launches for a GPU: what `executable.py` is for the CPU."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from inloco._base.dtypes import Array
from inloco._base.memory import address_of
from inloco._base.symbolic import Symbol
from inloco._compiler.kernels import Launch
from inloco._compiler.plan import Loop, Plan
from inloco._compiler.scan_loops import Cursor
from inloco._devices import transfers
from inloco._devices.device import ALIGNMENT, Command, Device, DeviceArray, Memory
from inloco._runtime.aliasing import Distance
from inloco._runtime.executable import Runnable, Table
from inloco._schedule.addresses import PASS, STATUS, WORKSPACE, Argument
from inloco._schedule.stage import Check, Storage
from inloco._source.source import Source

# A block, and an offset into it.
Pointer = tuple[Memory, int]
# A base, and an offset from it. A base is an array's position, a cursor, a weight, `STATUS` or `SCRATCH`.
Reference = tuple[Hashable, int]
Bases = dict[Hashable, Pointer]
SCRATCH = "scratch"


@dataclass(frozen=True, eq=False)
class _Weight:
    # Kept so that nothing else comes to lie at the address under which it is filed.
    original: Array
    copy: DeviceArray


_weights: weakref.WeakValueDictionary[Hashable, _Weight] = weakref.WeakValueDictionary()


def _weight(device: Device, array: Array) -> _Weight:
    key = (device, address_of(array), array.shape, array.strides, array.itemsize)
    return _weights.get(key) or _weights.setdefault(key, _Weight(array, transfers.send(device, array)))


class Step(NamedTuple):
    """One pass of a kernel."""

    kernel: Any
    groups: int
    arguments: list[int | Reference]

    def command(self, bases: Bases) -> Command:
        arguments = [_pointer(each, bases) if isinstance(each, tuple) else each for each in self.arguments]
        return Command(self.kernel, self.groups, arguments)


def _pointer(reference: Reference, bases: Bases, further: int = 0) -> Pointer:
    memory, start = bases[reference[0]]
    return memory, start + reference[1] + further


class _Aim(NamedTuple):
    cursor: Cursor
    first: Reference | None
    odd: Reference
    even: Reference
    start: int
    stride: int


class ScanLoop(NamedTuple):
    steps: int
    aims: list[_Aim]
    body: list[Step | ScanLoop]


@dataclass(frozen=True, eq=False)
class Piece:
    """A kernel's passes, or an outer loop."""

    launches: range
    parts: list[Step | ScanLoop]
    # The positions of the call's arrays that it uses.
    positions: frozenset[int]
    # How many commands it unrolls to, and how many marks come before it in the script.
    commands: int
    earlier_marks: int


@dataclass(frozen=True, eq=False)
class Script:
    """A plan at the sizes of one call."""

    pieces: list[Piece]
    scratch_bytes: int
    distances: Sequence[Distance]
    commands: int
    marks: int


def unrolled(parts: Iterable[Step | ScanLoop], bases: Bases) -> Iterator[Command | None]:
    """A mark, None, comes before each step of a loop and after its last. `bases` is read at each command."""
    for part in parts:
        if isinstance(part, Step):
            yield part.command(bases)
            continue
        for step in range(part.steps):
            yield None
            for cursor, first, odd, even, start, stride in part.aims:
                block = odd if (part.steps - step) % 2 else even
                bases[cursor] = (
                    _pointer(first, bases)
                    if first and not step
                    else _pointer(block, bases, start + step * stride)
                )
            yield from unrolled(part.body, bases)
        yield None


def _counts(parts: Iterable[Step | ScanLoop]) -> tuple[int, int]:
    """How many commands `unrolled` gives, and how many marks."""
    commands = marks = 0
    for part in parts:
        if isinstance(part, Step):
            commands += 1
        else:
            inner = _counts(part.body)
            commands, marks = commands + part.steps * inner[0], marks + part.steps * (inner[1] + 1) + 1
    return commands, marks


class DeviceExecutable(Runnable):
    """Its kernels are loaded, and its weights lie on the device, for as long as it lives."""

    def __init__(self, plan: Plan, device: Device) -> None:
        super().__init__(plan)
        self.device = device
        launches = [each for launch in plan.launches for each in launch.variants]
        self._kernels = {
            each.code: device.load(each.code) for each in launches if isinstance(each.code, Source)
        }
        storages = _storages(plan, range(len(plan.launches)))
        self._weights = {
            each: _weight(device, each.constant) for each in storages if each.constant is not None
        }
        self.weights: Bases = {each: (it.copy.memory, it.copy.offset) for each, it in self._weights.items()}
        self.positions = _positions(storages)
        self._positions: dict[range, frozenset[int]] = {}
        sizes = [
            each for loop in plan.loops for cursor in loop.cursors for each in (cursor.start, cursor.stride)
        ]
        sizes += [loop.steps for loop in plan.loops]
        for launch in launches:
            sizes += [launch.workspace, *(each.units for each in launch.passes)]
            sizes += [
                each
                for each in launch.arguments
                if not isinstance(each, Storage | Check) and each is not PASS
            ]
        for each in sizes:
            self._number(each)

    def table(self, sizes: Mapping[Symbol, int], threads: int, distances: Sequence[Distance]) -> Table:
        plan = self.plan
        numbered, offsets = self._evaluated(sizes, ALIGNMENT)
        values = dict(zip(self._expressions, numbered, strict=True))

        def reference(storage: Storage) -> Reference:
            if storage in self._slot_of or storage is WORKSPACE:
                return SCRATCH, offsets[self._slot_of.get(storage, -1)]
            return (
                storage if storage.position is None or isinstance(storage, Cursor) else storage.position
            ), 0

        def word(argument: Argument) -> int | Reference:
            if isinstance(argument, Storage):
                return reference(argument)
            return self._sites[argument] if isinstance(argument, Check) else values[argument]

        def steps(launch: Launch) -> Iterator[Step]:
            assert isinstance(launch.code, Source)
            for done, run in enumerate(launch.passes, 1):
                left = len(launch.passes) - done
                if values[run.units]:
                    arguments = [left if each is PASS else word(each) for each in launch.arguments]
                    yield Step(self._kernels[launch.code], values[run.units], arguments)
            if launch.alternative:
                yield from steps(launch.alternative)

        def pieces(launches: range, loops: deque[Loop]) -> Iterator[tuple[range, list[Step | ScanLoop]]]:
            number = launches.start
            while number < launches.stop:
                if loops and loops[0].launches.start == number:
                    loop = loops.popleft()
                    aims = [
                        _Aim(
                            each,
                            None if each.first is None else reference(each.first),
                            reference(each.odd),
                            reference(each.even),
                            values[each.start],
                            values[each.stride],
                        )
                        for each in loop.cursors
                    ]
                    body = [part for _, parts in pieces(loop.launches, loops) for part in parts]
                    yield loop.launches, [ScanLoop(values[loop.steps], aims, body)]
                    number = loop.launches.stop
                else:
                    yield range(number, number + 1), list(steps(plan.launches[number]))
                    number += 1

        made, marks = [], 0
        for launches, parts in pieces(range(len(plan.launches)), deque(plan.loops)):
            commands, more = _counts(parts)
            made.append(Piece(launches, parts, self._positions_in(launches), commands, marks))
            marks += more
        size = offsets[-1] + max((values[launch.workspace] for launch in plan.launches), default=0)
        return Table(Script(made, size, distances, sum(each.commands for each in made), marks), size)

    def _positions_in(self, launches: range) -> frozenset[int]:
        if launches not in self._positions:
            self._positions[launches] = _positions(_storages(self.plan, launches))
        return self._positions[launches]


def _storages(plan: Plan, launches: range) -> list[Storage]:
    """Those that the launches use, and those at which the cursors of their loops are aimed."""
    used: list[Any] = [each for number in launches for each in plan.launches[number].arguments]
    for loop in plan.loops:
        if loop.launches.start in launches:
            used += [each for cursor in loop.cursors for each in (cursor.first, cursor.odd, cursor.even)]
    return [each for each in used if isinstance(each, Storage) and each is not STATUS]


def _positions(storages: Iterable[Storage]) -> frozenset[int]:
    return frozenset(
        each.position for each in storages if each.position is not None and not isinstance(each, Cursor)
    )
