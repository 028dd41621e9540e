"""Building a program's variants anew, for a caller that has no Python."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from inloco._base import log
from inloco._base.dtypes import DType
from inloco._base.errors import UnsupportedError
from inloco._base.symbolic import Symbol, substitute
from inloco._base.target import Target
from inloco._devices.device import AnyArray
from inloco._dispatch.boundary import refuse_containers
from inloco._dispatch.declarations import describe
from inloco._dispatch.descriptions import ANY_SHAPE, TensorDesc, buffer_length
from inloco._dispatch.interface import Interface, describe_outputs
from inloco._dispatch.preparing import SIZE_LIMIT, Preparation, Shapes, Variant
from inloco._dispatch.program import Program
from inloco._graph.origin import NAN, Checking, checked_as, input_origin
from inloco._runtime.executable import exact_table
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor
from inloco._tracing.traced import ArrayType, Traced
from inloco._tracing.variable import Variable

ANY_SIZE = range(1, SIZE_LIMIT)


@dataclass(frozen=True)
class Declared:
    """An input or an output, as the header lists it."""

    role: str
    name: str
    description: TensorDesc
    is_written: bool
    # The sizes that each axis of an input may have.
    ranges: Sequence[range] = ()
    # Whether its value decides a size or a branch.
    is_steering: bool = False

    @property
    def label(self) -> str:
        return f"{self.role} '{log.printable(self.name)}'"

    @property
    def dtype(self) -> DType:
        return self.description.dtype

    @property
    def strided_bytes(self) -> int:
        return (
            0 if self.description.strides is None else buffer_length(self.description) * self.dtype.itemsize
        )


class Built(NamedTuple):
    inputs: list[Declared]
    outputs: list[Declared]
    variants: list[Variant]
    captured: Sequence[Variable]
    threads: int | None


def build(program: Program, shapes: Shapes | None, target: Target) -> Built:
    program, shapes = program._taking(shapes, "export")
    refuse_containers(program.outputs, "export")
    whole, divisible = program._function, program._interface.divisible
    try:
        return _built(program, divisible or whole, shapes, target)
    except UnsupportedError:
        # Where a model would rather break its graph for real sizes, counts may still serve.
        if divisible is not None:
            with suppress(UnsupportedError):
                return _built(program, whole, shapes, target)
        raise


def _built(program: Program, function: Callable[..., Any], shapes: Shapes, target: Target) -> Built:
    """It uses a twin, since the program's own code is for this processor alone."""
    interface, options = program._interface, program._dispatcher.variants.options
    are_numbers = [name in interface.numbers for name in interface.inputs]
    interface = replace(interface, numbers={}, divisible=None, optional_inputs={})
    twin = Program(partial(_on_buffers, function, are_numbers), interface, replace(options, device="cpu"), {})
    twin._dispatcher.describe = partial(_types_of_buffers, interface, are_numbers, options.checking)
    preparation = Preparation(twin._dispatcher, interface, shapes, target)
    # The more sizes a variant has fixed, the faster it is.
    variants = sorted(preparation.run(), key=lambda each: len(_symbols_by_axis(each.traced)))
    traces = [each.traced for each in variants]
    if any(map(_overflows, variants)):
        raise UnsupportedError("its arithmetic on sizes, such as a slice's bounds, needs more than 64 bits")
    ranges = [[ANY_SIZE if each is None else each for each in axes] for axes in preparation.ranges()]
    inputs = [
        Declared(
            "input",
            name,
            description,
            any(position in each.mutated for each in traces),
            [_narrowed(traces, ranges, position, axis) for axis in range(len(ranges[position]))],
            any(position in each.watched for each in traces),
        )
        for position, (name, description) in enumerate(interface.inputs.items())
    ]
    outputs = _outputs(traces, interface, inputs)
    return Built(inputs, outputs, variants, twin._dispatcher.captured, options.threads)


