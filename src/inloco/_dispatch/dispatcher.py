"""The path that every call takes. A repeated one costs a dictionary look-up and one native call."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from mmap import PAGESIZE
from typing import Any, NamedTuple

from numpy import empty, ndarray

from inloco._base.dtypes import UINT8, Array
from inloco._base.errors import DeviceError, InlocoError, ShapeError
from inloco._base.memory import reach_of
from inloco._base.symbolic import evaluate
from inloco._devices import transfers
from inloco._devices.device import AnyArray, Device, DeviceArray, on_host
from inloco._dispatch.adapting import Adapted, Adapter
from inloco._dispatch.calls import Call, Describe, Misfit, NeedsCopies, prepare
from inloco._dispatch.new_shapes import Pattern
from inloco._dispatch.transactions import Transaction, restoring
from inloco._dispatch.variants import VARIANT_LIMIT, Variants
from inloco._runtime.aliasing import Overlap, overlap
from inloco._runtime.arenas import Arenas
from inloco._runtime.arrays import for_caller
from inloco._runtime.executable import Runnable, new_arena
from inloco._runtime.failures import lacking_room
from inloco._runtime.stride_classes import compact
from inloco._tracing.arguments import (
    describe_freely,
)
from inloco._tracing.options import Options
from inloco._tracing.trace import current_trace, operating
from inloco._tracing.traced import Static, Traced

_CALL_LIMIT = 1024
# Calls with one key differ in how their arrays overlap, or in values that they were prepared for.
_CALLS_PER_KEY = 4
# An operator has no `release`, so it keeps only enough for its status words and its numbers.
_DIRECT_ARENAS = Arenas(most_bytes=1 << 16)
_NOTHING_TO_RESTORE = nullcontext()
NO_SCRATCH = empty(0, UINT8)


class RunState(NamedTuple):
    """One call on its way through segments."""

    start: Dispatcher
    executables: dict[Runnable, None]
    device: Device | None


class NotStored(Exception):
    """A segment from the cache lacks what a call needs. The call starts over, and traces its way there."""


class Dispatcher(Adapter):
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
        super().__init__(
            Variants(function, title, names, options or Options()),
            lambda flat, labels: Dispatcher(flat, title, labels, options, describe, is_direct),
        )
        # What the last call ran: one, unless it was cut into segments.
        self.latest: Sequence[Runnable] = ()
        self.describe, self._is_direct = describe, is_direct
        self._calls: dict[Hashable, list[Call]] = {}
        self._patterns: dict[Runnable, Pattern] = {}
        # Whether an axis is a symbol or a fixed size whatever the call, unless it is empty.
        self.has_declared_shapes = False
        # Idle arenas. Taking and returning one are single steps under the GIL, so callers need no lock.
        self._arenas: list[Array] = []
        self._device_arenas = _DIRECT_ARENAS if is_direct else Arenas()
        self._copier: Dispatcher | None = None
        # The same function, traced with more spare room.
        self._roomier: dict[int, Dispatcher] = {}

    def release(self) -> None:
        self._arenas.clear()
        self._device_arenas.release()
        for dispatcher in [*self._unpacking.dispatchers.values(), *self._roomier.values()]:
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
            elif kind is float or kind is int or kind is complex:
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
            elif isinstance(call, Misfit):
                return call
            if len(self._calls) >= _CALL_LIMIT:
                self._calls = {}
            self._calls[tuple(key)] = [call, *self._calls.get(tuple(key), ())][:_CALLS_PER_KEY]
            outputs = self._run(call, arguments, arrays, outs, adapted)
            assert outputs is not None
        if isinstance(outputs, Dispatcher):
            return outputs(arguments, out, adapted)
        traced = call.traced
        if traced.rooms:
            outputs = _trimmed(call, outputs, bool(adapted and adapted.placement.exports))
        if traced.is_indirect and (traced.continuation or outs is not None):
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
        """Runs any segments that follow, and delivers. `values` are the call's results, then its arrays."""
        traced, run_state = call.traced, RunState(self, {call.executable: None}, call.device)
        # The last copy fits the caller's own objects, so that no segment runs twice. It may refuse them.
        with restoring(adapted.captured) if adapted and outs else _NOTHING_TO_RESTORE:
            results = (
                traced.continuation(values, run_state)
                if traced.continuation
                else [values[each if each >= 0 else len(call.fresh) - 1 + ~each] for each in traced.results]
            )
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

    def prepare(
        self, arguments: Sequence[Any], outs: Sequence[AnyArray] | None, adapted: Adapted
    ) -> Call | NeedsCopies | Misfit:
        with operating(self.title):
            call = prepare(self.variants, self.describe, arguments, adapted.captured, outs, adapted.placement)
        if not isinstance(call, Call):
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
    ) -> list[Any] | Dispatcher | None:
        """The outputs; None, with nothing written, if overlaps or numbers are not as `call` expects.

        If a size from data outgrows its memory, it gives the dispatcher that has more.
        """
        run = call.run
        if adapted and adapted.variables and not call.is_atomic:
            run = partial(Transaction(call, adapted.variables, arrays, outs or ()).run, run)
        if outs is None or call.traced.is_indirect:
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
        needed = lacking_room(status, call.executable.artifact)
        if needed and _has_left_no_mark(call, arrays, outs, adapted):
            return self._with_room(needed)
        raise self._error(call, status)

    def _with_room(self, needed: int) -> Dispatcher:
        """Each call starts with the least room, so that its kernels do not depend on earlier calls."""
        spare = 4 ** ((needed.bit_length() + 1) // 2)
        if spare not in self._roomier:
            function, options = partial(_sparing, spare, self.variants.function), self.variants.options
            self._roomier[spare] = Dispatcher(function, self.title, self.names, options, self.describe)
        return self._roomier[spare]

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


def _sparing(spare: int, function: Callable[..., Any], *arguments: Any) -> Any:
    trace = current_trace()
    trace.spare = max(trace.spare, spare)
    return function(*arguments)


def _has_left_no_mark(
    call: Call, arrays: Sequence[AnyArray], outs: Sequence[AnyArray], adapted: Adapted | None
) -> bool:
    """Whether a failed run can be repeated. Variables have been restored, but the caller's arrays not."""
    variables = adapted.variables if adapted else ()
    written = [arrays[position] for position in call.traced.mutated]
    return (
        not call.traced.changes_state
        and all(any(each._is(array) for each in variables) for array in written)
        and all(overlap(out, array) is Overlap.NONE for out in outs for array in arrays)
    )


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
    if not (exports or traced.finishers or traced.rooms):
        return outputs
    return [
        traced.finishers[number](on_host(each)) if number in traced.finishers else for_caller(each, exports)
        for number, each in enumerate(outputs)
    ]


def _trimmed(call: Call, rooms: Sequence[AnyArray], exports: bool) -> list[AnyArray]:
    """The outputs of a run with counts, in their real shapes. None keeps a far larger block alive."""
    traced, outputs = call.traced, list(rooms[:-1])
    sizes = call.with_counts(rooms[-1]) if traced.open_outputs else {}
    for number in traced.open_outputs:
        room, output = outputs[number], traced.outputs[number]
        if (shape := tuple([evaluate(each, sizes) for each in output.shape])) == room.shape:
            continue
        is_slight = 2 * math.prod(shape) < room.size
        if isinstance(room, ndarray):
            part = ndarray(shape, room.dtype, room)
            outputs[number] = part.copy() if is_slight else part
        else:
            outputs[number] = room.showing(0, shape, transfers.packed_strides(shape, room.itemsize))
            if is_slight and exports:
                outputs[number] = _copy_of(outputs[number])
    return outputs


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
