"""The state of one tracing of a function."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from inloco._artifact.checks import UNKNOWN_LINE
from inloco._artifact.encoding import stored
from inloco._base import guards
from inloco._base.dtypes import FLOAT32, Array, DType, integer_range, is_float, is_integer
from inloco._base.errors import ArgumentError, InlocoError, UnsupportedError
from inloco._base.guards import Guards
from inloco._base.symbolic import Integer, Shape, Symbol, product, symbols_of
from inloco._devices.device import AnyArray
from inloco._graph import build, nodes
from inloco._graph.counts import live_effects, size_symbols
from inloco._graph.interpreter import interpret
from inloco._graph.known import is_brief, known_values
from inloco._graph.lookups import Lookup, untested
from inloco._graph.nodes import Node
from inloco._graph.origin import (
    INF,
    NAN,
    Origin,
    current_origin,
    forbidden_now,
    input_origin,
    originating_from,
    stamped,
)
from inloco._graph.scan_loop import Placeholder
from inloco._graph.selection import Selection
from inloco._graph.value_numbers import ValueNumbers
from inloco._tracing.fresh import FreshArrays
from inloco._tracing.input_symbols import InputSymbol, inputs_on_host
from inloco._tracing.strides import Reshaped

if TYPE_CHECKING:
    from inloco._tracing.loops.body import Body

# The most elements of an input on whose values a program may be specialised.
_SPECIALISED_ELEMENTS = 64
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# These call us on the user's behalf.
_LIBRARIES = ("numpy.", "scipy.")

# Computes a Python number from the numbers before it (first the call's arguments) and the call's sizes.
Step = Callable[[Sequence[Any], Mapping[Symbol, int]], Any]


@stored
@dataclass(frozen=True)
class Scalar:
    """A hidden input: the number at `slot`, converted for each call."""

    slot: int
    kind: type
    dtype: DType
    origin: Origin | None
    # Whether it was infinite when traced; None where no check depends on that.
    is_infinite: bool | None
    # The sizes that it is computed from.
    symbols: frozenset[Symbol]
    # If it is the key of a random draw, the `Stream` that gives one for each run.
    stream: Any = None


def scalar_array(value: Any, dtype: DType) -> Array:
    """A Python number in `dtype`. As in NumPy, an int must fit and a float may overflow."""
    if is_integer(dtype) and not integer_range(dtype)[0] <= value <= integer_range(dtype)[1]:
        raise ArgumentError(f"the Python number {value} does not fit {dtype}")
    if -65504 <= value <= 65504:
        return np.array(value, dtype)
    try:
        with np.errstate(over="ignore"):
            return np.array(value if is_integer(dtype) else float(value), dtype)
    except OverflowError:
        raise ArgumentError(f"a Python int of {value.bit_length()} bits does not fit {dtype}") from None


@dataclass
class Trace:
    argument_names: Sequence[str]
    guards: Guards
    inputs: list[nodes.Input] = field(default_factory=list)
    # The arrays of the call being traced; None where there is no such call.
    examples: list[AnyArray | None] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    scalars: list[Scalar] = field(default_factory=list)
    scalar_inputs: dict[tuple[int, DType], nodes.Input] = field(default_factory=dict)
    # Inputs whose values the graph has been built for.
    fixed_inputs: dict[int, bytes] = field(default_factory=dict)
    # Elements of inputs, by position and index: those read in each call, and those known beforehand.
    input_symbols: dict[tuple[int, tuple[int, ...]], InputSymbol] = field(default_factory=dict)
    hints: dict[tuple[int, tuple[int, ...]], Integer] = field(default_factory=dict)
    # Whether the function can end early at `NeedsValues`, and go on in another trace. That one runs the
    # same operator anew, and is given as `answers` what it has inquired about so far.
    may_break: bool = False
    inquiries: list[Node] = field(default_factory=list)
    answers: Sequence[Node] = ()
    # Whether the operator may make counts instead.
    may_count: bool = False
    # What each mask selects, by its value number.
    selections: dict[int, Selection] = field(default_factory=dict)
    value_numbers: ValueNumbers = field(default_factory=ValueNumbers)
    # The bodies of loops and branches that are being traced in place.
    depth: int = 0
    # The innermost of them, if it is a jitted function's.
    body: Body | None = None
    # How many the function has applied to tensors.
    operators: int = 0
    # Python ints that serve as indices, and so are evaluated with the sizes.
    index_symbols: set[Symbol] = field(default_factory=set)
    # Copies of the arrays that serve as constants, by the identity of the original.
    constants: dict[int, Array] = field(default_factory=dict)
    # The results of `once_per_trace`, by function and arguments.
    shared: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    # Captured variables and their tensors, by identity.
    variables: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    effects: list[Node] = field(default_factory=list)
    # The indices that must be tested, whatever becomes of the result.
    lookups: list[Lookup] = field(default_factory=list)
    # Where nothing bounds a size from data, the elements that it has room for beyond an estimate.
    spare: int = 1 << 16
    writes: int = 0
    written_inputs: set[int] = field(default_factory=set)
    # Pairs of an input that was read and one that had been written by then.
    late_reads: set[tuple[int, int]] = field(default_factory=set)
    # The reshapes about which it mattered whether they are views, with the answers.
    reshapes: dict[Reshaped, bool | None] = field(default_factory=dict)
    # The writes to Python's state that each call makes, from its arguments and numbers.
    repeats: list[Callable[[Sequence[Any]], None]] = field(default_factory=list)
    # Whether one of them does more than prepare the delivery of the results.
    changes_state: bool = False
    # Told of the tensors whose values Python asks for. It may end the trace, to make another that has them.
    unfollow: Callable[[Iterable[Any]], None] = lambda _: None
    fresh: FreshArrays = field(default_factory=FreshArrays)

    @property
    def size_inputs(self) -> list[Node]:
        """The hidden inputs that are computed from sizes."""
        return [self.scalar_inputs[each.slot, each.dtype] for each in self.scalars if each.symbols]

    @property
    def can_cut(self) -> bool:
        """Whether `NeedsValues` leads to no more than a graph break at this node."""
        return self.may_break and not self.depth

    def new_input(
        self,
        dtype: DType,
        shape: Shape,
        example: AnyArray | None,
        name: str,
        kinds: int = NAN | INF,
        role: str = "input",
        origin: Origin | None = None,
    ) -> nodes.Input:
        """`kinds` are those that a checked run may blame it for."""
        origin = origin or input_origin(name, role)
        origin = replace(origin, forbidden=origin.forbidden & kinds)
        self.inputs.append(nodes.Input(dtype, shape, (), len(self.inputs), origin=origin))
        self.examples.append(example)
        return self.inputs[-1]

    def new_step(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.argument_names) + len(self.steps) - 1

    def require(self, slot: int, value: Any) -> None:
        """A step of its own, so that the steps after it may rely on it."""

        def step(values: Sequence[Any], _: Mapping[Symbol, int]) -> None:
            if type(values[slot]) is not type(value) or repr(values[slot]) != repr(value):
                raise OtherNumber

        self.new_step(step)

    def require_failure(self, failing: Step, kind: type[Exception]) -> None:
        def step(values: Sequence[Any], sizes: Mapping[Symbol, int]) -> None:
            with suppress(kind):
                failing(values, sizes)
                raise OtherNumber

        self.new_step(step)

    def scalar_input(
        self, slot: int, example: Any, dtype: DType, symbols: frozenset[Symbol] = frozenset()
    ) -> Node:
        if (slot, dtype) in self.scalar_inputs:
            return self.scalar_inputs[slot, dtype]
        name = self.argument_names[slot] if slot < len(self.argument_names) else "a computed number"
        # An infinite number is a bound or a mask, as it would be if it were written out.
        is_infinite = abs(example) == math.inf
        node = self.scalar_inputs[slot, dtype] = self.new_input(
            dtype, (), scalar_array(example, dtype), name, NAN if is_infinite else NAN | INF
        )
        matters = forbidden_now() & INF
        self.scalars.append(
            Scalar(slot, type(example), dtype, current_origin(), is_infinite if matters else None, symbols)
        )
        return node

    def is_view(self, layout: Reshaped) -> bool | None:
        if layout not in self.reshapes:
            self.reshapes[layout] = layout.is_view(self.examples, self.guards.examples)
        return self.reshapes[layout]

    def check_unused_lookups(self, outputs: Sequence[Node]) -> None:
        """An index out of range is an error in NumPy, even if nothing uses what it picks."""
        if not self.lookups:
            return
        for each in untested(self.lookups, [*outputs, *live_effects(outputs, self.effects)]):
            self.check_positions(each.positions, each.size, each.origin)

    def check_positions(self, positions: Node, size: Integer, origin: Origin) -> None:
        """The run fails unless all lie within an axis of that size, whatever reads them."""
        with originating_from(origin):
            shape = build.shape_of(positions)
            zeros = build.gather(build.full((size,), 0, FLOAT32), [positions], shape)
            if not build.is_empty(shape):
                self.effects.append(nodes.Verify(FLOAT32, shape, (zeros,), "", False))

    def carried(self, node: Node) -> Node:
        """The node, or what stands for it after a graph break: work that is not to be repeated."""
        number = len(self.inquiries)
        self.inquiries.append(self.answers[number] if number < len(self.answers) else node)
        return self.inquiries[-1]

    def integers(self, node: Node) -> list[Integer]:
        """The elements of a small integer tensor that decides a shape, an axis or a branch."""
        node = self.carried(node)
        if guards.example(count := product(node.shape)) > _SPECIALISED_ELEMENTS:
            if self.guards.invented and not isinstance(count, int):
                raise NeedsInputs
            raise UnsupportedError(f"a shape or list of axes has more than {_SPECIALISED_ELEMENTS} entries")
        for size in node.shape:
            guards.specialise(size)
        known = self.known(node)
        return known if known is not None else [int(value) for value in self._values(node, False).flat]

    def known(self, node: Node) -> list[Integer] | None:
        """The same, if sizes and small inputs decide them. Otherwise nothing is recorded."""
        undo = self.checkpoint()
        known = known_values(node, self._read)
        if known is None:
            undo()
        return known

    def evident(self, node: Node) -> Integer | None:
        """The one element of the node, if it is known without a further guard."""
        undo, before = self.checkpoint(), len(self.guards.signs) + len(self.guards.zeros)
        known = None
        with suppress(guards.DependsOnData):
            known = known_values(node, lambda each, index, _: self.hints.get((each.position, index)))
        is_free = len(self.guards.signs) + len(self.guards.zeros) == before
        undo()
        return known[0] if known and is_free else None

    def proves_at_most(self, left: Integer, right: Integer) -> bool:
        """Whether that holds for all counts, without a further guard."""
        undo, before = self.checkpoint(), len(self.guards.signs)
        is_proved = guards.is_always_at_most(left, right) and len(self.guards.signs) == before
        undo()
        return is_proved

    def checkpoint(self) -> Callable[[], None]:
        """Gives what forgets all that is learned from now on."""
        active, solved, local_counts = self.guards, self.guards.solved, self.guards.local_counts
        records: list[dict[Any, Any]] = [active.signs, active.zeros, active.examples, active.counts]
        lengths = list(map(len, records := [*records, self.input_symbols]))

        def undo() -> None:
            active.solved, active.local_counts = solved, local_counts
            for record, length in zip(records, lengths, strict=True):
                while len(record) > length:
                    record.popitem()

        return undo

    def _read(self, node: nodes.Input, index: tuple[int, ...], is_data: bool) -> Integer | None:
        key = node.position, index
        if key in self.hints:
            return self.hints[key]
        shape = [guards.resolve(size) for size in node.shape]
        if is_data or is_float(node.dtype) or not self._is_small(node) or any(map(symbols_of, shape)):
            return None
        if key not in self.input_symbols:
            example = self.examples[node.position]
            if example is None:
                raise NeedsInputs(node.position)
            element = self.input_symbols[key] = InputSymbol.of(node.position, index, example)
            if element.symbol is not None:
                self.guards.examples[element.symbol] = abs(int(example[index]))
        return self.input_symbols[key].value

    def _is_small(self, node: nodes.Input) -> bool:
        is_array = node.position < len(self.inputs) - len(self.scalars)
        return is_array and guards.example(product(node.shape)) <= _SPECIALISED_ELEMENTS

    def values(self, node: Node) -> Array:
        """The node's contents now. The trace then serves only calls with the sizes and inputs behind them."""
        return self._values(self.carried(node), True)

    def _values(self, node: Node, takes_inputs: bool) -> Array:
        behind = nodes.ancestors([node])
        inputs = [each for each in behind if isinstance(each, nodes.Input)]
        symbols = frozenset().union(*map(size_symbols, behind))
        if inputs:
            is_plain = takes_inputs and all(isinstance(each, nodes.Input | nodes.View) for each in behind)
            is_slight = is_plain and all(map(self._is_small, inputs))
            if is_plain and not is_slight and node in inputs:
                raise UnsupportedError(f"a setting has more than {_SPECIALISED_ELEMENTS} entries")
        elif any(symbols_of(size) for each in behind for size in each.shape):
            is_slight = False
        else:
            # A size that kernels compute is a symbol after the break, where one fixed here serves one call.
            # But a break in a body would leave its loop to Python.
            is_slight = not symbols or takes_inputs or not self.can_cut
            if not is_slight:
                # For its guards: other sizes may have an expression, and must not come this way.
                known_values(node)
        is_slight = is_slight and all(map(is_brief, behind))
        cuts = self.may_break and not is_slight and node not in self.answers
        if cuts or any(isinstance(each, Placeholder) for each in behind):
            raise NeedsValues
        for each in inputs:
            self._fix(each)
        for symbol in symbols:
            guards.specialise(symbol)
        examples = inputs_on_host(behind, self.examples)
        return interpret([node], examples, guards.examples())[0]

    def _fix(self, node: nodes.Input) -> None:
        example = self.examples[node.position]
        if example is None:
            raise NeedsInputs(node.position)
        if not self._is_small(node):
            raise UnsupportedError(
                f"a size or axis depends on data: on more than {_SPECIALISED_ELEMENTS} input elements, "
                "or on a run-time number. A model can run so by itself, but not inside a jitted function "
                "or on Dask arrays"
            )
        self.fixed_inputs[node.position] = example.tobytes()

    @contextmanager
    def active(self) -> Iterator[None]:
        token = active_trace.set(self)
        try:
            with originating_from(None):
                yield
        finally:
            active_trace.reset(token)


