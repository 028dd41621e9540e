"""Running a function once on stand-ins, and keeping the graph that it makes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from inloco._artifact.encoding import TRANSIENT, stored
from inloco._base import counters, dtypes
from inloco._base.dtypes import Array, DType
from inloco._base.errors import AliasingError, ArgumentError
from inloco._base.forks import cached_property
from inloco._base.guards import Guards
from inloco._base.symbolic import Shape, Symbol, product, symbols_of
from inloco._devices.device import AnyArray
from inloco._graph.nodes import Graph, Map, Node, View
from inloco._graph.origin import INF, NAN, Origin, originating_from, stamped
from inloco._runtime.arrays import is_on_device, refuse_lazy
from inloco._tracing.complex_tensor import input_tensor
from inloco._tracing.composites import ADAPTERS, Composite
from inloco._tracing.counts import finished_graph
from inloco._tracing.fresh import FreshArrays, Retrace
from inloco._tracing.input_symbols import InputSymbol, symbols_read
from inloco._tracing.number import Number
from inloco._tracing.operands import as_tensor
from inloco._tracing.protocols import register_operators
from inloco._tracing.strides import Made, Reshaped
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import OtherNumber, Scalar, Step, Trace, call_site, operating, scalar_array
from inloco._tracing.variable import Captures, Variable


class Static:
    """An argument that is fixed when compiling."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self.key = value, frozen(value)


_CARRIED = object()


def carried(value: Any) -> Static:
    """An argument that tracing never sees. Only the function's writes to Python's state use it."""
    argument = Static(None)
    argument.value, argument.key = value, _CARRIED
    return argument


class Slot(NamedTuple):
    """Stands for such an argument."""

    number: int


