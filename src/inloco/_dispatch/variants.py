"""The traces and plans of one function, each reused for as long as its guards hold."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from inloco._base import guards, log
from inloco._base.capacity import allocating
from inloco._base.dtypes import DType
from inloco._base.fingerprint import fingerprint
from inloco._base.guards import Guards
from inloco._base.recent import Recent
from inloco._base.symbolic import Symbol
from inloco._base.target import Target, current_target
from inloco._compiler.assembly import assemble
from inloco._compiler.kernels import GPU
from inloco._compiler.outputs import has_sums
from inloco._compiler.plan import Layout, Plan, make_plan
from inloco._devices.device import AnyArray, Device
from inloco._dispatch import causes
from inloco._graph import build
from inloco._graph.origin import Checking, checked_as
from inloco._runtime.executable import Executable, Runnable
from inloco._runtime.scripts import DeviceExecutable
from inloco._runtime.stride_classes import StrideClass, symbolic_strides, with_open_sizes
from inloco._tracing.draws import has_seeds
from inloco._tracing.options import Options
from inloco._tracing.traced import ArrayType, Static, Traced, trace_function
from inloco._tracing.variable import Variable

# Bounds the memory of a function that specialises on ever new sizes or values.
_VARIANT_LIMIT = 64
_SIGNATURE_LIMIT = 256


@dataclass(frozen=True)
class Destination:
    """Where one of the graph's outputs goes."""

    graph_output: int
    position: int
    dtype: DType


@dataclass(frozen=True)
class Copied:
    """A function that came from a pickle, and so may come again, with every task of a computation."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class _Traces(dict[Hashable, list[Traced]]):
    def add(self, key: Hashable, traced: Traced) -> None:
        if len(self) >= _SIGNATURE_LIMIT:
            self.clear()
        self[key] = [traced, *self.get(key, ())][:_VARIANT_LIMIT]


# Those of copied functions, by all that a function could read when it was traced.
_shared: Recent[_Traces] = Recent(16)


class Variants:
    """`names` are those of the function's positional arguments, and `title` its own."""

    def __init__(
        self, function: Callable[..., Any], title: str, names: Sequence[str], options: Options
    ) -> None:
        self.function, self.title, self.names, self.options = function, title, names, options
        # For the log: why its latest trace was needed, or its first will be.
        self.cause = causes.FIRST_CALL
        self._traces = _Traces()
        # Whether a trace uses variables or seeds that it was not passed.
        self.has_state = False

    def names_with(self, captured: Sequence[Variable]) -> Sequence[str]:
        return [*self.names, *(each._label for each in captured)] if captured else self.names

    def traced(
        self,
        arguments: Sequence[Any],
        arrays: Sequence[AnyArray],
        types: Sequence[ArrayType],
        sizes: dict[Symbol, int],
        duplicates: Mapping[int, int],
        captured: Sequence[Variable],
    ) -> Traced:
        for traced in self._traces.get(_signature(arguments, types, duplicates), ()):
            if traced.serves(arguments, arrays, sizes):
                return traced
        return self.trace(arguments, types, Guards(dict(sizes)), duplicates, captured, arrays)

    def trace(
        self,
        arguments: Sequence[Any],
        types: Sequence[ArrayType],
        guards: Guards,
        duplicates: Mapping[int, int],
        captured: Sequence[Variable],
        arrays: Sequence[AnyArray] = (),
    ) -> Traced:
        key, shared = _signature(arguments, types, duplicates), None
        if isinstance(self.function, Copied) and not captured:
            statics = [each.value for each in arguments if isinstance(each, Static)]
            likeness = fingerprint(
                (self.function.function, self.names, self.options, statics, guards.invented)
            )
            shared = None if likeness is None else _shared.get(likeness, _Traces)
        # The statics are in the likeness, which tells copies of one object to be equal.
        kinds = _signature(
            [None if isinstance(each, Static) else each for each in arguments], types, duplicates
        )
        for traced in shared.get(kinds, ()) if shared else ():
            if traced.serves(arguments, (), guards.examples):
                break
        else:
            names = self.names_with(captured)
            with (
                log.timed("traced", self.title, partial(self._why, key, arguments, names, arrays, guards)),
                checked_as(self.options.checking or Checking()),
                allocating("its constants"),
            ):
                traced = trace_function(self.function, arguments, names, types, guards, duplicates, captured)
            is_general = not (
                traced.input_symbols or traced.fixed_inputs or traced.reshapes or has_seeds(traced)
            )
            if shared is not None and is_general:
                shared.add(kinds, traced)
        self.has_state |= bool(captured) or has_seeds(traced)
        self._traces.add(key, traced)
        return traced

    def _why(
        self,
        key: Any,
        arguments: Sequence[Any],
        names: Sequence[str],
        arrays: Sequence[AnyArray],
        guards: Guards,
    ) -> str:
        traces = dict(self._traces)
        if guards.invented:
            return "a new program"
        if key in traces:
            self.cause = causes.unserved(traces[key][0], arguments, names, arrays, guards.examples)
        elif traces:
            self.cause = causes.new_signature(key, reversed(traces), arguments, names, guards.examples)
        return self.cause


