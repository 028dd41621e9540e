"""An artifact, loaded for a GPU. Its instructions are read here, and become the driver's launches."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from inloco._artifact.artifact import Artifact
from inloco._artifact.instructions import (
    ARITHMETIC,
    WORD_LIMIT,
    Base,
    Header,
    Instruction,
    Opcode,
    Operand,
    decoded,
)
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
# They are pointers, but for variables that hold a number, and the host array of the `COUNTS`.
Bases = dict[Hashable, Any]
STATUS, SCRATCH, COUNTS = "status", "scratch", "counts"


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
    """An instruction, with the table's words filled in."""

    opcode: int
    # For a launch, its kernel.
    target: Any
    # The number of the step to which it may jump.
    jump: int
    operands: list[int | Reference]


@dataclass
class Readback:
    """A word that the host must read, once all that comes before has been launched."""

    pointer: Pointer
    value: int = 0


@dataclass(frozen=True, eq=False)
class Piece:
    """A kernel's passes, or an outer loop."""

    steps: list[Step]
    # The positions of the call's arrays that it uses.
    positions: frozenset[int]
    # Whether its commands depend on data.
    is_dynamic: bool
    # How many commands and marks it unrolls to, and how many marks come before it in the script.
    commands: int
    marks: int
    earlier_marks: int


@dataclass(frozen=True, eq=False)
class Script:
    """An artifact at the sizes of one call."""

    pieces: list[Piece]
    scratch_bytes: int
    distances: Sequence[Distance]
    marks: int


def unrolled(steps: Sequence[Step], bases: Bases) -> Iterator[Command | Readback | None]:
    """A mark, None, comes before each step of a loop and after its last. `bases` gets the variables."""
    number = 0
    while number < len(steps):
        (opcode, target, jump, operands), number = steps[number], number + 1
        values: list[Any] = [
            _moved(bases[each[0]], each[1]) if type(each) is tuple else each for each in operands
        ]
        if opcode == Opcode.LAUNCH:
            if values[0]:
                yield Command(target, values[0], values[1:])
        elif opcode == Opcode.AIM:
            count, whole, first, odd, even, start, stride = values
            block = odd if (whole - count) % 2 else even
            bases[target] = first if first and not count else _moved(block, start + count * stride)
        elif opcode in (Opcode.LOOP, Opcode.NEXT):
            yield None
            bases[target] = 0 if opcode == Opcode.LOOP else bases[target] + 1
            if (bases[target] < values[0]) == (opcode == Opcode.NEXT):
                number = jump
        elif opcode in (Opcode.BRANCH, Opcode.WHILE):
            if not values[0]:
                number = jump
                yield from [None] * (opcode == Opcode.WHILE)
        elif opcode == Opcode.READ:
            yield (readback := Readback(values[0]))
            bases[target] = readback.value
        elif opcode == Opcode.WRITE:
            bases[COUNTS][values[0] // INT64.itemsize] = values[1]
        elif type(values[0]) is tuple:
            bases[target] = _moved(*values)
        else:
            bases[target] = (ARITHMETIC[opcode](*values) + (1 << 63)) % (1 << 64) - (1 << 63)


def _moved(base: Pointer | int, offset: int) -> Pointer | int:
    return base + offset if isinstance(base, int) else (base[0], base[1] + offset)


def _counts(steps: Iterable[Step]) -> tuple[int, int]:
    """The most commands that `unrolled` gives, and the most marks."""
    commands, marks, turns = 0, 0, [1]
    for opcode, _, _, (first, *_) in steps:
        if opcode == Opcode.LAUNCH:
            commands += turns[-1]
        elif opcode == Opcode.LOOP:
            marks += turns[-1]
            turns.append(turns[-1] * (max(first, 0) if isinstance(first, int) else WORD_LIMIT))
        elif opcode == Opcode.NEXT:
            marks += turns.pop()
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
            steps = self._steps(instructions, table)
            commands, more = _counts(steps)
            pieces.append(Piece(steps, positions, is_dynamic, commands, more, marks))
            marks += more
        size = table[Header.SCRATCH_BYTES]
        return Table(Script(pieces, size, distances, marks), size)

    def resized(self, words: Script, sizes: Mapping[Symbol, int]) -> Table | None:
        return self.table(sizes, 0, words.distances)

    def _steps(self, instructions: Sequence[Instruction], table: Sequence[int]) -> list[Step]:
        steps: list[Step] = []
        # By the word at which an instruction ends, the number of the step that follows.
        numbers = {}
        for opcode, target, immediate, operands, end in instructions:
            values = [self._value(each, table) for each in operands]
            if opcode == Opcode.WRITE:
                # The counts stay on the host.
                steps.append(Step(opcode, target, end, [table[operands[0][1]], values[1]]))
            elif opcode != Opcode.LAUNCH:
                steps.append(Step(opcode, target, end + immediate, values))
            elif values[1]:
                steps.append(Step(opcode, self._kernels[operands[0][1]], end, [values[1], *values[3:]]))
            numbers[end] = len(steps)
        return [each._replace(jump=numbers[each.jump]) for each in steps]

    def _value(self, operand: Operand, table: Sequence[int]) -> int | Reference:
        base, word = operand
        if base == Base.ZERO:
            return (operand, 0) if word in self._weights else table[word]
        if base >= Base.FIRST_ARRAY:
            return base - Base.FIRST_ARRAY, table[word]
        return {Base.STATUS: STATUS, Base.ARENA: SCRATCH}.get(base, base), table[word]


def _positions(instructions: Iterable[Instruction]) -> frozenset[int]:
    bases = {base for each in instructions if each.opcode != Opcode.WRITE for base, _ in each.operands}
    return frozenset(base - Base.FIRST_ARRAY for base in bases if base >= Base.FIRST_ARRAY)


def _is_dynamic(piece: Sequence[Instruction]) -> bool:
    """Whether it reads data, or has a count or a cursor that an earlier piece has left."""
    own = {each.target for each in piece} - {each.target for each in piece if each.opcode == Opcode.READ}
    return any(base < 0 and base not in own for each in piece for base, _ in each.operands)