def _types_of_buffers(
    interface: Interface, are_numbers: Sequence[bool], checking: Checking | None, arrays: Sequence[AnyArray]
) -> tuple[list[ArrayType], dict[Symbol, int]]:
    """As in Python, a checked run takes an infinite number for a bound or a mask."""
    types, sizes = describe(interface, arrays)
    with checked_as(checking or Checking()):
        for position, name in compress(enumerate(interface.inputs), are_numbers):
            origin = input_origin(name)
            types[position] = replace(
                types[position], origin=replace(origin, forbidden=origin.forbidden & NAN)
            )
    return types, sizes


def _overflows(variant: Variant) -> bool:
    """Python would redo such a prologue with its own integers."""
    artifact, sizes = variant.compiled.artifact, variant.compiled.guards.examples
    table = exact_table(artifact, sizes, memoryview(artifact.table).cast("q").tolist()) or ()
    return not all(-(2**63) <= word < 2**63 for word in table)


def _on_buffers(function: Callable[..., Any], are_numbers: Sequence[bool], *tensors: Tensor) -> Any:
    """Kernels do the arithmetic on numbers, and a result that is a written input gets a copy."""
    given = (each.item() if is_number else each for each, is_number in zip(tensors, are_numbers, strict=True))
    result = function(*given)
    if isinstance(result, tuple | list):
        return tuple(map(_apart, result))
    return _apart(result)


def _apart(value: Any) -> Any:
    return as_tensor(value).detached() if isinstance(value, Tensor | Variable) else value


def _symbols_by_axis(traced: Traced) -> dict[tuple[int, int], Symbol]:
    """By the position of the input, and its axis."""
    return {
        (position, axis): size
        for position, each in enumerate(traced.inputs)
        for axis, size in enumerate(each.shape)
        if isinstance(size, Symbol)
    }


def ranges_by_symbol(traced: Traced, inputs: Sequence[Declared]) -> dict[Symbol, range]:
    return {symbol: inputs[at].ranges[axis] for (at, axis), symbol in _symbols_by_axis(traced).items()}


def _narrowed(traces: Sequence[Traced], ranges: Sequence[Sequence[range]], position: int, axis: int) -> range:
    """An axis that was left open has the range of what it must equal, if that is the same in all variants."""
    if ranges[position][axis] is not ANY_SIZE:
        return ranges[position][axis]
    found = set()
    for traced in traces:
        size: Any = traced.inputs[position].shape[axis]
        size = traced.guards.solved.get(size, size)
        equals = [
            ranges[at][other]
            for (at, other), symbol in _symbols_by_axis(traced).items()
            if traced.guards.solved.get(symbol, symbol) == size
        ]
        found.add(range(size, size + 1) if isinstance(size, int) else min(equals, key=len, default=ANY_SIZE))
    widest = max(found, key=len)
    return (
        widest
        if all(each == widest or (len(each) == 1 and each[0] in widest) for each in found)
        else ANY_SIZE
    )


def _outputs(traces: Sequence[Traced], interface: Interface, inputs: Sequence[Declared]) -> list[Declared]:
    if any(each.finishers for each in traces):
        raise UnsupportedError("a sparse result needs Python; return its arrays instead")
    if len({tuple(each.dtype for each in it.outputs[: len(it.results)]) for it in traces}) > 1:
        raise UnsupportedError("the number or the types of its results change with its inputs' sizes")
    outputs = []
    for number, (name, first) in enumerate(describe_outputs(traces[0], interface).items()):
        shapes = [_spelled(each, number, inputs) for each in traces]
        shape: Sequence[int | str] = ANY_SHAPE
        if len(set(map(len, shapes))) == 1:
            shape = [each[0] if len(set(each)) == 1 else "?" for each in zip(*shapes, strict=True)]
        description = TensorDesc(shape, first.dtype, first.strides, quantization=first.quantization)
        outputs.append(Declared("output", name, description, True))
    return outputs


def _spelled(traced: Traced, number: int, inputs: Sequence[Declared]) -> list[int | str]:
    """An output's shape, with "?" for each size that varies."""
    fixed = {
        symbol: values[0] for symbol, values in ranges_by_symbol(traced, inputs).items() if len(values) == 1
    }
    sizes = (substitute(each, fixed) for each in traced.outputs[number].shape)
    return [each if isinstance(each, int) else "?" for each in sizes]
