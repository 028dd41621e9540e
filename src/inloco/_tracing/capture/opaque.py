"""Calling what we cannot see into: operators, NumPy and built-ins."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, ItemsView, Mapping, Sequence, ValuesView
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from inloco._base.errors import AliasingError, ArgumentError, InlocoError
from inloco._runtime.arrays import is_on_device
from inloco._tracing.capture import kinds
from inloco._tracing.capture.kinds import CONTAINERS, MUTABLE, STAND_INS, contents, is_atom
from inloco._tracing.capture.outside import Outside
from inloco._tracing.number import Number, check_finite, is_typed, lift
from inloco._tracing.operands import as_tensor
from inloco._tracing.protocols import call_numpy
from inloco._tracing.tensor import Tensor

_READ_ONLY = (
    "an array that the function captured is a constant in a compiled program, and also where Python looks at "
    "its values, so it cannot be written; pass it as an argument, or use a Variable"
)
_CONVERSIONS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
_READING = ("inloco", "numpy", "builtins", "_operator", "math")
# With more elements than these, it is quicker to compare the whole array, and to compute with it in Python.
_SINGLE_CHECKS, _TRACED_PICKS = 16, 256
_PLAIN_DRAWS = ("urandom", "ranf", "sample", "random_sample")


class Opaque:
    """`copy_of` gives what stands for one of the user's functions."""

    def __init__(self, outside: Outside, copy_of: Callable[[Any], Any]) -> None:
        self._outside, self._record, self._copy_of = outside, outside.record, copy_of
        # Generators of random numbers that the function has seeded, whose draws are constants.
        self._seeded: dict[int, Any] = {}
        self._visiting: set[int] = set()
        self._picks: Counter[int] = Counter()

    def call(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        package, given, count = kinds.package_of(function), [*arguments, *keywords.values()], len(arguments)
        if package in ("numpy", "posix", "nt") and getattr(function, "__name__", "") in _PLAIN_DRAWS:
            raise _draw_refusal()
        self._outside.pin(function)
        # These take lists of numbers, and other libraries' arrays, as arrays.
        is_traced = package == "inloco" or any(map(self._is_tensor, given))
        is_traced |= package == "numpy" and any(isinstance(each, list) for each in given)
        values = [self.exposed(each, is_traced) for each in given]
        if any(isinstance(each, Number) and not each.is_size for each in values):
            if _gives_number(function, values) and not keywords:
                return lift(function, *values)
            takes_stand_ins = package in ("inloco", "numpy", "_operator") or function in (
                bool,
                abs,
                round,
                divmod,
            )
            if not takes_stand_ins or isinstance(values[0], str | bytes):
                values = list(map(_plain, values))
        if count and isinstance(values[0], Tensor) and getattr(function, "__name__", "").endswith("_like"):
            self._record.take_shape(values[0])
        if function in (str, repr, format):
            self._record.unfollow(each for each in values if isinstance(each, Tensor))
        # What the callee does to a container's copy must reach the container.
        copies = [
            (old, new, contents(new))
            for old, new in zip(given, values, strict=True)
            if isinstance(old, MUTABLE) and isinstance(new, MUTABLE) and package not in _READING
        ]
        for old, _, _ in copies:
            self._outside.will_change(old)
        if count and isinstance(values[0], Tensor) and function in _CONVERSIONS:
            # NumPy does not pass these on. An array made of a list is always new.
            function = partial(_converted, np.array if isinstance(given[0], list) else function)
        try:
            result = function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        except (InlocoError, TypeError, ValueError, AttributeError, LookupError) as error:
            self._record.unfollow(kinds.stand_ins_in(values))
            if type(error) is ValueError and "read-only" in str(error):
                raise AliasingError(_READ_ONLY) from error
            raise
        for old, new, items in copies:
            if new is not old and not kinds.are_identical(contents(new), items):
                originals = dict(zip(map(id, items), contents(old), strict=False))
                kinds.refill(old, [originals.get(id(each), each) for each in contents(new)])
        if type(result) is float and not math.isfinite(result) and package == "_operator":
            check_finite(function, values, result)
        if kinds.is_generator(result) and any(each is not None for each in given):
            self._seeded[id(result)] = result
        # `W += x` gives W, which may be stored outside again.
        return next((old for old, new in zip(given, values, strict=True) if new is result), result)

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor) or (
            isinstance(value, np.ndarray) and self._outside.source(value) is not None
        )

    def exposed(self, value: Any, is_traced: bool = False) -> Any:
        """`value` with stand-ins for the arrays from outside. All else that it has from there is checked."""
        if isinstance(value, STAND_INS) or is_atom(value):
            return value
        source = self._outside.source(value)
        is_stale = isinstance(value, list) and bool(
            self._outside.writes.before.keys() & set(map(id, [value, *value]))
        )
        if source is not None and not is_stale and _is_operand(value, is_traced):
            stand_in = self._record.stand_in(source, value)
            if stand_in is not None:
                return stand_in
        if isinstance(value, CONTAINERS):
            return self._exposed_items(self._outside.opened(value), is_traced)
        if isinstance(value, slice):
            return slice(*map(self.exposed, (value.start, value.stop, value.step)))
        if kinds.is_generator(value) and id(value) not in self._seeded:
            raise _draw_refusal()
        if kinds.is_followed(value):
            return self._copy_of(value)
        if type(value) is MethodType and kinds.is_followed(value.__func__):
            return MethodType(self._copy_of(value.__func__), value.__self__)
        if kinds.is_iterator(value):
            return map(partial(self.exposed, is_traced=is_traced), self.unconsumed(value))
        if source is None:
            if isinstance(value, ValuesView | ItemsView) and type(value).__module__ == "builtins":
                return self._exposed_view(value, is_traced)
            self._pin_parts(value)
            return value
        self._outside.pin(value)
        if isinstance(value, np.ndarray) and value.flags.writeable:
            # A write would happen only now.
            value = value.view()
            value.flags.writeable = False
        return value

    def _exposed_items(self, container: Any, is_traced: bool) -> Any:
        if id(container) in self._visiting:
            return container
        self._visiting.add(id(container))
        try:
            return kinds.with_contents(
                container, [self.exposed(each, is_traced) for each in contents(container)]
            )
        finally:
            self._visiting.remove(id(container))

    def _pin_parts(self, made: Any) -> None:
        """An object that the function has made may hold things from outside."""
        pending, seen = list(kinds.parts_of(made)), set()
        while pending:
            if id(part := pending.pop()) not in seen and not is_atom(part):
                seen.add(id(part))
                self._outside.pin(part)
                pending += () if self._outside.source(part) else kinds.parts_of(part)

    def index(self, array: Any, key: Any) -> Any:
        """For a NumPy array."""
        entries, source = key if type(key) is tuple else (key,), self._outside.source(array)
        if source is not None and all(type(each) is int for each in entries):
            picks = self.picking(array, int(len(entries) == array.ndim))
            if picks <= _SINGLE_CHECKS and self.is_pinned(array):
                return self._outside.read(source.item(key), lambda: array[key])
        return self.call(_index, (array, key), {})

    def picking(self, array: Any, count: int) -> int:
        """Counts the elements that Python takes from an array from outside, one by one."""
        self._picks[id(array)] += count
        if self._picks[id(array)] > _TRACED_PICKS:
            self._record.unfollow(kinds.stand_ins_in(self.exposed(array)))
        return self._picks[id(array)]

    def is_pinned(self, value: Any) -> bool:
        """Whether it is an array from outside that has no stand-in."""
        source = self._outside.source(value)
        return (
            source is not None
            and type(value) is np.ndarray
            and not (kinds.is_array(value) and self._record.stand_in(source, value) is not None)
        )

    def _exposed_view(self, view: Any, is_traced: bool) -> Any:
        items = list(view)
        exposed = self._exposed_items(items, is_traced)
        return view if exposed is items else exposed

    def unconsumed(self, iterator: Any) -> Any:
        if (source := self._outside.source(iterator)) is not None:
            raise ArgumentError(
                f"{source.label} is an iterator from outside, which would advance only while tracing; "
                "take its next item before the call, and pass that as an argument"
            )
        return iterator


