"""Calling what we cannot see into: operators, NumPy and built-ins."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from inloco._base.errors import TORCH_COMPILE, AliasingError, InlocoError
from inloco._tracing.capture import kinds
from inloco._tracing.capture.exposure import Exposure, draw_refusal
from inloco._tracing.capture.kinds import MUTABLE, contents
from inloco._tracing.capture.made import CONVERSIONS, MadeArrays
from inloco._tracing.capture.outside import Outside
from inloco._tracing.number import (
    ROUNDINGS,
    Number,
    as_length,
    check_finite,
    is_typed,
    lift,
    refuse_placeholder,
    varies,
)
from inloco._tracing.operands import as_tensor
from inloco._tracing.protocols import OPERATORS, call_numpy
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace

_READ_ONLY = (
    "an array that the function captured is a constant in a compiled program, and also where Python looks at "
    "its values, so it cannot be written; pass it as an argument, or use a Variable"
)
_LOOKING_AT_TEXT = (len, int, float, operator.eq, operator.ne, operator.contains)
_FREQUENCIES = ("fftfreq", "rfftfreq")
_PLAIN_DRAWS = ("urandom", "ranf", "sample", "random_sample")
# Packages that change no container that they are given, and what takes the stand-in of a number.
_READING = ("inloco", "numpy", "builtins", "_operator", "math")
_TAKING_NUMBERS = ("inloco", "numpy", "_operator", bool, abs, round, divmod)
# With more elements than this, it is quicker to compare the whole array.
_SINGLE_CHECKS = 16


class External:
    def __init__(self, outside: Outside, exposure: Exposure) -> None:
        self._outside, self._record, self.exposure = outside, outside.record, exposure
        self.made = MadeArrays(outside)

    def call(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        package, given, count = kinds.package_of(function), [*arguments, *keywords.values()], len(arguments)
        if package in ("numpy", "posix", "nt") and getattr(function, "__name__", "") in _PLAIN_DRAWS:
            raise draw_refusal()
        if function in _LOOKING_AT_TEXT:
            for each in given:
                refuse_placeholder(each)
        self._outside.pin(function)
        # These take lists of numbers, and other libraries' arrays, as arrays.
        is_traced = package == "inloco" or any(map(self._is_tensor, given))
        is_traced |= package == "numpy" and any(isinstance(each, list) for each in given)
        values = [self.exposure.exposed(each, is_traced) for each in given]
        if function is len and isinstance(values[0], Tensor) and values[0].ndim:
            return as_length(values[0].shape[0])
        if len(values) == 1 and isinstance(values[0], Number) and values[0].linear and function in ROUNDINGS:
            return as_length(lift(function, *values))
        if function is pow and len(values) == 3 and keywords.keys() <= {"mod"} and _are_numbers(values):
            return lift(pow, *values)
        if (function is min or function is max) and count and not keywords:
            if kinds.is_iterator(values[0]):
                values[0] = list(values[0])
            if _is_extreme_of_tensors(items := values[0] if count == 1 else values):
                with self._failures(values):
                    return OPERATORS["min or max"](function.__name__, items)
            if isinstance(items, list | tuple) and len(items) > 1 and any(map(varies, items)):
                values = list(items)
        if not keywords and self._is_of_run_time_numbers(function, values):
            return OPERATORS["function of numbers"](function, *values)
        if package == "numpy" and any(map(varies, values)) and hasattr(function, "_implementation"):
            # NumPy passes a call on only for an array.
            function = function if any(map(self._is_tensor, values)) else _as_operator(function)
        if getattr(function, "__name__", "") in _FREQUENCIES and count and isinstance(values[0], Number):
            # A transform fixes its length anyway.
            values[0] = values[0].fixed("the length of a transform")
        stand_ins = list(kinds.stand_ins_in(values))
        if stand_ins:
            with self._failures(values):
                result = self.made.traced(function, *kinds.split_keywords(values, keywords))
            if result is not NotImplemented:
                return result
        if (
            stand_ins
            and all(isinstance(each, Number) for each in stand_ins)
            and not _is_arithmetic(function, values)
        ):
            values = list(map(_without_lengths, values))
        if any(isinstance(each, Number) and (not each.is_size or _is_real(function)) for each in values):
            if _gives_number(function, values) and not keywords:
                result = lift(function, *values)
                return as_length(result) if result.is_size else result
            if isinstance(values[0], str | bytes) or not (
                package in _TAKING_NUMBERS or function in _TAKING_NUMBERS
            ):
                values = list(map(_plain, values))
        if count and isinstance(values[0], Tensor):
            function = self._for_tensor(function, values[0], given[0])
        changes = nullcontext() if package in _READING else self._changes(given, values)
        with self._failures(values, package), changes:
            result = self.made.call(function, *kinds.split_keywords(values, keywords))
        if package == "_operator":
            check_finite(function, values, result)
        if kinds.is_generator(result) and any(each is not None for each in given):
            self.exposure.seeded[id(result)] = result
        # `W += x` gives W, which may be stored outside again.
        return next((old for old, new in zip(given, values, strict=True) if new is result), result)

    def _is_of_run_time_numbers(self, function: Any, values: Sequence[Any]) -> bool:
        """Whether it is a function for single numbers, on ones that only the compiled code knows."""
        tensors = [each for each in values if isinstance(each, Tensor)]
        numbers = [1 if isinstance(each, Tensor) and not each.ndim else each for each in values]
        is_pythons = function in (complex, float, int, min, max) or kinds.package_of(function) == "math"
        is_cast = isinstance(function, type) and issubclass(function, np.number | np.bool_)
        is_cast = is_cast and len(values) == 1 and not any(each.ndim for each in tensors)
        is_fitting = is_cast or (is_pythons and _gives_number(function, numbers))
        is_passed = is_cast and isinstance(values[0], Number) and not values[0].is_visible
        if not (is_fitting and (tensors or is_passed or any(map(varies, values)))):
            return False
        if current_trace().body is None:
            self._record.unfollow(tensors)
        return True

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor) or (
            isinstance(value, np.ndarray) and self._outside.source(value) is not None
        )

    def _for_tensor(self, function: Callable[..., Any], tensor: Tensor, given: Any) -> Callable[..., Any]:
        """The functions that need more than the tensor's own methods."""
        if function in (str, repr, format):
            self._record.unfollow([tensor])
        elif getattr(function, "__name__", "").endswith("_like"):
            self._record.take_shape(tensor)
        elif function in CONVERSIONS:
            # NumPy does not pass these on. An array made of a list is always new.
            conversion = np.array if isinstance(given, list) else function
            return _as_operator(conversion)
        return function

    @contextmanager
    def _failures(self, values: Sequence[Any], package: str = "") -> Iterator[None]:
        """What fails on a stand-in may work on the real thing."""
        try:
            yield
        except (InlocoError, TypeError, ValueError, AttributeError, LookupError) as error:
            self._record.unfollow(kinds.stand_ins_in(values))
            if type(error) is ValueError and "read-only" in str(error):
                raise AliasingError(_READ_ONLY) from error
            if package == "torch" and any(isinstance(each, Tensor) for each in values):
                error.add_note(f"PyTorch's functions take no traced tensors; use {TORCH_COMPILE}")
            raise

    @contextmanager
    def _changes(self, given: Sequence[Any], values: Sequence[Any]) -> Iterator[None]:
        """What the callee does to a container's copy must reach the container."""
        pairs = [
            pair
            for pair in zip(given, values, strict=True)
            if all(isinstance(each, MUTABLE) for each in pair)
        ]
        before = [contents(new) for _, new in pairs]
        for old, _ in pairs:
            self._outside.will_change(old)
        yield
        for (old, new), items in zip(pairs, before, strict=True):
            if new is not old and not kinds.are_identical(contents(new), items):
                originals = dict(zip(map(id, items), contents(old), strict=False))
                kinds.refill(old, [originals.get(id(each), each) for each in contents(new)])

    def index(self, array: Any, key: Any) -> Any:
        """For a NumPy array."""
        entries, source = key if type(key) is tuple else (key,), self._outside.source(array)
        if source is not None and all(type(each) is int for each in entries):
            picks = self.exposure.picking(array, int(len(entries) == array.ndim))
            if picks <= _SINGLE_CHECKS and self.exposure.is_pinned(array):
                return self._outside.read(source.item(key), lambda: array[key])
        return self.call(_index, (array, key), {})