def _signature(arguments: Sequence[Any], types: Sequence[ArrayType], duplicates: Mapping[int, int]) -> Any:
    kinds = tuple(
        (each.key,) if isinstance(each, Static) else type(each) if isinstance(each, int | float) else None
        for each in arguments
    )
    return kinds, tuple(types), tuple(duplicates.items())


def executable_for(
    variants: Variants,
    traced: Traced,
    aliases: Sequence[int],
    destinations: Sequence[Destination],
    classes: Mapping[int, StrideClass],
    sizes: dict[Symbol, int],
    device: Device | None,
) -> tuple[Guards, Runnable]:
    """`aliases` gives each input the position of its array; `classes` has the strides at each position."""
    target = current_target() if device is None else GPU
    key = (tuple(aliases), tuple(destinations), tuple(classes.items()), target.name, device)
    for conditions, executable in traced.plans.get(key, ()):
        if conditions.hold_for(sizes):
            return conditions, executable
    conditions = traced.guards.extended(dict(sizes))
    with log.timed("compiled", variants.title, partial(causes.new_plan, traced, key, variants.names, sizes)):
        plan = _plan(traced, aliases, destinations, classes, conditions, target)
        artifact = assemble(plan, target, [traced.guards, conditions])
        executable = Executable(artifact) if device is None else DeviceExecutable(artifact, device)
    traced.plans[key] = [(conditions, executable), *traced.plans.get(key, ())][:_VARIANT_LIMIT]
    return conditions, executable


def _plan(
    traced: Traced,
    aliases: Sequence[int],
    destinations: Sequence[Destination],
    classes: Mapping[int, StrideClass],
    conditions: Guards,
    target: Target,
) -> Plan:
    inputs = traced.graph.inputs
    with conditions.active(), allocating("its constants"):
        outputs = [traced.graph.outputs[each.graph_output] for each in destinations]
        placed = [
            *((node, alias, node.dtype) for node, alias in zip(inputs, aliases, strict=True)),
            *((node, each.position, each.dtype) for node, each in zip(outputs, destinations, strict=True)),
        ]
        if has_sums(traced.graph):
            # A size that became known through `out=` could change the order of a sum.
            read = {alias for node, alias in zip(inputs, aliases, strict=True) if node in traced.graph.nodes}
            classes = {
                position: kind if position in read else with_open_sizes(kind)
                for position, kind in classes.items()
            }
        else:
            # Tensors in one array must spell its sizes alike, or their offsets could not be compared.
            for node, position, _ in placed:
                if position < len(inputs):
                    for size, other in zip(node.shape, inputs[position].shape, strict=True):
                        guards.is_equal(size, other)
        layouts = [
            Layout(
                position,
                symbolic_strides(
                    classes.get(position, "packed"), build.shape_of(node), dtype.itemsize, position
                ),
                dtype=dtype,
            )
            for node, position, dtype in placed
        ]
        return make_plan(
            traced.graph.giving(outputs),
            layouts[: len(inputs)],
            layouts[len(inputs) :],
            traced.mutated,
            target,
            traced.output_origin,
        )
