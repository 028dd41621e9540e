"""The local variables of a running `for` statement, and which of them it binds and reads."""

from __future__ import annotations

import ctypes
import inspect
import sys
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from inloco._tracing.capture.bytecode import Instruction, exception_entries, instructions
from inloco._tracing.capture.lost import UNBOUND
from inloco._tracing.capture.reachable import Place
from inloco._tracing.capture.rewriting import original_of

_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ENDING = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPING = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_COLLECTING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
# The places on the stack that each `for` holds.
_LOOP_DEPTH = 2 if sys.version_info >= (3, 15) else 1


@dataclass(frozen=True)
class ForStatement:
    bound: frozenset[str]
    # The variables that may be read before they are bound: from the start of a turn, and after the last.
    live_in_body: frozenset[str]
    live_after: frozenset[str]


def starting_statement(frame: FrameType) -> ForStatement | None:
    """The one whose iterator the frame is asking for. None in a comprehension, a generator or other code."""
    code = frame.f_code
    if code.co_flags & _SUSPENDING or not code.co_flags & inspect.CO_OPTIMIZED:
        return None
    original = original_of(code)
    return None if original is None else _statement(original, _loop_numbers(code).get(frame.f_lasti))


@lru_cache(maxsize=64)
def _loop_numbers(code: CodeType) -> dict[int, int]:
    """For each offset within a `GET_ITER` that starts a loop, how many loops come before that."""
    loops = [pair for pair in pairwise(instructions(code)) if pair[1].name == "FOR_ITER"]
    return {
        offset: number
        for number, (getter, loop) in enumerate(loops)
        if getter.name == "GET_ITER"
        for offset in range(getter.offset or 0, loop.offset or 0)
    }


@lru_cache(maxsize=256)
def _statement(code: CodeType, number: int | None) -> ForStatement | None:
    if number is None:
        return None
    flow = _Flow(code)
    start = [at for at, each in enumerate(flow.code) if each.name == "FOR_ITER"][number]
    end = flow.target(start)
    if any(flow.collects_beneath(start, at) for at in range(start, end)):
        return None
    live = flow.live()
    bound = frozenset(name for each in flow.code[start:end] for name, binds in _accesses(each) if binds)
    return ForStatement(bound, live[start + 1], live[end])


def _accesses(instruction: Instruction) -> list[tuple[str, bool]]:
    """The variables that it uses, in order, each with whether it is bound. Some instructions have two."""
    name = instruction.name
    if not any(each in name for each in ("_FAST", "_DEREF", "_CLOSURE")):
        return []
    if isinstance(instruction.value, tuple):
        return list(
            zip(instruction.value, (name.startswith("STORE"), name.endswith("STORE_FAST")), strict=True)
        )
    return [(instruction.value, name.startswith("STORE"))]


class _Flow:
    """The control flow of a code object, by the numbers of its instructions."""

    def __init__(self, code: CodeType) -> None:
        self.code = instructions(code)
        self._cells = frozenset((*code.co_cellvars, *code.co_freevars))
        self._handlers = exception_entries(code)
        self._numbers = {0: 0} | {each.end: number for number, each in enumerate(self.code, 1)}

    def target(self, at: int) -> int:
        return self._numbers[self.code[at].value]

    def collects_beneath(self, loop: int, at: int) -> bool:
        """Whether that instruction adds to a result that lies beneath the loop, as a comprehension's does."""
        if self.code[at].name not in _COLLECTING:
            return False
        around = sum(
            self.code[each].name == "FOR_ITER" and self.target(each) > at for each in range(loop, at)
        )
        return around * _LOOP_DEPTH < self.code[at].argument

    def _successors(self, at: int) -> list[int]:
        name, offset = self.code[at].name, self.code[at].offset
        found = [self._numbers[each.target] for each in self._handlers if each.start <= offset < each.end]
        found += [self.target(at)] if self.code[at].is_jump else []
        return found if name in _ENDING or name in _ALWAYS_JUMPING else [*found, at + 1]

    def live(self) -> list[frozenset[str]]:
        """The variables that are live before each instruction. A closure may read a cell after the return."""
        successors = list(map(self._successors, range(len(self.code))))
        live, before = [frozenset[str]()] * (len(self.code) + 1), None
        while live != before:
            before = list(live)
            for at, instruction in reversed(list(enumerate(self.code))):
                names = self._cells if instruction.name in _ENDING else frozenset()
                names = names.union(*(live[each] for each in successors[at]))
                for name, binds in reversed(_accesses(instruction)):
                    names = names - {name} if binds else names | {name}
                live[at] = names
        return live


def local_place(frame: FrameType, name: str) -> Place:
    return Place(name, name, lambda: frame.f_locals.get(name, UNBOUND), partial(_bind, frame, name))


def _bind(frame: FrameType, name: str, value: Any) -> None:
    variables = frame.f_locals
    if variables.get(name, UNBOUND) is not value:
        variables[name] = value
        # Before 3.13, that is only a copy.
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