class OtherNumber(Exception):
    """A call has a number that Python looked at, and it differs from the traced one."""


class NeedsInputs(Exception):
    """The graph depends on the values of an input, and no call has given any yet.

    Its argument is the input's position. It has none if real sizes are what is needed.
    """


class NeedsValues(Exception):
    """The graph depends on values that kernels must compute first."""


active_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current_trace() -> Trace:
    trace = active_trace.get()
    if trace is None:
        raise ArgumentError("a traced value was kept and used after its function had returned")
    return trace


def check_is_current(trace: Trace) -> None:
    if trace is not current_trace():
        raise ArgumentError("a traced value was kept from another call; pass it as an argument instead")


def user_frames() -> Iterator[FrameType]:
    """The callers outside this package, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            yield frame
        frame = frame.f_back


def call_site() -> str:
    """The line of the user's code that we were called from."""
    frames = (
        each for each in user_frames() if not str(each.f_globals.get("__name__")).startswith(_LIBRARIES)
    )
    frame = next(frames, None)
    return UNKNOWN_LINE if frame is None else f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def hide_own_frames(error: Exception) -> None:
    """Leaves only the user's lines in its traceback, unless it may be our bug or Python runs with -X dev."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    kept = [each for each in entries if not each.tb_frame.f_code.co_filename.startswith(_PACKAGE)]
    if sys.flags.dev_mode or not (isinstance(error, InlocoError) or entries[-1] in kept):
        return
    for each in reversed(kept):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    error.__traceback__ = entry


def operating(name: str) -> AbstractContextManager[None]:
    """Attributes what happens inside to operator `name`, unless it is part of another."""
    return originating_from(current_origin() or stamped(Origin(name, call_site())))
