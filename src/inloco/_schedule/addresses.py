"""A kernel's arguments, and the integers and addresses that follow from them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

from inloco._artifact.checks import Check
from inloco._artifact.encoding import stored
from inloco._base.dtypes import INT64, UINT64
from inloco._base.memory import LINE_BYTES
from inloco._base.symbolic import (
    Atom,
    Expression,
    Integer,
    Quotient,
    Step,
    Symbol,
    is_nonnegative,
    key_of,
    product,
    slope,
    total,
    variables_of,
)
from inloco._base.target import Machine
from inloco._kernel import conversion
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Kernel, Value
from inloco._schedule.access import Strip, lane_numbers
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Storage, Term, replaced
from inloco._schedule.stage import term as make_term

# Stands, among a kernel's arguments, for the words in which a run records a failure.
STATUS = Storage()
# Likewise for memory in which the passes of a kernel leave things for each other.
WORKSPACE = Storage()


# Stands for the number of passes of the kernel that are still to come.
PASS = Symbol("passes to come", 0)


Argument = Storage | Check | Integer
# Up to this, a factor is part of an addressing mode, and costs nothing as a constant.
_LARGEST_SCALE = 8


@stored
@dataclass(frozen=True)
class Pass:
    """One run of a kernel: how many independent pieces it has, and its operations in all."""

    units: Integer
    work: Integer


@dataclass(frozen=True)
class Schedule:
    kernel: Kernel
    # What each parameter receives. Expressions are evaluated before the launch.
    arguments: list[Argument]
    passes: tuple[Pass, ...]
    workspace: Integer = 0
    # On a GPU, a kernel for the sizes at which this one has no units.
    alternative: Schedule | None = None


@lru_cache(maxsize=1024)
def _by_variables(expression: Expression) -> dict[tuple[Atom, ...], Integer]:
    """For each product of the atoms that move with a loop, its factor, which is fixed for the launch."""
    parts: dict[tuple[Atom, ...], list[Integer]] = {}
    for monomial, coefficient in expression.terms.items():
        moving = tuple(atom for atom in monomial if variables_of([atom]))
        parts.setdefault(moving, []).append(
            product(atom for atom in monomial if atom not in moving) * coefficient
        )
    return {
        moving: total(parts[moving]) for moving in sorted(parts, key=lambda atoms: list(map(key_of, atoms)))
    }


class Addresses:
    def __init__(self, machine: Machine, shares_sizes: bool = False) -> None:
        """If it `shares_sizes`, fixed sizes and strides are arguments too: like layers get one text."""
        self.builder = Builder(machine)
        self.machine = machine
        self.shares_sizes = shares_sizes
        self._arguments: list[Argument] = []
        self._parameters: dict[Hashable, Any] = {}
        self._numbers: dict[Check, int] = {}
        self._local: dict[Storage, Buffer] = {}

    def finish(self, units: Integer, work: Integer, *earlier: Pass) -> Schedule:
        # What only rare paths use must be moved out of the loops, and that takes the other passes.
        self.builder.kernel.needs_few_passes &= STATUS not in self._parameters
        return Schedule(self.builder.kernel, self._arguments, (*earlier, Pass(units, work)))

    def reading(self, roots: Sequence[Term], opaque: Term, buffer: Buffer, offset: Integer) -> list[Term]:
        """`roots`, for which the values of `opaque` wait in the kernel's own `buffer`."""
        storage = Storage()
        self._local[storage] = buffer
        # It keeps all its variables, since a check drops from its index those that the value lacks.
        variables = sorted(opaque.free, key=key_of)
        return replaced(roots, opaque, make_term("load", opaque.dtype, (), storage, [offset, *variables]))

    def buffer(self, storage: Storage) -> Buffer:
        if storage in self._local:
            return self._local[storage]
        if storage not in self._parameters:
            self._parameters[storage] = self.builder.buffer_parameter()
            self._arguments.append(storage)
        buffer: Buffer = self._parameters[storage]
        return buffer

    def parameter(self, argument: Integer | Check) -> Value:
        """A number that is fixed for the launch."""
        if isinstance(argument, int):
            return self.builder.constant(argument)
        return self._parameter(argument, argument)

    def _parameter(self, argument: Integer | Check, role: Hashable) -> Value:
        if role not in self._parameters:
            self._parameters[role] = self.builder.integer_parameter()
            self._arguments.append(argument)
        value: Value = self._parameters[role]
        return value

    def argument_number(self, site: Check) -> int:
        """For code that finds an argument by itself."""
        if site not in self._numbers:
            self._numbers[site] = len(self._arguments)
            self._parameter(site, object())
        return self._numbers[site]

    def argument(self, expression: Integer, scope: Scope | None = None) -> Value:
        """A length or stride that the code gains little by knowing."""
        if self.shares_sizes and expression not in (0, 1) and not variables_of([expression]):
            # Sizes that happen to be equal stay apart, or that would show in the text.
            return self._parameter(expression, object())
        return self.integer(expression, scope or Scope())

    def integer(self, expression: Integer, scope: Scope) -> Value:
        if isinstance(expression, int) or all(symbol.extent is None for symbol in expression.symbols):
            return self.parameter(expression)
        if expression not in scope.values:
            scope.values[expression] = (
                self._atom(expression, scope)
                if isinstance(expression, Atom)
                else self._polynomial(expression, scope)
            )
        return scope.values[expression]

    def _polynomial(self, expression: Expression, scope: Scope) -> Value:
        summands = []
        for moving, factor in _by_variables(expression).items():
            values = [self.integer(atom, scope) for atom in moving]
            is_kept = isinstance(factor, int) and (
                abs(factor) <= _LARGEST_SCALE or any(value.lanes > 1 for value in values)
            )
            is_shared = self.shares_sizes and not is_kept
            values.append(
                self._parameter(factor, (expression, moving)) if is_shared else self.parameter(factor)
            )
            summands.append(reduce(Value.__mul__, values))
        # Scalars first, so that as little as possible is vector work.
        return reduce(Value.__add__, sorted(summands, key=lambda summand: summand.lanes))

    def _atom(self, atom: Atom, scope: Scope) -> Value:
        if isinstance(atom, Step):
            return (self.integer(atom.parts[0], scope) >= 0).convert(INT64)
        if isinstance(atom, Quotient):
            numerator, divisor = (self.integer(part, scope) for part in atom.parts)
            if is_nonnegative(atom.parts[0]):
                return (numerator.bitcast(UINT64) / divisor.bitcast(UINT64)).bitcast(INT64)
            # For n < 0, the floor of n / d is ~(~n / d).
            sign = numerator >> 63
            return ((numerator ^ sign).bitcast(UINT64) / divisor.bitcast(UINT64)).bitcast(INT64) ^ sign
        lanes = scope.lanes
        assert lanes is not None and atom == lanes.variable, f"{atom} has no value here"
        return lanes.first + lane_numbers(lanes.first, lanes.count, lanes.active)

    def strip(self, buffer: Buffer, offset: Integer, scope: Scope) -> Strip | Value:
        """The lanes' offsets as a strip if they are evenly spaced, else as a scalar or a vector."""
        lanes = scope.lanes
        rate = 0 if lanes is None else slope(offset, lanes.variable)
        if lanes is None or rate is None or rate == 0:
            return self.integer(offset, scope)
        start, stride = self.integer(offset - rate * lanes.variable, scope), self.integer(rate, scope)
        if start.lanes > 1 or stride.lanes > 1:
            return self.integer(offset, scope)
        return Strip(
            buffer,
            start + lanes.first * stride,
            rate if isinstance(rate, int) else stride,
            lanes.count,
            lanes.active,
        )

    def write(self, buffer: Buffer, offset: Integer, value: Value, scope: Scope) -> None:
        place, value = self.strip(buffer, offset, scope), conversion.to_memory(value)
        active = scope.lanes.active if scope.lanes else None
        if isinstance(place, Strip):
            place.store(self.builder.coerce(value, value.dtype, place.lanes))
        elif place.lanes == 1:
            # Of lanes that share an offset, the last wins.
            last = value.lanes - 1 if active is None else active - 1
            self.builder.store(buffer, place, self.builder.extract(value, last))
        else:
            self.builder.scatter(buffer, place, self.builder.coerce(value, value.dtype, place.lanes), active)

    def prefetch(self, access: Term, offset: Integer, scope: Scope) -> None:
        """Asks for the lines that `access` would touch at `offset`, if its lanes run forward evenly."""
        strip = self.strip(self.buffer(access.detail), offset, scope)
        if isinstance(strip, Strip) and isinstance(strip.stride, int):
            for ahead in range(0, strip.lanes * strip.stride, LINE_BYTES):
                self.builder.prefetch(strip.buffer, strip.offset + ahead)

    def prefetch_lines(self, access: Term, scope: Scope, count: int, ahead: int = 0, level: int = 1) -> None:
        """Asks for `count` lines from `ahead` bytes past one element, if the term is one of memory."""
        if access.kind in ("load", "store"):
            first = self.builder.moved(self.buffer(access.detail), self.integer(access.integers[0], scope))
            for line in range(count):
                self.builder.prefetch(first, self.builder.constant(ahead + line * LINE_BYTES), level)

    @contextmanager
    def work_units(self, extents: Sequence[Integer]) -> Iterator[tuple[list[Value], Value, Value]]:
        """Walks this thread's units of a box, a row at a time: the row's position, and a range within it."""
        builder, kernel = self.builder, self.builder.kernel
        if len(extents) == 1:
            yield [], kernel.begin, kernel.end
            return
        *outer, length = map(self.argument, extents)
        with builder.loop(kernel.begin / length, (kernel.end - 1) / length + 1) as row:
            position, rest = [], row
            for extent in reversed(outer[1:]):
                position.append(rest % extent)
                rest = rest / extent
            start = builder.greater(kernel.begin - row * length, 0)
            yield [rest, *reversed(position)], start, builder.lesser(kernel.end - row * length, length)
