"""Programs: functions with declared inputs, and bindings of them to buffers."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

from inloco._base.dtypes import Array
from inloco._base.errors import AliasingError, ArgumentError, InlocoError, UnsupportedError
from inloco._base.fingerprint import fingerprint
from inloco._base.guards import Guards
from inloco._base.target import Target
from inloco._devices.device import AnyArray
from inloco._dispatch.adapting import Adapted
from inloco._dispatch.binding import Binding, SegmentedBinding, following
from inloco._dispatch.boundary import callers_outputs, flat_inputs, refuse_containers
from inloco._dispatch.calls import Misfit, NeedsCopies
from inloco._dispatch.declarations import Declarations, describe
from inloco._dispatch.descriptions import ContainerDesc, TensorDesc, has_containers
from inloco._dispatch.dispatcher import Dispatcher
from inloco._dispatch.explain import explain
from inloco._dispatch.interface import Interface, describe_outputs, device_of, plan_ahead, trace_ahead
from inloco._dispatch.preparing import Preparation, Shapes, Variant, start_up
from inloco._graph.origin import checked_as
from inloco._pickles import reduced
from inloco._runtime.arrays import as_argument, as_buffer, is_dask_array
from inloco._runtime.executable import Runnable
from inloco._tracing.arguments import is_dynamic
from inloco._tracing.draws import undoing_draws
from inloco._tracing.operands import is_traced, write_results
from inloco._tracing.options import Options
from inloco._tracing.trace import active_trace, operating
from inloco._tracing.variable import Variable, snapshots

# Each choice of optional inputs, and each structure of sequences, has packed weights of its own.
_EXTENSION_LIMIT = 8


class _StatefulDispatcher(Dispatcher):
    """For a model that may count draws, which it takes segment by segment."""

    def __call__(self, arguments: Sequence[Any], out: Any = None, adapted: Adapted | None = None) -> Any:
        if adapted is not None:
            return super().__call__(arguments, out, adapted)
        with undoing_draws():
            return super().__call__(arguments, out)


class Program:
    """A compiled graph. Made by a jitted function's `compile`, by `load` and by `directml.compile_operator`.

    Any number of threads may call one program at once.
    """

    # Gives the kind and the fields from which `_pickles.restore` makes it again. Its front end sets it.
    _recipe: Callable[[], tuple[Any, ...]] | None = None
    # That of the recipe, unless it holds the user's function, whose captured objects may change.
    _digest: str | None = None

    def __init__(
        self,
        function: Callable[..., Any],
        interface: Interface,
        options: Options,
        outputs: dict[str, TensorDesc] | None = None,
    ) -> None:
        """Unless the `outputs` are known, it traces the function to find them."""
        self._function, self._interface = function, interface
        self._arrays, self._has_containers = interface.arrays, interface.has_containers
        # The programs that take optional inputs too, by their names, or the arrays of sequences, by their
        # forms; and the one that took the last call.
        self._extensions: dict[tuple[Any, ...], Program] = {}
        self._latest: Program | None = None
        kind, names = _StatefulDispatcher if interface.variables else Dispatcher, list(interface.inputs)
        self._dispatcher = kind(
            interface.divisible or function, interface.title, names, options, partial(describe, interface)
        )
        self._dispatcher.variants.packs_inputs = interface.packs_inputs
        self._dispatcher.has_declared_shapes = not (
            interface.is_resizable or any(map(interface.is_unranked, self._arrays.values()))
        )
        self._first = trace_ahead(self._dispatcher, interface) if outputs is None else None
        self._outputs = describe_outputs(self._first, interface) if outputs is None else outputs
        self._declared = Declarations(interface, self._outputs)

    @property
    def inputs(self) -> Mapping[str, TensorDesc]:
        return MappingProxyType(self._interface.inputs)

    @property
    def optional_inputs(self) -> Mapping[str, TensorDesc]:
        """Inputs that a model has a value for. A call may give them by name, or in order after the others."""
        return MappingProxyType(self._interface.optional_inputs)

    @property
    def outputs(self) -> Mapping[str, TensorDesc]:
        return MappingProxyType(self._outputs)

    @property
    def variables(self) -> Mapping[str, Variable]:
        """The state that a model keeps from call to call, by name."""
        return MappingProxyType(self._interface.variables)

    @property
    def metadata(self) -> Mapping[str, str | bytes]:
        """The key-value pairs of a model's file. The values are text in ONNX, and bytes in TFLite."""
        return MappingProxyType(self._interface.metadata)

    @property
    def kernel_count(self) -> int:
        """The kernels of one run, for the shapes and buffers last met. Those of a loop count once."""
        return sum(each.artifact.kernel_count for each in self._executables())

    def explain(self) -> str:
        """What each kernel computes, and why the values between kernels were not fused away."""
        return explain(*(each.artifact for each in self._executables()))

    def prepare(self, shapes: Shapes | None = None) -> Program:
        """Compiles now all that calls with these shapes need, and gives the program.

        `shapes` maps an input's name to a tuple of ints and ranges. Inputs that it leaves out follow from
        their declarations. `UnsupportedError` names what cannot be built ahead; the rest has been by then.
        """
        with operating(self._interface.title):
            program, variants = self._prepared(shapes, None)
            if not program._declared.is_strided:
                start_up(program._dispatcher, program._interface, variants)
        return self

    def _prepared(self, shapes: Shapes | None, target: Target | None) -> tuple[Program, list[Variant]]:
        """Also gives the program that takes the optional inputs among the `shapes`."""
        program, shapes = self._taking(shapes, "prepare")
        try:
            return program, Preparation(program._dispatcher, program._interface, shapes, target).run()
        finally:
            program._dispatcher.save()

    def _taking(self, shapes: Shapes | None, use: str) -> tuple[Program, Shapes]:
        """The program that has an input for each of the `shapes`."""
        shapes = {} if shapes is None else shapes
        if not isinstance(shapes, Mapping):
            raise ArgumentError(f"shapes must be given as a dict by name, not as a {type(shapes).__name__}")
        refuse_containers(self.inputs, use)
        program = self._extended_by(shapes)
        if unknown := [name for name in shapes if name not in program._arrays]:
            names = ", ".join(map(repr, program._arrays))
            raise ArgumentError(f"there is no input {unknown[0]!r} (the inputs are {names})")
        return program, shapes

    def _prepare_fixed(self) -> None:
        """Makes a program whose shapes are all fixed ready for its first call."""
        sizes = (size for each in self._arrays.values() for size in each.shape)
        if self._first is not None and all(isinstance(size, int) for size in sizes):
            with operating(self._interface.title):
                self._executables()
        self._dispatcher.save()

    def release(self) -> None:
        """Frees the scratch memory that no running call uses. Bindings keep their own."""
        for program in (self, *self._extensions.values()):
            program._dispatcher.release()

    def __repr__(self) -> str:
        return f"<Program {self._interface.title}: {dict(self.inputs)} -> {self._outputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("Program", *self._pickled())

    def __dask_tokenize__(self) -> str:
        return fingerprint(self) or os.urandom(16).hex()

    def _pickled(self) -> tuple[Any, ...]:
        if self._recipe is None:
            raise UnsupportedError(f"the program {self._interface.title} cannot be pickled")
        recipe = self._recipe()
        if self._digest is None and recipe[0] != "compile":
            self._digest = fingerprint(recipe)
        return recipe, self._digest, self._state()

    def _likeness(self) -> tuple[Any, ...]:
        """For `fingerprint`, which then need not go through the weights again."""
        if self._digest is None:
            recipe, digest, state = self._pickled()
            return digest or recipe, state
        return self._digest, self._state()

    def _state(self) -> dict[str, Array]:
        variables = self._interface.variables
        return dict(zip(variables, snapshots(list(variables.values())), strict=True))

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """One array, or a tuple if there are several outputs."""
        if self._interface.optional_inputs and (program := self._extended_by(arrays)) is not self:
            return program(*arrays, out=out)
        if self._has_containers:
            return self._call_with_containers(arrays, out)
        if active_trace.get() is not None and is_traced(arrays):
            return write_results(self._inline(arrays), out)
        if self._declared.takes_as_they_are(arrays, out):
            return self._dispatcher(arrays, out)
        with operating(self._interface.title):
            arguments = self._declared.arguments(arrays, as_argument)
            if any(map(is_dask_array, arguments)):
                if self._declared.is_strided:
                    raise UnsupportedError("a program with strides takes flat buffers, and no Dask arrays")
                shapes = self._interface.shapes_for(
                    each.shape for each in arguments if hasattr(each, "shape")
                )
                return self._dispatcher.lazily(self._function, arguments, out, shapes)
            if out is None and any(each.strides is not None for each in self._outputs.values()):
                out = self._declared.strided_buffers(arguments)
            outs = self._declared.outputs(out, self._dispatcher)
        result = self._dispatcher(arguments, outs)
        return result if out is None else out

    def _call_with_containers(self, values: Sequence[Any], out: Any) -> Any:
        program, flattening = self, self._interface.flattening
        try:
            if out is not None:
                refuse_containers({**self.inputs, **self._outputs}, "out=")
            forms, arrays = flat_inputs(self._interface.inputs, values)
            if flattening is not None and has_containers(self._interface.inputs):
                program = self._extension(forms, flattening)
            if not program._declared.takes_as_they_are(arrays, None):
                arrays = program._declared.arguments(arrays, as_argument)
        except InlocoError:
            # Finding the caller's line takes longer than a small model does.
            with operating(self._interface.title):
                raise
        results = program._dispatcher(arrays)
        outputs = callers_outputs(results if isinstance(results, tuple) else [results])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Takes inputs by name and gives outputs by name. `out` needs an array for every output."""
        program = self._extended_by(feeds) if self._interface.optional_inputs else self
        if self._has_containers and isinstance(feeds, Mapping):
            optionals = (
                name for name, it in self.inputs.items() if isinstance(it, ContainerDesc) and it.is_optional
            )
            feeds = {**dict.fromkeys(optionals), **feeds}
        arrays = self._declared.in_order(feeds, program._interface.inputs, "input")
        outs = None if out is None else tuple(self._declared.in_order(out, self._outputs, "output"))
        result = program(*arrays, out=outs)
        return dict(zip(self._outputs, result if isinstance(result, tuple) else [result], strict=False))

    def bind(self, *arrays: Any, out: Any = None) -> Binding:
        """Checks buffers, given in order or as dicts by name, for runs that cost one native call."""
        if self._has_containers:
            refuse_containers({**self.inputs, **self._outputs}, "bind")
        if len(arrays) == 1 and isinstance(arrays[0], Mapping):
            program = self._extended_by(arrays[0])
            arrays = tuple(self._declared.in_order(arrays[0], program.inputs, "input"))
        else:
            program = self._extended_by(arrays)
        if isinstance(out, Mapping):
            out = self._declared.in_order(out, self._outputs, "output")
        return following(program._bind, arrays, out)

    def _extended_by(self, given: object) -> Program:
        """The program whose inputs are ours and the optional ones among those given, by name or in order.

        Defaults that are not replaced stay constants, which are folded and packed.
        """
        optional, feeding = self._interface.optional_inputs, self._interface.feeding
        names: tuple[str, ...] = ()
        if isinstance(given, tuple):
            if (count := len(given) - len(self._arrays)) > 0:
                names = tuple(optional)[:count]
        elif isinstance(given, Mapping) and not optional.keys().isdisjoint(given):
            names = tuple(name for name in optional if name in given)
        if not names or feeding is None:
            self._latest = None
            return self
        return self._extension(names, feeding)

    def _extension(self, key: tuple[Any, ...], make: Callable[[Any], Program]) -> Program:
        program = self._extensions.get(key)
        if program is None:
            kept = list(self._extensions.items())[-_EXTENSION_LIMIT:]
            self._extensions = dict([*kept, (key, program := make(key))])
        self._latest = program
        return program

    def _bind(self, arrays: Sequence[Any], out: Any) -> Binding:
        with operating(self._interface.title):
            arguments = self._declared.arguments(arrays, as_buffer)
            outs = self._declared.outputs(out, self._dispatcher)
            binding: Binding = self._dispatcher.adapt(arguments, outs, self._bound)
        return binding

    def _bound(
        self, arguments: Sequence[Any], outs: Sequence[AnyArray] | None, adapted: Adapted
    ) -> Binding | Misfit:
        call = self._dispatcher.prepare(arguments, outs, adapted)
        if isinstance(call, NeedsCopies):
            raise AliasingError(call.reason)
        if isinstance(call, Misfit):
            return call
        if outs is None and (call.fresh or call.traced.is_indirect):
            raise ArgumentError("bind needs out=, the buffers for the outputs")
        if call.traced.is_indirect:
            given = zip(adapted.originals, arguments, strict=True)
            arguments = [old if isinstance(old, Variable) else new for old, new in given]
            targets = [
                old if isinstance(old, Variable) or is_dynamic(old) else new
                for old, new in zip(adapted.outs, outs or (), strict=True)
            ]
            return SegmentedBinding(call, self._dispatcher, arguments, targets)
        return Binding(call, arguments, outs or [], adapted.variables)

    def _inline(self, values: Sequence[Any]) -> Any:
        with operating(self._interface.title):
            operands = self._declared.operands(values)
        with checked_as(self._dispatcher.variants.options.checking):
            return self._function(*operands)

    def _executables(self) -> Sequence[Runnable]:
        if self._latest is not None:
            return self._latest._executables()
        traced, dispatcher = self._first, self._dispatcher
        if not dispatcher.latest:
            if traced is None:
                raise UnsupportedError(
                    "this program is compiled when it meets its first inputs; run it once first"
                )
            count, guards = len(self._arrays), Guards(dict(traced.guards.examples), True)
            _, compiled = plan_ahead(
                dispatcher, self._interface, [None] * count, traced.inputs[:count], guards
            )
            dispatcher.latest = [compiled.on(device_of(dispatcher))]
        return dispatcher.latest
