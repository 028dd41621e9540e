"""What is known of a program before it meets any arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inloco._artifact.encoding import TRANSIENT, stored
from inloco._base import guards
from inloco._base.errors import ShapeError
from inloco._base.forks import cached_property
from inloco._base.guards import ExamplesMustChange, Guards
from inloco._base.symbolic import Integer, NamedSize, Shape, Symbol
from inloco._base.target import GPU_TARGET, Target, current_target
from inloco._devices.device import Device
from inloco._dispatch.descriptions import ANY_SHAPE, TensorDesc, has_containers, layout_of
from inloco._dispatch.dispatcher import Dispatcher
from inloco._dispatch.header import Header
from inloco._dispatch.placement import place
from inloco._dispatch.plans import Compiled, Destination, PlanKey
from inloco._runtime.stride_classes import classify, free_strides
from inloco._tracing.input_symbols import symbols_read
from inloco._tracing.trace import NeedsInputs
from inloco._tracing.traced import ArrayType, Traced, argument_symbol
from inloco._tracing.variable import Captures, Variable

# Stand-ins for named sizes before any call has given real ones. The first divides by all that is
# usual; the others suit a function that needs something small.
_INVENTED_SIZES = (96, 8, 2)


@stored
@dataclass(frozen=True)
class Interface:
    """What a front end declares about its function."""

    title: str
    inputs: Mapping[str, TensorDesc]
    # By default the results are named "output", or "output_0" and so on.
    output_names: Sequence[str] | None = None
    # Stands until tracing knows better, and gives outputs their strides and quantisation.
    declared_outputs: Mapping[str, TensorDesc] = field(default_factory=dict)
    # Inputs that are Python numbers, with an example of each.
    numbers: Mapping[str, int | float | complex] = field(default_factory=dict)
    # Whether sizes with one name must be equal. Models name sizes too carelessly for that.
    names_bind: bool = True
    # Takes the function's place where that is not called inside another, and may end in a `GraphBreak`.
    divisible: Callable[..., Any] | None = field(default=None, metadata=TRANSIENT)
    # The state that a model keeps from call to call.
    variables: Mapping[str, Variable] = field(default_factory=dict, metadata=TRANSIENT)
    # Whether a call may give an input other sizes than the fixed ones that it declares.
    is_resizable: bool = False
    # The axis of each input that may be empty without a trace of its own. Its symbol's least value is 0.
    pasts: Mapping[str, int] = field(default_factory=dict)
    # Inputs that have a default value, and what gives the program that takes some of them after the others.
    optional_inputs: Mapping[str, TensorDesc] = field(default_factory=dict)
    feeding: Callable[[tuple[str, ...]], Any] | None = field(default=None, metadata=TRANSIENT)
    # Gives the program that takes the arrays of sequences and optionals, by the forms of all inputs.
    flattening: Callable[[Any], Any] | None = field(default=None, metadata=TRANSIENT)
    # Whether host arrays with gaps are copied, and so never compile anything.
    packs_inputs: bool = False
    metadata: Mapping[str, str | bytes] = field(default_factory=dict)
    # For an ONNX model. It infers shapes, so it waits until it is asked for.
    header: Callable[[], Header | None] = field(default=lambda: None, metadata=TRANSIENT)

    @cached_property
    def arrays(self) -> dict[str, TensorDesc]:
        return {name: each for name, each in self.inputs.items() if name not in self.numbers}

    @cached_property
    def has_containers(self) -> bool:
        """Whether an input or an output is a sequence or an optional."""
        return has_containers(self.inputs) or has_containers(self.declared_outputs)

    def arguments(self, arrays: Iterable[Any]) -> list[Any]:
        """The arrays, with the examples of the numbers among them."""
        given = iter(arrays)
        return [self.numbers[name] if name in self.numbers else next(given) for name in self.inputs]

    def is_unranked(self, description: TensorDesc) -> bool:
        return description.shape == ANY_SHAPE and not self.names_bind

    def shapes_for(self, given: Iterable[Sequence[Integer]]) -> list[Shape]:
        """The shapes to trace for arrays of the `given` ones, if these fit at all.

        Only a size that departs from its declaration becomes a symbol, so the others stay constants.
        """
        shapes = []
        for (name, description), actual in zip(self.arrays.items(), given, strict=True):
            shape = description.shape
            if self.is_unranked(description):
                shape = tuple(f"{name}[{axis}]" for axis in range(len(actual)))
            elif self.is_resizable and len(shape) == len(actual):
                shape = tuple(
                    size
                    if isinstance(size, str) or guards.must_equal(actual[axis], size)
                    else f"{name}[{axis}]"
                    for axis, size in enumerate(shape)
                )
            shapes.append(shape)
        return self.symbolic(shapes)

    def symbolic(self, shapes: Iterable[Sequence[int | str]]) -> list[Shape]:
        """The shapes of the arrays, with symbols for the named sizes."""
        used: set[str] = set()

        def symbol(name: str, is_past: bool) -> Symbol:
            while name in used and not self.names_bind:
                name += "'"
            used.add(name)
            return NamedSize(name, 0 if is_past else 1)

        return [
            tuple(
                symbol(size, self.pasts.get(name) in (axis, axis - len(shape)))
                if isinstance(size, str)
                else size
                for axis, size in enumerate(shape)
            )
            for name, shape in zip(self.arrays, shapes, strict=True)
        ]


def trace_ahead(dispatcher: Dispatcher, interface: Interface) -> Traced | None:
    """A trace on invented sizes, which finds errors early and names the sizes of the outputs."""
    if any(map(interface.is_unranked, interface.arrays.values())):
        return None
    numbers = interface.numbers
    shapes = interface.symbolic(each.shape for each in interface.arrays.values())
    arguments = [numbers.get(name) for name in interface.inputs]
    types = [
        ArrayType(each.dtype, shape) for each, shape in zip(interface.arrays.values(), shapes, strict=True)
    ]
    symbols = list(dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, Symbol)))
    indices = {
        argument_symbol(number): each for number, each in enumerate(arguments) if isinstance(each, int)
    }
    errors = []
    for invented in _INVENTED_SIZES if symbols else _INVENTED_SIZES[:1]:
        examples = dict.fromkeys(symbols, invented) | indices
        try:
            for _ in range(2 * len(symbols) + 3):
                try:
                    traced = _traced(
                        dispatcher, interface, [None] * len(types), types, Guards(dict(examples), True)
                    )
                    return traced if traced.continuation is None else None
                except Captures as found:
                    dispatcher.capture(found)
                except ExamplesMustChange as change:
                    # Sizes with one name, as of each layer's cache, would each cost another trace.
                    alike = guards.namesakes(change.symbol, examples)
                    is_first = all(examples[each] == invented for each in alike)
                    examples |= dict.fromkeys(alike if is_first else [change.symbol], change.value)
            raise ShapeError("no sizes could be found that suit all of its operators")
        except NeedsInputs:
            return None
        except (ShapeError, IndexError) as error:
            errors.append(error)
    # A model may need sizes that we did not guess. It fails, if it does, when it meets real ones.
    if symbols and interface.declared_outputs:
        return None
    raise errors[0]


def _traced(
    dispatcher: Dispatcher,
    interface: Interface,
    examples: Sequence[Any],
    types: Sequence[ArrayType],
    guards: Guards,
    needs_graph: bool = False,
) -> Traced:
    captured, arguments = dispatcher.captured, interface.arguments(examples)
    unknown: list[Any] = [None] * len(captured)
    types = [*types, *(ArrayType(each.dtype, each.shape) for each in captured)]
    return dispatcher.variants.traced(
        [*arguments, *unknown], [*examples, *unknown], types, guards, {}, captured, needs_graph
    )


def plan_ahead(
    dispatcher: Dispatcher,
    interface: Interface,
    examples: Sequence[Any],
    types: Sequence[ArrayType],
    guards: Guards,
    target: Target | None = None,
) -> tuple[Traced, Compiled]:
    """For a call on separate arrays that lie as declared. An example is None unless its values matter.

    Without a `target`, it is for the device that such a call runs on.
    """
    sizes = dict(guards.examples)
    device = None if target else device_of(dispatcher)
    target = target or (current_target() if device is None else GPU_TARGET)
    for needs_graph in (False, True):
        traced = _traced(dispatcher, interface, examples, types, guards, needs_graph)
        first, count = len(traced.inputs), len(traced.outputs) - len(traced.mutated)
        positions = [*range(first, first + count), *traced.mutated]
        destinations = (Destination(at, each, traced.outputs[at].dtype) for at, each in enumerate(positions))
        layouts = {
            position: layout_of(each)
            for position, each in (
                *enumerate(interface.arrays.values()),
                *enumerate(interface.declared_outputs.values(), first),
            )
            if each.strides is not None
        }
        classes = {
            position: kind for position, each in layouts.items() if (kind := classify(each)) != "packed"
        }
        known = sizes | (symbols_read(traced.input_symbols, examples) or {})
        for position, kind in classes.items():
            known |= free_strides(kind, layouts[position], position)
        key = PlanKey(tuple(range(first)), tuple(destinations), tuple(classes.items()), target.name)
        if compiled := dispatcher.variants.compiled(traced, key, known, target, device):
            return traced, compiled
    raise AssertionError("a trace with a graph can be compiled")


def device_of(dispatcher: Dispatcher) -> Device | None:
    """That of a call on host arrays."""
    return place(dispatcher.variants.options.device, dispatcher.captured, ()).device


def describe_outputs(traced: Traced | None, interface: Interface) -> dict[str, TensorDesc]:
    if traced is None:
        return dict(interface.declared_outputs)
    count = len(traced.results)
    names = interface.output_names or (
        ["output"] if count == 1 else [f"output_{number}" for number in range(count)]
    )
    outputs = {}
    for name, result in zip(names, traced.results, strict=True):
        node = traced.outputs[result] if result >= 0 else traced.inputs[~result]
        with traced.guards.active():
            shape = [size if isinstance(size, int) else str(size) for size in map(guards.resolve, node.shape)]
            is_counted = any(map(guards.has_counts, node.shape))
        declared = interface.declared_outputs.get(name) or TensorDesc(shape, node.dtype)
        if is_counted and len(declared.shape) == len(shape) and declared.shape != ANY_SHAPE:
            shape = list(declared.shape)
        outputs[name] = TensorDesc(shape, node.dtype, declared.strides, quantization=declared.quantization)
    return outputs
