"""The path that every call takes. A repeated one costs a dictionary look-up and one native call."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from mmap import PAGESIZE
from typing import Any, NamedTuple

from numpy import empty, ndarray

from inloco._base.dtypes import UINT8, Array
from inloco._base.errors import DeviceError, InlocoError, ShapeError
from inloco._base.memory import reach_of
from inloco._base.symbolic import Shape
from inloco._devices import transfers
from inloco._devices.device import AnyArray, Device, DeviceArray, on_host
from inloco._dispatch.calls import Call, Describe, MisfitOutput, NeedsCopies, prepare
from inloco._dispatch.new_shapes import Pattern
from inloco._dispatch.placement import Placement, place, settled
from inloco._dispatch.transactions import Transaction, restoring
from inloco._dispatch.variants import VARIANT_LIMIT, Variants
from inloco._runtime.arenas import Arenas
from inloco._runtime.arrays import adopted, as_buffer, for_caller, is_dask_array
from inloco._runtime.executable import Runnable, new_arena
from inloco._runtime.stride_classes import compact
from inloco._tracing.arguments import (
    PLAIN_KINDS,
    PLAIN_TYPES,
    describe_freely,
    is_dynamic,
    is_plain,
    normalised,
)
from inloco._tracing.composites import Composite, Unpacking
from inloco._tracing.options import Options
from inloco._tracing.trace import operating
from inloco._tracing.traced import Static, Traced
from inloco._tracing.variable import Captures, Locks, Variable

_CALL_LIMIT = 1024
# Calls with one key differ in how their arrays overlap, or in values that they were prepared for.
_CALLS_PER_KEY = 4
_USUAL_KINDS = PLAIN_KINDS | {ndarray}
_NEVER_ADOPTED = (ndarray, DeviceArray, Variable, Composite, int, float)
# An operator has no `release`, so it keeps only enough for its status words and its numbers.
_DIRECT_ARENAS = Arenas(most_bytes=1 << 16)
_NOTHING_TO_RESTORE = nullcontext()
NO_SCRATCH = empty(0, UINT8)


class Adapted(NamedTuple):
    """Goes with arguments that have been made plain."""

    originals: Sequence[Any]
    captured: tuple[Variable, ...]
    variables: Sequence[Variable]
    outs: Sequence[Any]
    placement: Placement


class RunState(NamedTuple):
    """One call on its way through segments."""

    start: Dispatcher
    executables: dict[Runnable, None]
    device: Device | None


class NotStored(Exception):
    """A segment from the cache lacks what a call needs. The call starts over, and traces its way there."""


class Dispatcher:
    """`names` are those of the function's positional arguments, and `title` its own, for messages."""

    def __init__(
        self,
        function: Callable[..., Any],
        title: str,
        names: Sequence[str],
        options: Options | None = None,
        describe: Describe = describe_freely,
        is_direct: bool = False,
    ) -> None:
        self.variants = Variants(function, title, names, options or Options())
        self.title, self.names = title, names
        # What the last call ran: one, unless it was cut into segments.
        self.latest: Sequence[Runnable] = ()
        # The variables that the function has been seen to use; each call passes them after its arguments.
        self.captured: tuple[Variable, ...] = ()
        self.describe, self._is_direct = describe, is_direct
        self._calls: dict[Hashable, list[Call]] = {}
        self._patterns: dict[Runnable, Pattern] = {}
        # Whether an axis is a symbol or a fixed size whatever the call, unless it is empty.
        self.has_declared_shapes = False
        # Idle arenas. Taking and returning one are single steps under the GIL, so callers need no lock.
        self._arenas: list[Array] = []
        self._device_arenas = _DIRECT_ARENAS if is_direct else Arenas()
        self._copier: Dispatcher | None = None
        self._unpacking = Unpacking(
            function,
            names,
            lambda flat, labels: Dispatcher(flat, title, labels, options, describe, is_direct),
            self._device_for,
        )

    def release(self) -> None:
        self._arenas.clear()
        self._device_arenas.release()
        for dispatcher in list(self._unpacking.dispatchers.values()):
            dispatcher.release()

    def __call__(self, arguments: Sequence[Any], out: Any = None, adapted: Adapted | None = None) -> Any:
        if adapted is None and (self.captured or (out is not None and type(out) is not ndarray)):
            return self.adapt(arguments, out, self)
        key: list[Any] = []
        arrays = []
        for argument in arguments:
            kind = type(argument)
            if kind is ndarray:
                key.append((argument.shape, argument.strides, argument.dtype))
                arrays.append(argument)
            elif kind is float or kind is int:
                key.append(kind)
            elif kind is Static:
                key.append((argument.key,))
            elif kind is DeviceArray and adapted:
                key.append((argument.shape, argument.strides, argument.dtype))
                arrays.append(argument)
            else:
                return self.adapt(arguments, out, self)
        outs = None
        if out is not None:
            outs = out if adapted else [out]
            for array in outs:
                key.append((array.shape, array.strides, array.dtype, array.flags.writeable))
        if adapted and not adapted.placement.is_usual:
            key.append((adapted.placement, *map(type, arrays), *map(type, outs or ())))
        call: Any
        for call in self._calls.get(tuple(key), ()):
            if call.is_bare and adapted is None:
                # `_run`, without all that such a call does not need.
                result = out
                if out is None:
                    _, shape, dtype = call.fresh[0]
                    result = empty(shape, dtype)
                status = call.run(call.words, NO_SCRATCH, *arrays, result)
                if status is None:
                    return result
                if status:
                    raise self._error(call, status)
            elif call.is_plain or (call := self._serving(call, arguments, arrays)):
                outputs = self._run(call, arguments, arrays, outs, adapted)
                if outputs is not None:
                    break
        else:
            if adapted is None:
                call = self._from_pattern(arrays) if out is None and len(arrays) == len(arguments) else None
                if call is None:
                    return self.adapt(arguments, out, self)
            elif isinstance(call := self.prepare(arguments, outs, adapted), NeedsCopies):
                return self(_with_copies(arguments, call.positions), out, adapted)
            if len(self._calls) >= _CALL_LIMIT:
                self._calls = {}
            self._calls[tuple(key)] = [call, *self._calls.get(tuple(key), ())][:_CALLS_PER_KEY]
            outputs = self._run(call, arguments, arrays, outs, adapted)
            assert outputs is not None
        traced = call.traced
        if traced.continuation is not None:
            try:
                return self._go_on(call, outputs + arrays, outs, out, adapted)
            except NotStored:
                self.variants.follows_stored_breaks, self._calls, self._patterns = False, {}, {}
            return self(arguments, out, adapted)
        if out is not None:
            return out
        if call.device is not None or len(outputs) != len(traced.results) or traced.finishers:
            outputs = _results(traced, outputs, arguments, adapted)
        return tuple(outputs) if traced.is_tuple else outputs[0] if outputs else None

    def _go_on(
        self,
        call: Call,
        values: list[AnyArray],
        outs: Sequence[Any] | None,
        out: Any,
        adapted: Adapted | None,
    ) -> Any:
        """Runs what follows a graph break. `values` are the call's results, then its arrays."""
        run_state = RunState(self, {call.executable: None}, call.device)
        # The last copy fits the caller's own objects, so that no segment runs twice. It may refuse them.
        with restoring(adapted.captured) if adapted and outs else _NOTHING_TO_RESTORE:
            results = call.traced.continuation(values, run_state)
            self.latest = list(run_state.executables)
            self.save()
            if outs is None:
                results = [for_caller(each, bool(adapted and adapted.placement.exports)) for each in results]
                return results[0] if len(results) == 1 else tuple(results)
            if self._copier is None:
                names = [f"result {number}" for number in range(len(results))]
                self._copier = Dispatcher(lambda *arrays: arrays, self.title, names)
            self._copier(results, adapted.outs if adapted and outs else outs)
        return out

    def adapt(
        self, arguments: Sequence[Any], out: Any, proceed: Callable[..., Any], device: Device | None = None
    ) -> Any:
        """Calls `proceed` with plain arguments and outputs, variables locked and dynamic outputs resized.

        With a `device`, the call runs there.
        """
        if not _USUAL_KINDS.issuperset(map(type, arguments)):
            if any(isinstance(value, Composite) for value in arguments):
                return self._unpacking(arguments, out)
            if any(map(is_dask_array, arguments)):
                return self.lazily(self.variants.function, arguments, out)
        given = () if out is None else out if isinstance(out, tuple | list) else (out,)
        targets = (
            [each if type(each) is ndarray else self._adopted(each, "out=") for each in given]
            if given
            else ()
        )
        while True:
            captured = self.captured
            originals = (*arguments, *captured)
            names = self.variants.names_with(captured)
            ready = [*map(self._plain, originals, names), *targets]
            locks = Locks(ready)
            context = (originals, captured, locks.variables, given)
            try:
                result = locks.around(self._placed, proceed, ready, names, context, device, out is not None)
                return out if out is not None and proceed is self else result
            except Captures as found:
                self.capture(found)

    def _placed(
        self,
        proceed: Callable[..., Any],
        values: list[Any],
        names: Sequence[str],
        context: tuple[Sequence[Any], tuple[Variable, ...], Sequence[Variable], Sequence[Any]],
        device: Device | None,
        has_outs: bool,
    ) -> Any:
        """The rest of `adapt`, once the locks are held. `values` are the arguments, then the outputs."""
        placement = self._placement(values, names) if device is None else Placement(device, True, False)
        adapted = Adapted(*context, placement)
        if adapted.variables:
            values = settled(values, placement.device)
        if not has_outs:
            return proceed(values, None, adapted)
        return self._fitting(proceed, values[: len(names)], values[len(names) :], adapted)

    def lazily(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        out: Any,
        declared: Sequence[Shape] | None = None,
    ) -> Any:
        """A call on Dask arrays. That layer lies above this one, and is imported only when needed."""
        mapping = importlib.import_module("inloco._dask.mapping")
        return mapping.map_chunks(self, function, arguments, out, declared)

    def _placement(self, values: Sequence[Any], names: Sequence[str]) -> Placement:
        try:
            return place(self.variants.options.device, values, names)
        except DeviceError:
            with operating(self.title):
                raise

    def _device_for(self, arguments: Sequence[Any], out: Any) -> Device | None:
        """Where a call will run whose composite arguments are still whole."""
        outs = out if isinstance(out, tuple | list) else (out,)
        values = [*map(self._adopted, arguments, self.names), *(self._adopted(each, "out=") for each in outs)]
        return self._placement(values, self.names).device

    def _adopted(self, value: Any, name: str) -> Any:
        if value is None or isinstance(value, _NEVER_ADOPTED):
            return value
        try:
            array = adopted(value, name)
        except InlocoError:
            with operating(self.title):
                raise
        return value if array is None else array

    def capture(self, found: Captures) -> None:
        known = set(map(id, self.captured))
        self.captured += tuple(each for each in found.variables if id(each) not in known)

    def _plain(self, value: Any, name: str) -> Any:
        # Finding the caller's line is slow, so only values that may be refused pay for it.
        if is_plain(value) or isinstance(value, Variable):
            return value
        if value is None or type(value) is bool:
            return Static(value)
        if type(array := self._adopted(value, name)) is DeviceArray:
            return array
        with operating(self.title):
            return normalised(value, name)

    def _fitting(
        self, proceed: Callable[..., Any], arguments: list[Any], outs: Sequence[Any], adapted: Adapted
    ) -> Any:
        states = {number: each._state() for number, each in enumerate(outs) if is_dynamic(each)}
        try:
            try:
                for number in states:
                    outs[number]._resize(outs[number].shape)
                return proceed(arguments, self.views_of(outs), adapted)
            except MisfitOutput as misfit:
                for number in states:
                    outs[number]._resize(misfit.shapes[number])
            return proceed(arguments, self.views_of(outs), adapted)
        except BaseException:
            for number, state in states.items():
                outs[number]._restore(state)
            raise

    def views_of(self, outs: Sequence[Any]) -> list[AnyArray]:
        views = [each._array if type(each) is Variable else each for each in outs]
        for each in views:
            if type(each) is not DeviceArray and not (type(each) is ndarray and each.dtype in PLAIN_TYPES):
                break
        else:
            return views
        # A list of numbers is not a list of arrays, and is refused entry by entry.
        with operating(self.title):
            return [each._array if isinstance(each, Variable) else as_buffer(each, "out=") for each in outs]

    def prepare(
        self, arguments: Sequence[Any], outs: Sequence[AnyArray] | None, adapted: Adapted
    ) -> Call | NeedsCopies:
        with operating(self.title):
            call = prepare(self.variants, self.describe, arguments, adapted.captured, outs, adapted.placement)
        if isinstance(call, NeedsCopies):
            return call
        if not (outs or adapted.variables or call.executable in self._patterns) and Pattern.suits(
            call, arguments
        ):
            pattern = Pattern(call, arguments, None if self.has_declared_shapes else self.describe)
            self._patterns = dict([(call.executable, pattern), *self._patterns.items()][:VARIANT_LIMIT])
        self.latest = [call.executable]
        self.save()
        return call

    def _from_pattern(self, arrays: Sequence[Any]) -> Call | None:
        for executable, pattern in self._patterns.items():
            if call := pattern.call_for(arrays):
                self.latest = [executable]
                return call
        return None

    def save(self) -> None:
        """Brings the cache's entry up to date, if there is one."""
        if self.variants.entry is not None:
            self.variants.entry.save(self)

    def reserve(self, size: int) -> None:
        """Makes an arena now, and has the system back it, so that no call waits for that."""
        arena = self._take_arena(size)
        arena[::PAGESIZE] = 0
        self._arenas.append(arena)

    def _serving(self, call: Call, arguments: Sequence[Any], arrays: Sequence[AnyArray]) -> Any:
        """`call`, or a twin of it for other run-time indices; None if it cannot serve."""
        traced = call.traced
        for position in traced.mutated:
            if not arrays[position].flags.writeable:
                return None
        if call.fixed_arrays and not call.has_values_of(arrays):
            return None
        for number, value in call.fixed_numbers.items():
            if arguments[number] != value:
                return call.at_indices(arguments)
        return call

    def _run(
        self,
        call: Call,
        arguments: Sequence[Any],
        arrays: list[AnyArray],
        outs: list[AnyArray] | None,
        adapted: Adapted | None,
    ) -> list[Any] | None:
        """The outputs; None, with nothing written, if overlaps or numbers are not as `call` expects."""
        run = call.run
        if adapted and adapted.variables and not call.is_atomic:
            run = partial(Transaction(call, adapted.variables, arrays, outs or ()).run, run)
        if outs is None or call.traced.continuation is not None:
            outs = []
            try:
                for allocate, shape, dtype in call.fresh:
                    outs.append(allocate(shape, dtype))
            except (MemoryError, ShapeError):
                with operating(self.title):
                    raise ShapeError(f"there is not enough memory for a result of shape {shape}") from None
        if call.traced.has_numbers:
            scalars = call.traced.scalar_arrays(arguments, call.sizes)
            if scalars is None:
                return None
            arrays = arrays + scalars
            # Before the kernels let other threads run.
            if call.traced.repeats:
                call.traced.repeat_writes(arguments, call.sizes)
        if call.device is not None:
            try:
                status = run(call.words, self._device_arenas, *arrays, *outs)
            except (DeviceError, ShapeError):
                with operating(self.title):
                    raise
        elif call.scratch_bytes:
            arena = self._take_arena(call.scratch_bytes)
            status = run(call.words, arena, *arrays, *outs)
            if not self._is_direct:
                self._arenas.append(arena)
        else:
            status = run(call.words, NO_SCRATCH, *arrays, *outs)
        if not status:
            return outs if status is None else None
        raise self._error(call, status)

    def _error(self, call: Call, status: bytes) -> InlocoError:
        return call.error(status, self._is_direct)

    def _take_arena(self, size: int) -> Array:
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = NO_SCRATCH
        if arena.size >= size:
            return arena
        del arena
        with operating(self.title):
            return new_arena(size)


