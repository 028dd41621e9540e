"""Checking one call's arrays against each other, and settling all that a run of it needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from inloco._base import dtypes
from inloco._base.capacity import require
from inloco._base.dtypes import DType
from inloco._base.errors import AliasingError, ArgumentError, InlocoError, UnsupportedError
from inloco._base.guards import Guards
from inloco._base.memory import aligned_empty
from inloco._base.symbolic import Symbol, evaluate, symbols_of
from inloco._base.target import GPU_TARGET, current_target
from inloco._base.threads import thread_count
from inloco._devices import transfers
from inloco._devices.device import AnyArray, Device, DeviceArray
from inloco._dispatch.placement import Placement
from inloco._dispatch.plans import Destination, PlanKey
from inloco._dispatch.variants import Variants
from inloco._runtime import aliasing, native, stride_classes, timing
from inloco._runtime.aliasing import Overlap
from inloco._runtime.arrays import check_writable
from inloco._runtime.executable import Executable, Runnable
from inloco._runtime.failures import error_of
from inloco._runtime.scripts import DeviceExecutable
from inloco._tracing.draws import drawing
from inloco._tracing.input_symbols import symbols_read
from inloco._tracing.operands import check_same_kind
from inloco._tracing.trace import call_site
from inloco._tracing.traced import ArrayType, Traced, argument_symbol
from inloco._tracing.variable import Variable

# Gives the symbolic types of a call's arrays, and the values of their symbols.
Describe = Callable[[Sequence[AnyArray]], tuple[list[ArrayType], dict[Symbol, int]]]
Allocation = tuple[Callable[..., AnyArray], tuple[int, ...], DType]
# From here on, stores that straddle cache lines cost more than aligning the array does.
_ALIGNED_ELEMENTS = 1 << 14


@dataclass(slots=True)
class Call:
    """Serves every call with the same shapes and strides whose arrays overlap in the same way.

    `run(words, arena, *inputs, *scalars, *outputs)` does the work.
    """

    run: native.Run
    words: Any
    scratch_bytes: int
    traced: Traced
    executable: Runnable
    # None is the CPU.
    device: Device | None
    sizes: dict[Symbol, int]
    # The outputs to allocate, if the caller gave none.
    fresh: list[Allocation]
    # Arguments, by number, whose values went into `words`.
    fixed_numbers: dict[int, int]
    # The same for arrays, by position.
    fixed_arrays: list[tuple[int, bytes]]
    # Whether there is more to check or convert than the key of the call covers.
    is_plain: bool
    distances: Sequence[aliasing.Distance]
    # Whether the shapes of its results depend on run-time indices.
    has_moving_shapes: bool
    # It cannot fail, and is one native call that keeps the GIL, so neither Ctrl-C nor a fork can split it.
    is_atomic: bool
    # Whether it is plain, and one native call that gives one small result, with no scratch memory.
    is_bare: bool = False

    def has_values_of(self, arrays: Sequence[AnyArray]) -> bool:
        for position, values in self.fixed_arrays:  # noqa: SIM110 - a generator costs 0.3 µs a call
            if arrays[position].tobytes() != values:
                return False
        return True

    def at_indices(self, arguments: Sequence[Any]) -> Call | None:
        """This call for other values of its run-time indices; None if they need more than a new table."""
        if self.has_moving_shapes:
            return None
        fixed, sizes = {}, self.sizes.copy()
        for number in self.fixed_numbers:
            fixed[number] = sizes[argument_symbol(number)] = arguments[number]
        if twin := self.resized(sizes):
            twin.fixed_numbers = fixed
        return twin

    def resized(self, sizes: dict[Symbol, int]) -> Call | None:
        """A copy with the table for other sizes; None if a guard does not hold for them."""
        table = self.executable.resized(self.words, sizes)
        if table is None:
            return None
        twin = Call(*_fields_of(self))
        twin.words, twin.scratch_bytes, twin.is_atomic = table
        twin.sizes = sizes
        return twin

    def settle(self) -> None:
        """Sets `is_bare` from the other fields."""
        traced = self.traced
        self.is_bare = (
            self.is_plain
            and self.device is None
            and not self.scratch_bytes
            and traced.results == [0]
            and not (traced.is_tuple or traced.has_numbers or traced.finishers or traced.is_indirect)
            and all(allocate is np.empty for allocate, _, _ in self.fresh)
        )

    def error(self, status: bytes, is_direct: bool = False) -> InlocoError:
        # An operator called on arrays is traced once, for all the lines that call it.
        return error_of(status, self.executable.artifact, self.sizes, call_site() if is_direct else None)

    def with_counts(self, counts: Any) -> dict[Symbol, int]:
        return self.sizes | dict(zip(self.traced.counts, counts.tolist(), strict=True))


# `dataclasses.replace` takes longer than all the rest of `at_indices`.
_fields_of = attrgetter(*Call.__slots__)


class Misfit(NamedTuple):
    """An output has another shape than its result. `shapes` are all results', for resizing the outputs."""

    shapes: Sequence[tuple[int, ...]]
    reason: str


