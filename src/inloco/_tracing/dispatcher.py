"""The path that every call takes. A repeated one costs a dictionary look-up and one native call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy import empty, ndarray

from inloco._base.dtypes import UINT8, Array
from inloco._base.memory import aligned_empty
from inloco._base.symbolic import Integer, Symbol
from inloco._runtime.arrays import as_input, as_view, is_array_like
from inloco._runtime.executable import Executable
from inloco._schedule.access import SHUFFLE_SPACING
from inloco._tracing.calls import Call, Describe, NeedsCopies, prepare
from inloco._tracing.trace import operating
from inloco._tracing.traced import ArrayType, Static
from inloco._tracing.variants import Variants

_CALL_LIMIT = 1024
# Calls with one key differ in how their arrays overlap, or in values that they were prepared for.
_CALLS_PER_KEY = 4
_MOVED = -1
NO_SCRATCH = empty(0, UINT8)


def describe_freely(arrays: Sequence[Array]) -> tuple[list[ArrayType], dict[Symbol, int]]:
    """Every size is a symbol, but for 0 and a short last axis, which holds channels or coordinates."""
    types, sizes = [], {}
    for position, array in enumerate(arrays):
        shape: list[Integer] = []
        for axis, size in enumerate(array.shape):
            if size == 0 or (0 < axis == array.ndim - 1 and size <= SHUFFLE_SPACING):
                shape.append(size)
            else:
                symbol = Symbol(f"size {position}.{axis}")
                shape.append(symbol)
                sizes[symbol] = size
        types.append(ArrayType(array.dtype, tuple(shape)))
    return types, sizes


def normalised(value: Any, name: str, convert: Callable[[Any, str], Array] = as_input) -> Any:
    """An argument as a plain ndarray, a Python int or float, or a `Static`."""
    if isinstance(value, Static) or type(value) in (int, float):
        return value
    if not isinstance(value, str | tuple) and is_array_like(value):
        return convert(value, name)
    return Static(value)


class Dispatcher:
    """`names` are those of the function's positional arguments, and `title` its own, for messages."""

    def __init__(
        self,
        function: Callable[..., Any],
        title: str,
        names: Sequence[str],
        threads: int | None,
        describe: Describe = describe_freely,
        is_direct: bool = False,
    ) -> None:
        self.variants = Variants(function)
        self.title, self.names = title, names
        self.latest: Executable | None = None
        self._threads, self._describe, self._is_direct = threads, describe, is_direct
        self._calls: dict[Hashable, list[Call]] = {}
        # Idle arenas. Taking and returning one are single steps under the GIL, so callers need no lock.
        self._arenas: list[Array] = []

    def release(self) -> None:
        self._arenas.clear()

    def __call__(
        self, arguments: Sequence[Any], out: Any = None, originals: Sequence[Any] | None = None
    ) -> Any:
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
            else:
                return self(self._normalise(arguments), out, arguments)
        outs = None
        if out is not None:
            outs = [out] if type(out) is ndarray else self.views_of(out)
            for array in outs:
                key.append((array.shape, array.strides, array.dtype, array.flags.writeable))
        for call in self._calls.get(tuple(key), ()):
            if call.is_plain or self._still_serves(call, arguments, arrays):
                outputs = self._run(call, arguments, arrays, outs)
                if outputs is not None:
                    break
        else:
            ready = self._normalise(arguments)
            if any(new is not old for new, old in zip(ready, arguments, strict=True)):
                return self(ready, out, originals or arguments)
            try:
                call = self.prepare(arguments, outs and self.views_of(outs))
            except NeedsCopies as need:
                return self(_with_copies(arguments, need.positions), out, originals or arguments)
            if len(self._calls) >= _CALL_LIMIT:
                self._calls = {}
            self._calls[tuple(key)] = [call, *self._calls.get(tuple(key), ())][:_CALLS_PER_KEY]
            outputs = self._run(call, arguments, arrays, outs)
            assert outputs is not None
        if out is not None:
            return out
        traced = call.traced
        if len(outputs) != len(traced.results):
            passed = [
                old
                for old, new in zip(originals or arguments, arguments, strict=True)
                if type(new) is ndarray
            ]
            outputs = [outputs[each] if each >= 0 else passed[~each] for each in traced.results]
        return tuple(outputs) if traced.is_tuple else outputs[0] if outputs else None

    def _normalise(self, arguments: Sequence[Any]) -> list[Any]:
        with operating(self.title):
            return [normalised(value, name) for value, name in zip(arguments, self.names, strict=True)]

    def views_of(self, out: Any) -> list[Array]:
        # A list of numbers is not a list of arrays, and is refused entry by entry.
        with operating(self.title):
            return [as_view(each, "out=") for each in (out if isinstance(out, tuple | list) else [out])]

    def prepare(self, arguments: Sequence[Any], outs: Sequence[Array] | None) -> Call:
        with operating(self.title):
            call = prepare(self.variants, self._describe, arguments, self.names, outs, self._threads)
        self.latest = call.executable
        return call

    def _still_serves(self, call: Call, arguments: Sequence[Any], arrays: Sequence[Array]) -> bool:
        for position in call.traced.mutated:
            if not arrays[position].flags.writeable:
                return False
        for number, value in call.fixed_numbers.items():
            if arguments[number] != value:
                return False
        return not call.traced.fixed_inputs or call.traced.has_values_of(arrays)

    def _run(
        self, call: Call, arguments: Sequence[Any], arrays: list[Array], outs: list[Array] | None
    ) -> list[Array] | None:
        """The outputs; None, with nothing written, if the arrays overlap otherwise than `call` expects."""
        if outs is None:
            outs = []
            for allocate, shape, dtype in call.fresh:
                outs.append(allocate(shape, dtype))
        if call.traced.scalars:
            arrays = arrays + call.traced.scalar_arrays(arguments, call.sizes)
        if call.scratch_bytes:
            arena = self._take_arena(call.scratch_bytes)
            failure = call.run(call.words, arena, *arrays, *outs)
            if not self._is_direct:
                self._arenas.append(arena)
        else:
            failure = call.run(call.words, NO_SCRATCH, *arrays, *outs)
        if failure is None:
            return outs
        if failure[0] == _MOVED:
            return None
        call.raise_failure(*failure, self._is_direct)

    def _take_arena(self, size: int) -> Array:
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = NO_SCRATCH
        if arena.size >= size:
            return arena
        del arena
        return aligned_empty((size,), UINT8)


def _with_copies(arguments: Sequence[Any], positions: set[int]) -> list[Any]:
    numbers = [number for number, each in enumerate(arguments) if type(each) is ndarray]
    copied = {numbers[position] for position in positions}
    return [np.array(each, order="K") if number in copied else each for number, each in enumerate(arguments)]