def _is_operand(value: Any, is_traced: bool) -> bool:
    if isinstance(value, list):
        return is_traced and bool(value) and kinds.is_number_list(value)
    is_wanted = is_traced or isinstance(value, np.ndarray)
    return (
        kinds.is_array(value) and (is_wanted or is_on_device(value)) and not kinds.has_own_arithmetic(value)
    )


def _gives_number(function: Callable[..., Any], values: Sequence[Any]) -> bool:
    if not all(isinstance(each, Number | int | float | np.number) for each in values):
        return False
    package = kinds.package_of(function)
    if function in (float, int, min, max) or (package == "math" and function not in (math.frexp, math.modf)):
        return True
    # NumPy's arithmetic on captured numbers stays in Python too, where the function can look at the result.
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1
    is_numpys = is_ufunc or (package == "_operator" and any(map(is_typed, values)))
    return is_numpys and all(each.is_visible for each in values if isinstance(each, Number))


def _index(array: Any, key: Any) -> Any:
    """NumPy cannot pass on an index that is traced."""
    return (as_tensor(array) if kinds.run_time_values_in(key) else array)[key]


def _plain(value: Any) -> Any:
    return value.fixed("a plain number") if isinstance(value, Number) and value.is_captured else value


def _converted(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return call_numpy(function, arguments, keywords)


def _draw_refusal() -> ArgumentError:
    return ArgumentError(
        "a random draw would be made only once, while tracing; draw before the call and pass the noise as an "
        "argument, as in f(x, rng.normal(size=x.shape))"
    )