class NeedsCopies(NamedTuple):
    """These inputs overlap something that is written, in a way that no plan can serve."""

    positions: set[int]
    reason: str


def prepare(
    variants: Variants,
    describe: Describe,
    arguments: Sequence[Any],
    captured: Sequence[Variable],
    given_outs: Sequence[AnyArray] | None,
    placement: Placement,
    threads: int | None = None,
    needs_graph: bool = False,
) -> Call | NeedsCopies | Misfit:
    """`arguments` end with the arrays of the `captured` variables. Nothing is written."""
    arrays = [each for each in arguments if isinstance(each, np.ndarray | DeviceArray)]
    names = variants.names_with(captured)
    labels = [
        name
        for name, each in zip(names, arguments, strict=True)
        if isinstance(each, np.ndarray | DeviceArray)
    ]
    device = placement.device
    types, sizes = describe(arrays[: len(arrays) - len(captured)])
    types += [ArrayType(each.dtype, each.shape) for each in captured]
    numbers = {number: each for number, each in enumerate(arguments) if type(each) is int}
    sizes |= {argument_symbol(number): value for number, value in numbers.items()}
    traced = variants.traced(arguments, arrays, types, Guards(dict(sizes)), {}, captured, needs_graph)
    if duplicates := _duplicates(arrays, traced.mutated):
        for position in traced.mutated:
            check_writable(arrays[position], labels[position])
        traced = variants.traced(
            arguments, arrays, types, Guards(dict(sizes)), duplicates, captured, needs_graph
        )
    sizes |= symbols_read(traced.input_symbols, arrays) or {}
    outs = None if traced.is_indirect else given_outs
    first_output = len(traced.inputs)
    if traced.rooms and given_outs is not None and (traced.mutated or traced.finishers):
        # The results are copied to `out=` after the run, when it would be too late to refuse them.
        if traced.open_outputs:
            raise UnsupportedError("a result's size depends on data, so this function takes no out=")
        if isinstance(found := _destinations(traced, given_outs, sizes, first_output), Misfit):
            return found
    if isinstance(found := _destinations(traced, outs, sizes, first_output), Misfit):
        return found
    destinations, fresh = found
    loose = _loose(arrays, traced) if variants.packs_inputs and device is None else []
    given = {position: each for position, each in enumerate(arrays) if position not in loose}
    given |= dict(enumerate(outs or (), first_output))
    label = dict(enumerate(labels)) | {
        first_output + number: f"output {number}" for number in range(len(outs or ()))
    }
    written = [*traced.mutated, *(position for position in given if position >= first_output)]
    for position in written:
        check_writable(given[position], label[position])
    aliases = _aliases(given, label, written, duplicates, traced)
    if isinstance(aliases, NeedsCopies):
        return aliases
    placed: Mapping[int, stride_classes.Shaped] = (
        given
        if device is None
        else {position: stride_classes.on_device(each) for position, each in given.items()}
    )
    if outs is None and device is None and not (loose or traced.is_indirect):
        placed = {**placed, **_reorder_results(traced, arrays, sizes, fresh)}
    classes = {
        position: stride_classes.classify(array)
        for position, array in placed.items()
        if position not in aliases
    }
    classes = {position: kind for position, kind in classes.items() if kind != "packed"}
    for position, kind in classes.items():
        sizes |= stride_classes.free_strides(kind, placed[position], position)
    target = current_target() if device is None else GPU_TARGET
    key = PlanKey(
        tuple(aliases.get(position, position) for position in range(first_output)),
        tuple(each._replace(position=aliases.get(each.position, each.position)) for each in destinations),
        tuple(classes.items()),
        target.name,
    )
    compiled = variants.compiled(traced, key, sizes, target, device)
    if compiled is None:
        return prepare(variants, describe, arguments, captured, given_outs, placement, threads, True)
    executable = compiled.on(device)
    distances = aliasing.distances(given, written)
    threads = thread_count(threads or variants.options.threads)
    table = executable.table(sizes, threads, distances)
    assert table is not None
    made = sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in fresh) if outs is None else 0
    if isinstance(executable, DeviceExecutable):
        travelling = {position: placed[position] for position in given if type(given[position]) is np.ndarray}
        for position, scalar in enumerate(traced.scalars, len(arrays)):
            travelling[position] = stride_classes.packed((), scalar.dtype)
        if placement.exports or traced.is_indirect:
            fresh, made = [(partial(transfers.empty, executable.device), *each[1:]) for each in fresh], 0
        else:
            travelling |= {
                position: stride_classes.packed(*each[1:])
                for position, each in enumerate(fresh, first_output)
            }
        require(made, "its results")
        targets = {
            each: aliases.get(each, each)
            for each in (*written, *range(first_output, first_output + len(fresh)))
        }
        run: native.Run = timing.device_runner(executable, sizes, travelling, first_output, targets)
    else:
        assert isinstance(executable, Executable)
        made += sum(arrays[position].nbytes for position in loose)
        bounds = ", at the most that data or a loop's index can make their sizes" * bool(traced.guards.counts)
        require(made + table.scratch_bytes, f"its results and intermediate values{bounds}")
        run = timing.runner(executable, sizes)
        run = Packing(run, loose) if loose else run
    if traced.rooms:
        fresh.append(allocation((len(traced.counts),), dtypes.INT64))
    indices = {argument_symbol(number) for number in numbers}
    moves = any(symbols_of(size) & indices for node in traced.rooms or traced.outputs for size in node.shape)
    fixed = {
        number: value for number, value in numbers.items() if argument_symbol(number) in traced.index_symbols
    }
    call = Call(
        drawing(run, traced),
        table.words,
        table.scratch_bytes,
        traced,
        executable,
        device,
        sizes,
        fresh,
        fixed,
        [(position, arrays[position].tobytes()) for position in traced.watched],
        not (fixed or traced.watched or traced.mutated),
        distances,
        moves or bool(traced.reshapes),
        table.is_atomic,
    )
    call.settle()
    return call


