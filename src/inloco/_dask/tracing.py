"""Tracing a call on the whole arrays, and refusing it unless it can be split as they are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from inloco._base import dtypes
from inloco._base.capacity import allocating
from inloco._base.dtypes import Array, DType
from inloco._base.errors import DTypeError, UnsupportedError
from inloco._base.guards import ExamplesMustChange, Guards
from inloco._base.symbolic import (
    Expression,
    Integer,
    Shape,
    Symbol,
    is_nonnegative,
    loop_variable,
    substitute,
    symbols_of,
)
from inloco._dask import proof
from inloco._dask.formulas import substituted, symbols_in
from inloco._graph.nodes import Node
from inloco._graph.origin import Checking, Origin, checked_as, current_origin, originating_from
from inloco._runtime.arrays import is_dask_array
from inloco._tracing.dispatcher import Dispatcher, describe_freely
from inloco._tracing.trace import NeedsInputs, NeedsValues, call_site
from inloco._tracing.traced import ArrayType, Traced, argument_symbol, trace_function
from inloco._tracing.variable import Captures

# Stands for a length that Dask does not know, in a trace that must then hold for all up to the limit.
_EXAMPLE_LENGTH = 96
_UNKNOWN_LIMIT = 1 << 40
VARIABLE_REFUSAL = "each worker would have a copy of its own; for a snapshot, use its read()"
_COMPUTE_SIZES = "call compute_chunk_sizes() on it first"


class _Whole(NamedTuple):
    """Stands for an array in describing it."""

    shape: tuple[int, ...]
    ndim: int
    dtype: DType


class ChunkedAxis(NamedTuple):
    name: str
    number: int
    is_unknown: bool

    def __str__(self) -> str:
        return f"axis {self.number} of {self.name}"

    def refusal(self, origin: Origin | None, deed: str) -> UnsupportedError:
        rechunk = f"rechunk({{{self.number}: -1}})"
        rechunk = f"compute_chunk_sizes().{rechunk}" if self.is_unknown else rechunk
        error = UnsupportedError(
            f"it {deed} {self}, which is in chunks, so it cannot run chunk by chunk; "
            f"join them with {rechunk}, or leave this step to Dask"
        )
        try:
            with originating_from(origin):
                raise error
        except UnsupportedError:
            return error


@dataclass(frozen=True)
class Split:
    """A trace that has been proved to split along each of `axes`."""

    traced: Traced
    # Those of the array arguments, in which each chunked axis is a key of `axes`.
    shapes: list[Shape]
    axes: dict[Symbol, ChunkedAxis]
    # The values of all symbols, for the whole arrays.
    sizes: dict[Symbol, int]
    scalars: list[Array]

    @cached_property
    def fixed(self) -> dict[Symbol, Integer]:
        """What replaces each symbol but those of `axes`."""
        numbers = {symbol: value for symbol, value in self.sizes.items() if symbol not in self.axes}
        return numbers | {key: substitute(value, numbers) for key, value in self.traced.guards.solved.items()}

    def shape_of(self, node: Node) -> Shape:
        shape: Shape = substituted(node.shape, self.fixed)
        return shape


class _Questions(dict[Expression, bool]):
    """The guards' answers, with who asked each and what was solved by then."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self.askers: dict[Expression, tuple[Origin, dict[Symbol, Integer]]] = {}

    def __setitem__(self, question: Expression, answer: bool) -> None:
        origin = current_origin() or Origin("Python code", call_site())
        self.askers.setdefault(question, (origin, self._guards.solved))
        super().__setitem__(question, answer)


def split_call(
    dispatcher: Dispatcher,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    declared: Sequence[Shape] | None,
) -> Split:
    """`arguments` are Dask's and NumPy's arrays, numbers and statics. `declared` are a program's shapes."""
    names, options = dispatcher.names, dispatcher.variants.options
    arrays = [(name, each) for name, each in zip(names, arguments, strict=True) if hasattr(each, "shape")]
    chunked = {
        (position, axis): ChunkedAxis(name, axis, math.isnan(size))
        for position, (name, array) in enumerate(arrays)
        for axis, size in enumerate(array.shape)
        if is_dask_array(array) and (array.numblocks[axis] > 1 or math.isnan(size))
    }
    types, sizes = _described(dispatcher, arrays, chunked, declared)
    sizes |= {argument_symbol(number): each for number, each in enumerate(arguments) if type(each) is int}
    unknown = [each for each in chunked.values() if each.is_unknown]
    guards = Guards(sizes, bool(unknown))
    guards.zeros, guards.signs = zeros, signs = _Questions(guards), _Questions(guards)
    try:
        with checked_as(options.checking or Checking()), allocating("its constants"):
            examples = [None if is_dask_array(each) else each for each in arguments]
            traced = trace_function(function, examples, names, types, guards, {}, ())
    except Captures as found:
        raise UnsupportedError(
            f"it keeps state in {found.variables[0]._label}, so it cannot run on Dask arrays: "
            f"{VARIABLE_REFUSAL}"
        ) from None
    except ExamplesMustChange:
        raise UnsupportedError(
            f"the size of {unknown[0]} is unknown, and must match another; {_COMPUTE_SIZES}"
        ) from None
    except (NeedsInputs, NeedsValues):
        raise UnsupportedError(
            "a size or a branch in it depends on the elements, or the unknown size, of a Dask array; "
            "pass that input as a NumPy array"
        ) from None
    _check_results(traced, [name for name, _ in arrays])
    shapes = [substituted(each.shape, guards.solved) for each in types]
    axes: dict[Symbol, ChunkedAxis] = {}
    for (position, number), axis in chunked.items():
        symbol, length = types[position].shape[number], shapes[position][number]
        if not isinstance(length, Symbol):
            askers = reversed(zeros.askers.values())
            asker = next(who for who, solved in askers if isinstance(substitute(symbol, solved), Symbol))
            raise axis.refusal(asker, "needs, as `len` and captured arrays do, one fixed size for")
        axes.setdefault(length, axis)
    scalars = traced.scalar_arrays(arguments, guards.examples)
    assert scalars is not None
    split = Split(traced, shapes, axes, guards.examples, scalars)
    for length, axis in axes.items():
        _check_axis(split, length, axis)
    if unknown:
        _check_guards(split, zeros, signs)
    _check_inputs(shapes, axes, chunked)
    return split