def _is_extreme_of_tensors(items: Any) -> bool:
    if isinstance(items, Tensor):
        return items.ndim == 1
    return (
        isinstance(items, list | tuple) and len(items) > 1 and any(isinstance(each, Tensor) for each in items)
    )


def _as_operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: call_numpy(function, arguments, keywords)


def _is_real(function: Callable[..., Any]) -> bool:
    """Whether it takes a size as a real number, and so need not know it when compiling."""
    return function in (float, math.sqrt, math.log, math.log2, math.log10, math.exp, math.pow)


def _is_arithmetic(function: Callable[..., Any], values: Sequence[Any]) -> bool:
    is_python = (
        kinds.package_of(function) == "_operator" or function in (bool, abs, min, max) or _is_real(function)
    )
    return is_python and all(type(each) in (Number, bool, int, float, complex) for each in values)


def _without_lengths(value: Any) -> Any:
    if type(value) in (tuple, list):
        return kinds.with_contents(value, list(map(_without_lengths, value)))
    return value.fixed("a plain number") if isinstance(value, Number) and value.is_length else value


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(each, Number | int | float | complex | np.number) for each in values)


def _gives_number(function: Callable[..., Any], values: Sequence[Any]) -> bool:
    if not _are_numbers(values):
        return False
    package = kinds.package_of(function)
    is_math = package in ("math", "cmath") and function.__name__ not in ("frexp", "modf", "polar")
    if is_math or function in (float, int, complex, min, max):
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
