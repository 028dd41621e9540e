"""Replacing instructions in CPython's code objects. Jumps, handlers and line numbers follow."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from types import CodeType
from typing import Any, NamedTuple

# Kinds of entry in a table of lines, as `InternalDocs/code_objects.md` of CPython has them.
_LONG_FORM, _NO_LOCATION = 14, 15
_UNITS_PER_ENTRY = 8


class Instruction(NamedTuple):
    name: str
    argument: int = 0
    # The code units that the interpreter keeps behind it for its own use.
    caches: int = 0
    # What the argument stands for. That of a new `LOAD_CONST` is added to the constants.
    value: Any = None
    # Where an instruction of the original lay, and what part of the source it came from.
    offset: int | None = None
    positions: dis.Positions | None = None

    @property
    def end(self) -> int:
        """Where the next one of the original starts, with its prefixes. A jump to that one lands here."""
        assert self.offset is not None
        return self.offset + 2 * (1 + self.caches)

    @property
    def is_jump(self) -> bool:
        return dis.opmap[self.name] in dis.hasjrel


def instructions(code: CodeType) -> list[Instruction]:
    found = list(dis.get_instructions(code))
    ends = [each.offset for each in found[1:]] + [len(code.co_code)]
    return [
        Instruction(
            each.opname,
            each.arg or 0,
            (end - each.offset) // 2 - 1,
            each.argrepr if each.opname == "BINARY_OP" else each.argval,
            each.offset,
            each.positions,
        )
        for each, end in zip(found, ends, strict=True)
        if each.opname != "EXTENDED_ARG"
    ]


def exception_entries(code: CodeType) -> list[Any]:
    return list(dis.Bytecode(code).exception_entries)  # type: ignore[attr-defined]


def assembled(
    code: CodeType,
    replacements: Sequence[tuple[Instruction, Sequence[Instruction]]],
    converted: Callable[[Any], Any],
    stack: int,
) -> CodeType:
    """`code` with each of its instructions replaced, its constants `converted`, and `stack` more slots."""
    constants = list(map(converted, code.co_consts))
    flat: list[Instruction] = []
    # By old offset, that of its prefixes included: the number of the first instruction that replaces one.
    firsts: dict[int, int] = {}
    end = 0
    for old, new in replacements:
        firsts[end], end = len(flat), old.end
        for each in new:
            if each.name == "LOAD_CONST" and each.offset is None:
                constants.append(each.value)
                each = each._replace(argument=len(constants) - 1)
            flat.append(each._replace(positions=old.positions))
    firsts[end] = len(flat)
    flat, starts = _with_jumps(flat, firsts)
    handlers = bytearray()
    for entry in exception_entries(code):
        first, last, target = (starts[firsts[each]] for each in (entry.start, entry.end, entry.target))
        handlers += _handler(first, last - first, target, entry.depth << 1 | entry.lasti)
    return code.replace(
        co_code=b"".join(map(_encoded, flat)),
        co_consts=tuple(constants),
        co_stacksize=code.co_stacksize + stack,
        co_exceptiontable=bytes(handlers),
        co_linetable=bytes(_line_table(flat, code.co_firstlineno)),
    )


def _encoded(instruction: Instruction) -> bytes:
    *prefixes, last = instruction.argument.to_bytes(max(1, (instruction.argument.bit_length() + 7) // 8))
    units = [*((dis.EXTENDED_ARG, each) for each in prefixes), (dis.opmap[instruction.name], last)]
    return b"".join(map(bytes, units)) + bytes(2 * instruction.caches)


def _units(instruction: Instruction) -> int:
    return max(1, (instruction.argument.bit_length() + 7) // 8) + instruction.caches


def _with_jumps(flat: list[Instruction], firsts: dict[int, int]) -> tuple[list[Instruction], list[int]]:
    """Also gives where each starts. A jump that grows may need a prefix, which moves the others again."""
    jumps = [number for number, each in enumerate(flat) if each.is_jump]
    while True:
        starts, moved = list(accumulate(map(_units, flat), initial=0)), list(flat)
        for number in jumps:
            distance = abs(starts[firsts[flat[number].value]] - starts[number + 1])
            moved[number] = flat[number]._replace(argument=distance)
        if all(moved[number].argument == flat[number].argument for number in jumps):
            return flat, starts
        flat = moved


def _digits(number: int) -> list[int]:
    """In base 64, the lowest first."""
    return [number >> shift & 63 for shift in range(0, max(1, number.bit_length()), 6)]


def _continued(digits: list[int]) -> list[int]:
    return [*(digit | 64 for digit in digits[:-1]), digits[-1]]


def _handler(*numbers: int) -> bytes:
    first, *rest = (byte for number in numbers for byte in _continued(_digits(number)[::-1]))
    return bytes([first | 128, *rest])


def _line_table(flat: Sequence[Instruction], line: int) -> Iterator[int]:
    for instruction in flat:
        place = instruction.positions
        for left in range(_units(instruction), 0, -_UNITS_PER_ENTRY):
            head = 128 | min(left, _UNITS_PER_ENTRY) - 1
            if place is None or place.lineno is None:
                yield head | _NO_LOCATION << 3
                continue
            yield head | _LONG_FORM << 3
            step, line = place.lineno - line, place.lineno
            columns = (0 if each is None else each + 1 for each in (place.col_offset, place.end_col_offset))
            for number in (abs(step) << 1 | (step < 0), max(place.end_lineno or 0, line) - line, *columns):
                yield from _continued(_digits(number))
