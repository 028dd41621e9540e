"""An artifact, loaded for a GPU. Its instructions are read here, and become the driver's launches."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from inloco._artifact.artifact import Artifact
from inloco._artifact.instructions import Base, Header, Instruction, Opcode, Operand, decoded
from inloco._base.dtypes import INT64, Array
from inloco._base.memory import address_of
from inloco._base.symbolic import Symbol
from inloco._devices import transfers
from inloco._devices.device import Command, Device, DeviceArray, Memory
from inloco._runtime.aliasing import Distance
from inloco._runtime.executable import Runnable, Table

# A block, and an offset into it.
Pointer = tuple[Memory, int]
# A base, and an offset from it. A base is an array's position, a variable, a weight, `STATUS` or `SCRATCH`.
Reference = tuple[Hashable, int]
Bases = dict[Hashable, Pointer]
STATUS, SCRATCH = "status", "scratch"
_NOTHING = (Base.ZERO, Header.ZERO)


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
    cursor: int
    first: Reference | None
    odd: Reference
    even: Reference
    start: int
    stride: int


class ScanLoop(NamedTuple):
    steps: int
    aims: list[_Aim]
    body: list[Part]
    # For a while loop, the word that says after each step whether it goes on.
    going: Reference | None


class Branch(NamedTuple):
    flag: Reference
    # That at which it is taken.
    truth: bool
    body: list[Part]


Part = Step | ScanLoop | Branch


@dataclass
class Test:
    """A word that the host must read, once all that comes before has been launched."""

    pointer: Pointer
    holds: bool = False


@dataclass(frozen=True, eq=False)
class Piece:
    """A kernel's passes, or an outer loop."""

    parts: list[Part]
    # The positions of the call's arrays that it uses.
    positions: frozenset[int]
    # Whether its commands depend on data.
    is_dynamic: bool
    # How many commands it unrolls to, and how many marks come before it in the script.
    commands: int
    earlier_marks: int


@dataclass(frozen=True, eq=False)
class Script:
    """An artifact at the sizes of one call."""

    pieces: list[Piece]
    scratch_bytes: int
    distances: Sequence[Distance]
    commands: int
    marks: int


def unrolled(parts: Iterable[Part], bases: Bases) -> Iterator[Command | Test | None]:
    """A mark, None, comes before each step of a loop and after its last. `bases` is read at each command."""
    for part in parts:
        if isinstance(part, Step):
            yield part.command(bases)
        elif isinstance(part, Branch):
            yield (test := Test(_pointer(part.flag, bases)))
            yield from unrolled(part.body if test.holds == part.truth else (), bases)
        else:
            yield from _steps(part, bases)
            yield None


def _steps(loop: ScanLoop, bases: Bases) -> Iterator[Command | Test | None]:
    for step in range(loop.steps):
        yield None
        for cursor, first, odd, even, start, stride in loop.aims:
            block = odd if (loop.steps - step) % 2 else even
            bases[cursor] = (
                _pointer(first, bases)
                if first and not step
                else _pointer(block, bases, start + step * stride)
            )
        yield from unrolled(loop.body, bases)
        if loop.going:
            yield (test := Test(_pointer(loop.going, bases)))
            if not test.holds:
                return


def _counts(parts: Iterable[Part]) -> tuple[int, int]:
    """The most commands that `unrolled` gives, and the most marks."""
    commands = marks = 0
    for part in parts:
        if isinstance(part, Step):
            commands += 1
        else:
            steps, inner = part.steps if isinstance(part, ScanLoop) else 1, _counts(part.body)
            commands, marks = commands + steps * inner[0], marks + steps * (inner[1] + 1) + 1
    return commands, marks