def _results(
    traced: Traced, outputs: list[Any], arguments: Sequence[Any], adapted: Adapted | None
) -> list[Any]:
    """What the caller gets for a call's new arrays."""
    exports = bool(adapted and adapted.placement.exports)
    if len(outputs) != len(traced.results):
        originals = adapted.originals if adapted else arguments
        passed = [
            old
            for old, new in zip(originals, arguments, strict=True)
            if isinstance(new, ndarray | DeviceArray)
        ]
        outputs = [outputs[each] if each >= 0 else _as_passed(passed[~each]) for each in traced.results]
    if not (exports or traced.finishers):
        return outputs
    return [
        traced.finishers[number](on_host(each)) if number in traced.finishers else for_caller(each, exports)
        for number, each in enumerate(outputs)
    ]


def _as_passed(value: Any) -> Any:
    return value.memory.lender if type(value) is DeviceArray and value.memory.lender is not None else value


_copier = Dispatcher(lambda array: array, "copy", ["the array"], is_direct=True)


def copy_into(source: AnyArray, target: AnyArray) -> None:
    if isinstance(source, ndarray) and isinstance(target, ndarray):
        target[...] = source
    else:
        _copier([source], target)


def _copy_of(array: AnyArray) -> AnyArray:
    """With strides of another class, a sum could run in another order."""
    layout = compact(array)
    low, high = reach_of(layout)
    if isinstance(array, ndarray):
        copy = ndarray(array.shape, array.dtype, empty(high - low, UINT8), -low, layout.strides)
        copy[...] = array
        return copy
    block = transfers.empty(array.memory.device, ((high - low) // array.itemsize,), array.dtype)
    mirror = block.showing(-low, array.shape, layout.strides)
    # No kernel writes to elements that overlap each other.
    if layout.strides == array.strides:
        copy_into(array.showing(low, block.shape, block.strides), block)
    else:
        distinct = tuple(slice(None if stride else 1) for stride in layout.strides)
        copy_into(array[distinct], mirror[distinct])
    return mirror


def _with_copies(arguments: Sequence[Any], positions: set[int]) -> list[Any]:
    numbers = [number for number, each in enumerate(arguments) if isinstance(each, ndarray | DeviceArray)]
    copied = {numbers[position] for position in positions}
    return [_copy_of(each) if number in copied else each for number, each in enumerate(arguments)]