def allocation(shape: tuple[int, ...], dtype: DType) -> Allocation:
    return np.empty if math.prod(shape) < _ALIGNED_ELEMENTS else aligned_empty, shape, dtype


def _reorder_results(
    traced: Traced, arrays: Sequence[AnyArray], sizes: Mapping[Symbol, int], fresh: list[Allocation]
) -> dict[int, stride_classes.Outline]:
    """Lets new results keep their inputs' order, as NumPy's do. Gives those that change, by position."""
    if all(each.flags.c_contiguous for each in arrays):
        return {}
    outlines = {}
    for number, layout in traced.layouts.items():
        if order := layout.inherited_order(arrays, sizes):
            _, shape, dtype = fresh[number]
            outline = outlines[len(traced.inputs) + number] = stride_classes.packed(shape, dtype, order)
            fresh[number] = partial(aligned_empty, strides=outline.strides), shape, dtype
    return outlines


def _loose(arrays: Sequence[AnyArray], traced: Traced) -> list[int]:
    return [at for at, each in enumerate(arrays) if not each.flags.c_contiguous and at not in traced.mutated]


@dataclass(frozen=True)
class Packing:
    """Called as the run that it wraps, which gets packed copies of the arrays at the `loose` positions."""

    run: native.Run
    loose: Sequence[int]

    def __call__(self, words: Any, arena: Any, *arrays: Any) -> bytes | None:
        return self.run(
            words, arena, *(each.copy() if at in self.loose else each for at, each in enumerate(arrays))
        )

    def bound(self, arrays: Sequence[Any]) -> native.Run:
        """For one thread's runs on arrays like these. They all use the same copies."""
        copies = {at: aligned_empty(arrays[at].shape, arrays[at].dtype) for at in self.loose}

        def run(words: Any, arena: Any, *arrays: Any) -> bytes | None:
            for at, copy in copies.items():
                copy[...] = arrays[at]
            return self.run(words, arena, *(copies.get(at, each) for at, each in enumerate(arrays)))

        return run