class DeviceExecutable(Runnable):
    """Its kernels are loaded, and its weights lie on the device, for as long as it lives."""

    def __init__(self, artifact: Artifact, device: Device) -> None:
        super().__init__(artifact)
        self.device, self._start = device, np.frombuffer(artifact.table, INT64)
        sources: Any = artifact.kernels
        self._kernels = dict(enumerate(map(device.load, sources), Header.WORDS))
        self._weights = {
            word: _weight(device, each)
            for word, each in enumerate(artifact.constants, Header.WORDS + len(sources))
        }
        self.weights: Bases = {
            (Base.ZERO, word): (each.copy.memory, each.copy.offset) for word, each in self._weights.items()
        }
        words = memoryview(artifact.instructions).cast("i")
        first = self._start.item(Header.BODY)
        pieces = [list(decoded(words, first + a, first + b)) for a, b in pairwise(artifact.pieces)]
        self._pieces = [(each, _positions(each), _is_dynamic(each)) for each in pieces]
        self.positions: frozenset[int] = frozenset().union(*(each for _, each, _ in self._pieces))

    def table(self, sizes: Mapping[Symbol, int], threads: int, distances: Sequence[Distance]) -> Table | None:
        if (table := self._evaluated(sizes, self._start)) is None:
            return None
        pieces, marks = [], 0
        for instructions, positions, is_dynamic in self._pieces:
            parts = self._parts(iter(instructions), table)
            commands, more = _counts(parts)
            pieces.append(Piece(parts, positions, is_dynamic, commands, marks))
            marks += more
        size = table[Header.SCRATCH_BYTES]
        return Table(Script(pieces, size, distances, sum(each.commands for each in pieces), marks), size)

    def resized(self, words: Script, sizes: Mapping[Symbol, int]) -> Table | None:
        return self.table(sizes, 0, words.distances)

    def _parts(self, instructions: Iterator[Instruction], table: Sequence[int]) -> list[Any]:
        """Takes them up to the end of the loop that they are in, whose aims come first and its test last."""
        parts: list[Any] = []
        flag, truth = None, True
        for opcode, target, _, operands, _ in instructions:
            values: list[Any] = [self._value(each, table) for each in operands]
            if opcode == Opcode.LAUNCH and values[1]:
                parts.append(Step(self._kernels[operands[0][1]], values[1], values[3:]))
            elif opcode == Opcode.AIM:
                parts.append(_Aim(target, None if operands[2] == _NOTHING else values[2], *values[3:]))
            elif opcode == Opcode.READ:
                # It is for the `WHILE` before a loop's end, or for a `BRANCH` around a loop of one step.
                flag, truth = values[0], True
            elif opcode == Opcode.EQUAL:
                truth = False
            elif opcode == Opcode.LOOP:
                inner = self._parts(instructions, table)
                aims = [each for each in inner if isinstance(each, _Aim)]
                loop = ScanLoop(values[0], aims, inner[len(aims) : -1], inner[-1])
                parts.append(Branch(flag, truth, [loop]) if flag else loop)
                flag = None
            elif opcode == Opcode.NEXT:
                return [*parts, flag]
        return parts

    def _value(self, operand: Operand, table: Sequence[int]) -> int | Reference:
        base, word = operand
        if base == Base.ZERO:
            return (operand, 0) if word in self._weights else table[word]
        if base >= Base.FIRST_ARRAY:
            return base - Base.FIRST_ARRAY, table[word]
        return {Base.STATUS: STATUS, Base.ARENA: SCRATCH}.get(base, base), table[word]


def _positions(instructions: Iterable[Instruction]) -> frozenset[int]:
    bases = {base for each in instructions for base, _ in each.operands}
    return frozenset(base - Base.FIRST_ARRAY for base in bases if base >= Base.FIRST_ARRAY)


def _is_dynamic(piece: Sequence[Instruction]) -> bool:
    """Whether it tests data, or follows a cursor that an earlier while loop has left."""
    own = {each.target for each in piece if each.opcode in (Opcode.AIM, Opcode.LOOP)}
    return any(base < 0 and base not in own for each in piece for base, _ in each.operands)
