"""Checking one call's arrays against each other, and settling all that a run of it needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import Array, DType
from inloco._base.errors import AliasingError, ArgumentError, ShapeError
from inloco._base.memory import aligned_empty
from inloco._base.symbolic import Symbol, evaluate
from inloco._graph.interpreter import index_error
from inloco._graph.origin import originating_from
from inloco._runtime import aliasing, layouts, native
from inloco._runtime.aliasing import Overlap
from inloco._runtime.arrays import check_writable
from inloco._runtime.executable import Executable
from inloco._runtime.threads import thread_count
from inloco._tracing.operands import check_same_kind
from inloco._tracing.trace import call_site
from inloco._tracing.traced import ArrayType, Traced, argument_symbol
from inloco._tracing.variants import Destination, Variants, executable_for

# Gives the symbolic types of a call's arrays, and the values of their symbols.
Describe = Callable[[Sequence[Array]], tuple[list[ArrayType], dict[Symbol, int]]]
Allocation = tuple[Callable[..., Array], tuple[int, ...], DType]
# From here on, stores that straddle cache lines cost more than aligning the array does.
_ALIGNED_ELEMENTS = 1 << 14


@dataclass(frozen=True, slots=True)
class Call:
    """Serves every call with the same shapes and strides whose arrays overlap in the same way.

    `run(words, arena, *inputs, *scalars, *outputs)` does the work.
    """

    run: native.Run
    words: Array
    scratch_bytes: int
    traced: Traced
    executable: Executable
    sizes: Mapping[Symbol, int]
    # The outputs to allocate, if the caller gave none.
    fresh: list[Allocation]
    # Arguments, by number, whose values went into `words`.
    fixed_numbers: dict[int, int]
    # Whether there is more to check or convert than the key of the call covers.
    is_plain: bool

    def raise_failure(self, site: int, detail: int, is_direct: bool = False) -> NoReturn:
        check = self.executable.checks[site - 1]
        origin = check.origin
        # An operator called on arrays is traced once, for all the lines that call it.
        with originating_from(replace(origin, place=call_site()) if is_direct and origin else origin):
            raise index_error(detail, evaluate(check.size, self.sizes))


class NeedsCopies(Exception):
    """These inputs overlap something that is written, in a way that no plan can serve."""

    def __init__(self, positions: set[int], reason: str) -> None:
        self.positions, self.reason = positions, reason


def prepare(
    variants: Variants,
    describe: Describe,
    arguments: Sequence[Any],
    names: Sequence[str],
    outs: Sequence[Array] | None,
    threads: int | None,
) -> Call:
    """`names` are those of the arguments, for messages. Nothing is written."""
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    labels = [name for name, each in zip(names, arguments, strict=True) if isinstance(each, np.ndarray)]
    types, sizes = describe(arrays)
    numbers = {number: each for number, each in enumerate(arguments) if type(each) is int}
    sizes |= {argument_symbol(number): value for number, value in numbers.items()}
    traced = variants.traced(arguments, arrays, types, sizes, {})
    if twins := _twins(arrays, traced.mutated):
        traced = variants.traced(arguments, arrays, types, sizes, twins)
    first_output = len(traced.graph.inputs)
    destinations, fresh = _destinations(traced, outs, sizes, first_output)
    given = dict(enumerate(arrays)) | dict(enumerate(outs or (), first_output))
    label = dict(enumerate(labels)) | {
        first_output + number: f"output {number}" for number in range(len(outs or ()))
    }
    written = [*traced.mutated, *(position for position in given if position >= first_output)]
    for position in written:
        check_writable(given[position], label[position])
    homes = _homes(given, label, written, twins, traced)
    classes = {
        position: layouts.classify(array) for position, array in given.items() if position not in homes
    }
    classes = {position: kind for position, kind in classes.items() if kind != "packed"}
    for position, kind in classes.items():
        sizes |= layouts.free_strides(kind, given[position], position)
    executable = executable_for(
        traced,
        [homes.get(position, position) for position in range(first_output)],
        [replace(each, position=homes.get(each.position, each.position)) for each in destinations],
        classes,
        sizes,
    )
    distances = [
        aliasing.distance(given, one, other)
        for number, one in enumerate(written)
        for other in given
        if other not in written[: number + 1] and given[one].size and given[other].size
    ]
    table = executable.table(sizes, thread_count(threads), distances)
    fixed = {
        number: value for number, value in numbers.items() if argument_symbol(number) in traced.index_symbols
    }
    is_plain = not (fixed or traced.fixed_inputs or traced.mutated)
    return Call(
        native.runner(), table.words, table.scratch_bytes, traced, executable, sizes, fresh, fixed, is_plain
    )


def _twins(arrays: Sequence[Array], mutated: Sequence[int]) -> dict[int, int]:
    twins: dict[int, int] = {}
    for position in mutated:
        same = [
            other
            for other, array in enumerate(arrays)
            if array.dtype == arrays[position].dtype
            and aliasing.overlap(array, arrays[position]) is Overlap.EXACT
        ]
        twins |= dict.fromkeys(same[1:], min(same, default=0))
    return twins


def _destinations(
    traced: Traced, outs: Sequence[Array] | None, sizes: Mapping[Symbol, int], first_output: int
) -> tuple[list[Destination], list[Allocation]]:
    outputs = traced.graph.outputs
    versions = {
        position: len(outputs) - len(traced.mutated) + number
        for number, position in enumerate(traced.mutated)
    }
    if outs is not None and len(outs) != len(traced.results):
        raise ArgumentError(f"out= has {len(outs)} arrays for {len(traced.results)} results")
    wanted = [
        each if each >= 0 else versions[~each] for each in traced.results if each >= 0 or outs is not None
    ]
    destinations = []
    fresh: list[Allocation] = []
    for number, graph_output in enumerate(wanted):
        node = outputs[graph_output]
        shape, dtype = tuple(int(evaluate(size, sizes)) for size in node.shape), node.dtype
        if outs is None:
            fresh.append((np.empty if math.prod(shape) < _ALIGNED_ELEMENTS else aligned_empty, shape, dtype))
        else:
            dtype = dtypes.as_dtype(outs[number].dtype)
            check_same_kind(node.dtype, dtype)
            if outs[number].shape != shape:
                raise ShapeError(
                    f"output {number} has shape {outs[number].shape}, but its result has shape {shape}"
                )
        destinations.append(Destination(graph_output, first_output + number, dtype))
    destinations += [
        Destination(number, position, outputs[number].dtype) for position, number in versions.items()
    ]
    return destinations, fresh


def _homes(
    given: Mapping[int, Array],
    label: Mapping[int, str],
    written: Sequence[int],
    twins: Mapping[int, int],
    traced: Traced,
) -> dict[int, int]:
    """Maps each array that is exactly an earlier one, and is or becomes written, to that one."""
    homes: dict[int, int] = {}
    copies: set[int] = set()
    reason = ""
    for one in written:
        for other in given:
            kind = (
                Overlap.NONE if other == one or other in twins else aliasing.overlap(given[one], given[other])
            )
            if kind is Overlap.NONE:
                continue
            if other in written:
                raise AliasingError(f"{label[one]} and {label[other]} are both written, and overlap")
            if (other, one) in traced.late_reads:
                raise AliasingError(
                    f"{label[other]} is read after {label[one]}, which overlaps it, is written; "
                    "pass one array, and take both views inside the function"
                )
            if kind is Overlap.PARTIAL or one in traced.mutated:
                copies.add(other)
                reason = f"{label[one]} overlaps {label[other]} without being exactly the same elements"
            else:
                homes[other] = homes.setdefault(one, other)
    if copies:
        raise NeedsCopies(copies, reason)
    return {position: home for position, home in homes.items() if position != home}