def _duplicates(arrays: Sequence[AnyArray], mutated: Sequence[int]) -> dict[int, int]:
    duplicates: dict[int, int] = {}
    for position in mutated:
        same = [
            other
            for other, array in enumerate(arrays)
            if array.dtype == arrays[position].dtype
            and aliasing.overlap(array, arrays[position]) is Overlap.EXACT
        ]
        if position not in duplicates:
            duplicates |= {other: position for other in same if other != position}
    return duplicates


def _destinations(
    traced: Traced, outs: Sequence[AnyArray] | None, sizes: Mapping[Symbol, int], first_output: int
) -> tuple[list[Destination], list[Allocation]] | Misfit:
    outputs = traced.rooms[:-1] or traced.outputs
    versions = {
        position: len(outputs) - len(traced.mutated) + number
        for number, position in enumerate(traced.mutated)
    }
    if outs is not None and traced.finishers:
        raise ArgumentError("a sparse result is always new, so it takes no out=")
    if outs is not None and len(outs) != len(traced.results):
        raise ArgumentError(f"out= has {len(outs)} arrays for {len(traced.results)} results")
    wanted = [
        each if each >= 0 else versions[~each] for each in traced.results if each >= 0 or outs is not None
    ]
    destinations = []
    fresh: list[Allocation] = []
    shapes = [tuple(int(evaluate(size, sizes)) for size in outputs[each].shape) for each in wanted]
    for number, (graph_output, shape) in enumerate(zip(wanted, shapes, strict=True)):
        node = outputs[graph_output]
        dtype = node.dtype
        if outs is None:
            fresh.append(allocation(shape, dtype))
        else:
            dtype = dtypes.as_dtype(outs[number].dtype)
            check_same_kind(node.dtype, dtype)
            if outs[number].shape != shape:
                reason = f"output {number} has shape {outs[number].shape}, but its result has shape {shape}"
                return Misfit(shapes, reason)
        destinations.append(Destination(graph_output, first_output + number, dtype))
    destinations += [
        Destination(number, position, outputs[number].dtype) for position, number in versions.items()
    ]
    return destinations, fresh


def _aliases(
    given: Mapping[int, AnyArray],
    label: Mapping[int, str],
    written: Sequence[int],
    duplicates: Mapping[int, int],
    traced: Traced,
) -> dict[int, int] | NeedsCopies:
    """Maps each array that is exactly an earlier one, and is or becomes written, to that one."""
    aliases: dict[int, int] = {}
    copies: set[int] = set()
    reason = ""
    for one in written:
        for other in given:
            kind = (
                Overlap.NONE
                if other == one or other in duplicates
                else aliasing.overlap(given[one], given[other])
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
                aliases[other] = aliases.setdefault(one, other)
    if copies:
        return NeedsCopies(copies, reason)
    return {position: alias for position, alias in aliases.items() if position != alias}