def _described(
    dispatcher: Dispatcher,
    arrays: Sequence[tuple[str, Any]],
    chunked: dict[tuple[int, int], ChunkedAxis],
    declared: Sequence[Shape] | None,
) -> tuple[list[ArrayType], dict[Symbol, int]]:
    wholes: list[Any] = []
    for name, array in arrays:
        try:
            dtype = dtypes.as_dtype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
        except DTypeError as error:
            raise DTypeError(f"{name}: {error}") from None
        shape = tuple(_EXAMPLE_LENGTH if math.isnan(size) else int(size) for size in array.shape)
        wholes.append(_Whole(shape, len(shape), dtype))
    if declared is not None:
        for (position, number), axis in chunked.items():
            sizes = declared[position]
            if len(sizes) == wholes[position].ndim and isinstance(sizes[number], int):
                raise UnsupportedError(
                    f"{axis} is in chunks, but the program fixes its size at {sizes[number]}; "
                    "compile or export it with a name for that size"
                )
        return dispatcher.describe(wholes)
    # A short axis would be taken for channels, and would then fix the length of a chunked one that it meets.
    return describe_freely(wholes, {wholes[position].shape[number] for position, number in chunked})


def _check_results(traced: Traced, names: Sequence[str]) -> None:
    graph = traced.graph
    if traced.mutated:
        name = names[traced.mutated[0]]
        with originating_from(graph.outputs[-len(traced.mutated)].origin):
            raise UnsupportedError(
                f"it writes to {name}, which a call on Dask arrays cannot do; return the new values instead"
            )
    if traced.finishers or not traced.results:
        raise UnsupportedError("a call on Dask arrays must return one or more dense arrays")


def _check_axis(split: Split, length: Symbol, axis: ChunkedAxis) -> None:
    graph = split.traced.graph
    for node, scalar in zip(graph.inputs[len(split.shapes) :], split.traced.scalars, strict=True):
        if length in symbols_in(substituted(tuple(scalar.symbols), split.fixed)) and node in graph.nodes:
            raise axis.refusal(scalar.origin, proof.USES_SIZE)
    try:
        lanes = proof.prove(graph, length, split.fixed)
    except proof.Unsplittable as fault:
        raise axis.refusal(fault.node.origin, fault.deed) from None
    for output in graph.outputs:
        if output in lanes and lanes[output].width != 1:
            raise axis.refusal(output.origin, proof.MERGES)


def _check_guards(split: Split, zeros: _Questions, signs: _Questions) -> None:
    """No answer may depend on the example for an unknown length."""
    unknown = {length: axis for length, axis in split.axes.items() if axis.is_unknown}
    values = split.sizes | {length: loop_variable(length.name, _UNKNOWN_LIMIT) + 1 for length in unknown}
    for questions in (zeros, signs):
        for question, answer in questions.items():
            asked = substitute(question, split.fixed)
            value = substitute(asked, values)
            if questions is signs:
                holds = is_nonnegative(value if answer else -1 - value)
            else:
                holds = value == 0 if answer else is_nonnegative(value - 1) or is_nonnegative(-1 - value)
            if not holds:
                axis = next(axis for length, axis in unknown.items() if length in symbols_of(asked))
                with originating_from(questions.askers[question][0]):
                    raise UnsupportedError(f"it needs the size of {axis}, which is unknown; {_COMPUTE_SIZES}")


def _check_inputs(
    shapes: Sequence[Shape], axes: dict[Symbol, ChunkedAxis], chunked: dict[tuple[int, int], ChunkedAxis]
) -> None:
    """Every axis that must be as long as a chunked one is chunked alike, also if nothing reads it."""
    for position, shape in enumerate(shapes):
        for number, size in enumerate(shape):
            for length in sorted(symbols_of(size) & axes.keys(), key=str):
                own, axis = chunked.get((position, number)), axes[length]
                if size != length or shape.count(length) > 1:
                    raise axis.refusal(None, proof.PAIRS)
                if bool(own and own.is_unknown) != axis.is_unknown:
                    raise UnsupportedError(
                        f"the size of {axis if axis.is_unknown else own} is unknown, and must match "
                        f"another; {_COMPUTE_SIZES}"
                    )
