"""Tracing a call on Dask arrays as if they were whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from inloco._base import dtypes, log
from inloco._base.capacity import allocating
from inloco._base.dtypes import DType
from inloco._base.errors import DTypeError, UnsupportedError
from inloco._base.guards import ExamplesMustChange, Guards
from inloco._base.symbolic import (
    Shape,
    Symbol,
    substitute,
)
from inloco._dask.index_formulas import simplified
from inloco._dask.node_fields import substituted
from inloco._dask.split import COMPUTE_SIZES, Chunked, ChunkedAxis, Questions, Split, check_split
from inloco._dispatch.dispatcher import Dispatcher
from inloco._graph.in_place_loop import InPlaceLoop
from inloco._graph.origin import Checking, checked_as, originating_from
from inloco._runtime.arrays import is_dask_array
from inloco._tracing.arguments import describe_freely
from inloco._tracing.trace import NeedsInputs, NeedsValues
from inloco._tracing.traced import ArrayType, Traced, argument_symbol, trace_function
from inloco._tracing.variable import Captures

# Stands for a length that Dask does not know.
_EXAMPLE_LENGTH = 96
VARIABLE_REFUSAL = "each worker would have a copy of its own; for a snapshot, use its read()"


class _Whole(NamedTuple):
    """Stands for an array in describing it."""

    shape: tuple[int, ...]
    ndim: int
    dtype: DType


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

    def attempt(types: list[ArrayType]) -> Split:
        with (
            log.timed("traced", dispatcher.title, lambda: "a call on Dask arrays"),
            checked_as(options.checking or Checking()),
            allocating("its constants"),
        ):
            split = _traced(function, arguments, names, types, dict(sizes), chunked)
        _check_results(split.traced, [name for name, _ in arrays])
        check_split(split, chunked)
        return split

    # Inputs that agree along a chunked axis mostly share a batch, though no operator may compare their sizes.
    # Unknown sizes only seem to agree, so for them that is the last resort.
    likely, possibly = (_tied(types, arrays, chunked, unknown) for unknown in (False, True))
    if likely != types:
        with suppress(UnsupportedError):
            return attempt(likely)
    try:
        return attempt(types)
    except UnsupportedError:
        if possibly != likely:
            with suppress(UnsupportedError):
                return attempt(possibly)
        raise


def _tied(
    types: list[ArrayType], arrays: Sequence[tuple[str, Any]], chunked: Chunked, unknown_too: bool
) -> list[ArrayType]:
    for (position, axis), own in chunked.items():
        length, actual = types[position].shape[axis], arrays[position][1].shape[axis]
        tied = {
            size: length
            for kind, (_, array) in zip(types, arrays, strict=True)
            if axis < array.ndim and isinstance(size := kind.shape[axis], Symbol)
            if array.shape[axis] == actual
            or (unknown_too and own.is_unknown and math.isnan(array.shape[axis]))
        }
        types = [ArrayType(each.dtype, substituted(each.shape, tied)) for each in types]
    return types


def _traced(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    types: list[ArrayType],
    sizes: dict[Symbol, int],
    chunked: Chunked,
) -> Split:
    unknown = [each for each in chunked.values() if each.is_unknown]
    guards = Guards(sizes, bool(unknown), has_unknown_sizes=bool(unknown))
    guards.zeros = zeros = Questions(guards)
    guards.signs = Questions(guards)
    examples = [None if is_dask_array(each) else each for each in arguments]
    try:
        traced = trace_function(function, examples, names, types, guards, {}, ())
    except Captures as found:
        raise UnsupportedError(
            f"it keeps state in {found.variables[0]._label}, so it cannot run on Dask arrays: "
            f"{VARIABLE_REFUSAL}"
        ) from None
    except ExamplesMustChange:
        raise UnsupportedError(
            f"the size of {unknown[0]} is unknown, and must match another; {COMPUTE_SIZES}"
        ) from None
    except (NeedsInputs, NeedsValues):
        raise UnsupportedError(
            "a size or a branch in it depends on the elements, or the unknown size, of a Dask array; "
            "pass that input as a NumPy array"
        ) from None
    for node in traced.graph.nodes:
        if isinstance(node, InPlaceLoop):
            with originating_from(node.origin):
                raise UnsupportedError(
                    "a compiled loop or branch cannot run on Dask arrays; use Python's range, or give the "
                    "function to map_blocks"
                )
    shapes = [substituted(each.shape, guards.solved) for each in types]
    axes: dict[Symbol, ChunkedAxis] = {}
    for (position, number), axis in chunked.items():
        symbol, length = types[position].shape[number], shapes[position][number]
        if not isinstance(length, Symbol):
            askers = reversed(zeros.askers.values())
            asker = next(who for who, solved in askers if isinstance(substitute(symbol, solved), Symbol))
            raise axis.refusal(asker, "needs, as `range` and captured arrays do, one fixed size for")
        axes.setdefault(length, axis)
    scalars = traced.scalar_arrays(arguments, guards.examples)
    assert scalars is not None
    split = Split(traced, shapes, axes, guards.examples, scalars)
    traced.graph = simplified(traced.graph, split.fixed)
    return split


def _described(
    dispatcher: Dispatcher,
    arrays: Sequence[tuple[str, Any]],
    chunked: Chunked,
    declared: Sequence[Shape] | None,
) -> tuple[list[ArrayType], dict[Symbol, int]]:
    wholes: list[Any] = []
    for name, array in arrays:
        try:
            dtype = dtypes.as_real_dtype(
                array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
            )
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
    if any(dtypes.is_complex(each.dtype) for each in traced.outputs):
        raise DTypeError(
            "a call on Dask arrays cannot give complex numbers; return .real and .imag, or abs()"
        )
    if traced.rooms:
        raise UnsupportedError(
            "a size in it depends on data, which a call on Dask arrays cannot have; use where() instead"
        )
    if traced.finishers or not traced.results:
        raise UnsupportedError("a call on Dask arrays must return one or more dense arrays")