def frozen(value: Any) -> Any:
    """A key that tells apart what Python finds equal: 1, 1.0 and True, or 0.0 and -0.0."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is bool:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, tuple(map(frozen, value))
    if isinstance(value, dict):
        return kind, frozen(tuple(value.items()))
    if isinstance(value, slice):
        return kind, frozen((value.start, value.stop, value.step))
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.shape, value.dtype, value.tobytes()
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, complex):
        return kind, value.real.hex(), value.imag.hex()
    refuse_lazy(value, "a compile-time argument")
    if is_on_device(value):
        raise ArgumentError(
            "a compile-time argument cannot be an array on a device; copy it to the host first"
        )
    if not isinstance(value, Hashable):
        raise ArgumentError(f"a compile-time argument must be hashable, and a {kind.__name__} is not")
    return kind, value


@stored
@dataclass(frozen=True)
class ArrayType:
    dtype: DType
    shape: Shape
    # A checked run takes a captured array as a constant, whose Inf is a mask.
    is_captured: bool = False
    # In place of the one that follows from its name.
    origin: Origin | None = None


@dataclass(frozen=True)
class GraphBreak:
    """What a function returns if it must see some results before it can go on."""

    results: Sequence[Tensor]
    continuation: Any


# That of a trace from the cache, which has its plans and what calls need to know, but no nodes.
NO_GRAPH = Graph((), (), (), ())
stored(Guards)


@stored
@dataclass(kw_only=True, eq=False)
class Traced:
    """The outputs are the function's results, then the last versions of the `mutated` inputs."""

    graph: Graph = field(default=NO_GRAPH, metadata=TRANSIENT)
    inputs: list[ArrayType]
    input_names: list[str]
    outputs: list[ArrayType]
    guards: Guards
    # For each result: its number among the outputs, or ~position for a mutated input itself.
    results: list[int]
    is_tuple: bool
    # For the casts into outputs of another type.
    output_origin: Origin
    mutated: list[int] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    scalars: list[Scalar] = field(default_factory=list)
    repeats: list[Callable[[Sequence[Any]], None]] = field(default_factory=list)
    changes_state: bool = False
    fixed_inputs: dict[int, bytes] = field(default_factory=dict)
    input_symbols: list[InputSymbol] = field(default_factory=list)
    index_symbols: set[Symbol] = field(default_factory=set)
    late_reads: set[tuple[int, int]] = field(default_factory=set)
    reshapes: dict[Reshaped, bool | None] = field(default_factory=dict)
    # By output, where the graph is element-wise: how NumPy would lay out the result.
    layouts: dict[int, Made] = field(default_factory=dict, metadata=TRANSIENT)
    # For each result that is a composite: what makes it from the output.
    finishers: dict[int, Callable[[Array], Any]] = field(default_factory=dict)
    # That of the `GraphBreak`, if the function ended in one.
    continuation: Any = None
    # If it has counts: the arrays that a run fills. Those for outputs with counts are flat, and long enough
    # for the limits. A last one gets the counts.
    rooms: list[ArrayType] = field(default_factory=list)
    # Compiled forms, by the layout of the call's arrays.
    plans: dict[Any, list[Any]] = field(default_factory=dict)

    @staticmethod
    def of(graph: Graph, pairs: Collection[int] = (), **fields: Any) -> Traced:
        """`pairs` are the places, among the inputs and then the outputs, of the caller's complex arrays.

        One node may be a complex array in one place and a real one in another.
        """

        def type_of(place: int, node: Node) -> ArrayType:
            if place in pairs:
                return ArrayType(dtypes.complex_like(node.dtype), node.shape[:-1])
            return ArrayType(node.dtype, node.shape)

        inputs = [type_of(*each) for each in enumerate(graph.inputs)]
        outputs = [type_of(*each) for each in enumerate(graph.outputs, len(inputs))]
        names = [(each.origin and each.origin.name) or f"input {each.position}" for each in graph.inputs]
        traced = Traced(graph=graph, inputs=inputs, input_names=names, outputs=outputs, **fields)
        if counts := traced.guards.lasting_counts:
            for each in outputs:
                room = traced.guards.upper_bound(product(each.shape))
                is_open = any(symbols_of(size).intersection(counts) for size in each.shape)
                traced.rooms.append(ArrayType(each.dtype, (room,)) if is_open else each)
            traced.rooms.append(ArrayType(dtypes.INT64, (len(counts),)))
        return traced

    def adopt(self, fresh: Traced) -> bool:
        """Gives a trace from the cache the graph of a new one, if that took the same path."""
        if self._path() != fresh._path():
            return False
        if self.continuation is not None:
            self.continuation = fresh.continuation.inheriting(self.continuation)
        self.graph = fresh.graph
        return True

    def _path(self) -> tuple[Any, ...]:
        conditions = self.guards.signs, self.guards.zeros, self.input_symbols, self.fixed_inputs
        return conditions, self.outputs, self.results, self.continuation and self.continuation.live_outs

    @cached_property
    def watched(self) -> list[int]:
        """The positions of the inputs whose values it relies on."""
        return sorted({*self.fixed_inputs, *(each.position for each in self.input_symbols)})

    @cached_property
    def counts(self) -> list[Symbol]:
        """Those that a run gives, in the last of the `rooms`."""
        return self.guards.lasting_counts

    @cached_property
    def open_outputs(self) -> list[int]:
        """The numbers of those whose shapes have counts."""
        return [
            number for number, each in enumerate(self.outputs) if self.rooms and self.rooms[number] != each
        ]

    @cached_property
    def is_indirect(self) -> bool:
        """Whether a run fills arrays of its own, since data decides what goes into the caller's."""
        return self.continuation is not None or bool(self.rooms)

    @cached_property
    def has_numbers(self) -> bool:
        """Whether each call must do something with Python numbers."""
        return bool(self.scalars or self.steps or self.repeats)

    def serves(
        self, arguments: Sequence[Any], arrays: Sequence[AnyArray], sizes: Mapping[Symbol, int]
    ) -> bool:
        if any(arrays[position] is None for position in self.watched):
            return False
        if self.input_symbols:
            if (symbols := symbols_read(self.input_symbols, arrays)) is None:
                return False
            sizes = {**sizes, **symbols}
        return (
            self.guards.hold_for(sizes)
            and self.has_values_of(arrays)
            and (not self.reshapes or self.reshapes_alike(arrays, sizes))
            and self.scalar_arrays(arguments, sizes) is not None
        )

    def reshapes_alike(self, arrays: Sequence[AnyArray | None], sizes: Mapping[Symbol, int]) -> bool:
        sizes = self.guards.extended(dict(sizes)).examples
        return all(layout.is_view(arrays, sizes) is answer for layout, answer in self.reshapes.items())

    def has_values_of(self, arrays: Sequence[AnyArray]) -> bool:
        return all(arrays[position].tobytes() == values for position, values in self.fixed_inputs.items())

    def _numbers(self, arguments: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        values = list(arguments)
        for step in self.steps:
            values.append(step(values, sizes))
        return values

    def repeat_writes(self, arguments: Sequence[Any], sizes: Mapping[Symbol, int]) -> None:
        values = self._numbers(arguments, sizes)
        for write in self.repeats:
            write(values)

    def scalar_arrays(self, arguments: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Array] | None:
        """The hidden inputs; None if a number is not of the kind that was traced, as `2 ** n` may not be."""
        try:
            values = self._numbers(arguments, sizes) if self.steps else arguments
        except (OtherNumber, ArithmeticError, ValueError):
            # A new trace meets the error where the function does, which may handle it.
            return None
        arrays = []
        for scalar in self.scalars:
            value: Any = values[scalar.slot]
            if scalar.is_infinite not in (None, abs(value) == math.inf) or type(value) is not scalar.kind:
                return None
            try:
                arrays.append(scalar_array(value, scalar.dtype))
            except ArgumentError:
                with originating_from(scalar.origin):
                    raise
        return arrays


@cache
def argument_symbol(number: int) -> Symbol:
    return Symbol(f"argument {number}", None)


def _stand_in(argument: Any, number: int) -> Any:
    if isinstance(argument, int | float | complex):
        return Number(
            argument,
            argument_symbol(number) if isinstance(argument, int) else None,
            frozenset(),
            False,
            number,
        )
    if isinstance(argument, Static):
        return Slot(number) if argument.key is _CARRIED else argument.value
    return None


def trace_function(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    types: Sequence[ArrayType],
    guards: Guards,
    duplicates: Mapping[int, int],
    captured: Sequence[Variable],
) -> Traced:
    """`arguments` are numbers, statics and arrays (None if there is no example); `types` describe the arrays.

    `duplicates` maps an input that is the very same memory as a written one to that one. The last arguments
    are the `captured` variables, which the function finds for itself.
    """
    register_operators()
    fresh = FreshArrays()
    while True:
        trace = Trace(names, guards, fresh=fresh)
        undo = trace.checkpoint()
        try:
            return _trace_once(trace, function, arguments, types, duplicates, captured)
        except Retrace:
            pass
        except AliasingError:
            # It may have written to one of these constants.
            if fresh.lent <= fresh.traced:
                raise
            fresh.traced |= fresh.lent
        undo()
        fresh.tables.clear()


def _trace_once(
    trace: Trace,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    types: Sequence[ArrayType],
    duplicates: Mapping[int, int],
    captured: Sequence[Variable],
) -> Traced:
    names, guards = trace.argument_names, trace.guards
    with guards.active(), trace.active():
        numbers = [
            number
            for number, each in enumerate(arguments)
            if not isinstance(each, Static | int | float | complex)
        ]
        tensors = [
            input_tensor(
                kind.dtype,
                kind.shape,
                arguments[number],
                names[number],
                *((NAN, "constant") if kind.is_captured else (NAN | INF, "input", kind.origin)),
            )
            for number, kind in zip(numbers, types, strict=True)
        ]
        tensors = [tensors[duplicates.get(position, position)] for position in range(len(tensors))]
        stand_ins = [_stand_in(argument, number) for number, argument in enumerate(arguments)]
        for number, tensor in zip(numbers, tensors, strict=True):
            stand_ins[number] = tensor
        own = len(arguments) - len(captured)
        trace.variables = {
            id(each): (each, tensor) for each, tensor in zip(captured, stand_ins[own:], strict=True)
        }
        returned = function(*stand_ins[:own])
        returned, continuation = (
            (returned.results, returned.continuation) if type(returned) is GraphBreak else (returned, None)
        )
        is_tuple = isinstance(returned, tuple | list)
        mutated = [
            position
            for position in sorted(trace.written_inputs)
            if tensors[position].stored() is not trace.inputs[position]
        ]
        given: list[Tensor] = []
        results: list[int] = []
        finishers, layouts = {}, {}
        with operating("return"):
            for value in returned if is_tuple else () if returned is None else [returned]:
                if isinstance(value, Composite):
                    value, finishers[len(results)] = ADAPTERS[type(value)].result(value)
                value = as_tensor(value) if isinstance(value, Variable) else value
                same = [position for position in mutated if tensors[position] is value]
                results.append(~same[0] if same else len(given))
                if not same:
                    if isinstance(value, Tensor) and isinstance(value.layout, Made):
                        layouts[len(given)] = value.layout
                    given.append(as_tensor(value))
            outputs = [each.stored() for each in given]
        written = [part._node for position in mutated for part in tensors[position].parts]
        trace.fresh.review([*outputs, *written, *trace.effects], trace.size_inputs)
        counters.count("traces")
        if len(trace.variables) > len(captured):
            raise Captures(tuple(variable for variable, _ in trace.variables.values()))
        late_reads = set(trace.late_reads)
        given += [tensors[position] for position in mutated]
        outputs += [each.stored() for each in given[len(outputs) :]]
        trace.check_unused_lookups(outputs)
        graph = finished_graph(outputs)
    ends, places = (
        [*graph.inputs, *graph.outputs],
        [*enumerate(tensors), *enumerate(given, len(graph.inputs))],
    )
    pairs = {place: ends[place] for place, tensor in places if dtypes.is_complex(tensor.dtype)}
    return Traced.of(
        graph,
        pairs,
        guards=guards,
        results=results,
        is_tuple=is_tuple,
        output_origin=stamped(Origin("cast", call_site())),
        mutated=mutated,
        steps=trace.steps,
        scalars=trace.scalars,
        repeats=trace.repeats,
        changes_state=trace.changes_state,
        fixed_inputs=trace.fixed_inputs,
        input_symbols=list(trace.input_symbols.values()),
        index_symbols=trace.index_symbols,
        late_reads=late_reads,
        reshapes=trace.reshapes,
        layouts=layouts
        if all(
            isinstance(each, Map | View) or not each.operands or each in pairs.values()
            for each in graph.nodes
        )
        else {},
        finishers=finishers,
        continuation=continuation,
    )
