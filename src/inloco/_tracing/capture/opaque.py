"""Calling what we cannot see into: operators, NumPy and built-ins. What it gets from outside is exposed first."""

from __future__ import annotations

import math
from collections.abc import Callable, ItemsView, Mapping, Sequence, ValuesView
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from inloco._base.errors import AliasingError, ArgumentError, InlocoError
from inloco._tracing.capture import kinds
from inloco._tracing.capture.kinds import CONTAINERS, STAND_INS, contents, is_atom
from inloco._tracing.capture.outside import Outside
from inloco._tracing.number import Number, lift
from inloco._tracing.tensor import Tensor

_OPERATORS = ("_operator", "operator")
_NUMBER_FUNCTIONS = (float, int, min, max)
_PLAIN_DRAWS = ("urandom", "ranf", "sample", "random_sample")


class Opaque:
    """`copy_of` gives what stands for one of the user's functions."""

    def __init__(self, outside: Outside, copy_of: Callable[[Any], Any]) -> None:
        self._outside, self._record, self._copy_of = outside, outside.record, copy_of
        # Generators of random numbers that the function has seeded, and whose draws are therefore constants.
        self._seeded: dict[int, Any] = {}
        self._visiting: set[int] = set()

    def call(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        package, name = kinds.package_of(function), getattr(function, "__name__", "")
        given = [*arguments, *keywords.values()]
        if name in _PLAIN_DRAWS and package in ("numpy", "posix", "nt"):
            raise _draw_refusal()
        self._outside.pin(function)
        # These take lists of numbers, and other libraries' arrays, as arrays.
        is_traced = package == "inloco" or any(map(self._is_tensor, given))
        is_traced |= package == "numpy" and any(isinstance(each, list) for each in given)
        values = [self.exposed(each, is_traced) for each in given]
        numbers = [each for each in values if isinstance(each, Number) and not each.is_size]
        if numbers and (package == "math" or function in _NUMBER_FUNCTIONS) and not keywords:
            if all(isinstance(each, Number | int | float) for each in values) and name not in (
                "frexp",
                "modf",
            ):
                return lift(function, *values)
        if numbers and package not in ("inloco", "numpy", *_OPERATORS) and not isinstance(function, np.ufunc):
            self._record.unfollow(numbers)
        count = len(arguments)
        try:
            result = function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        except (InlocoError, TypeError, ValueError, AttributeError, LookupError) as error:
            self._record.unfollow(kinds.stand_ins_in(values))
            if type(error) is ValueError and "read-only" in str(error):
                self._refuse_write(given, values)
            raise
        if (
            type(result) is float
            and not math.isfinite(result)
            and package in _OPERATORS
            and is_atom(tuple(values))
        ):
            # A checked run must hear of it.
            lift(function, *values)
        if kinds.is_generator(result) and any(each is not None for each in given):
            self._seeded[id(result)] = result
        # `W += x` gives W, which may be stored outside again.
        return next((old for old, new in zip(given, values, strict=True) if new is result), result)

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor) or (
            isinstance(value, np.ndarray) and self._outside.source(value) is not None
        )

    def _refuse_write(self, given: Sequence[Any], values: Sequence[Any]) -> None:
        for old, new in zip(given, values, strict=True):
            if isinstance(new, np.ndarray) and (source := self._outside.source(old)) is not None:
                raise AliasingError(
                    f"{source.label} is a constant here, because the function is compiled to a program or needs "
                    "its values in Python, so it cannot be written; pass it as an argument, or use a Variable"
                ) from None

    def exposed(self, value: Any, is_traced: bool = False) -> Any:
        """`value`, with stand-ins for the arrays from outside, and checks on all else that it holds from there."""
        if isinstance(value, STAND_INS) or is_atom(value):
            return value
        source = self._outside.source(value)
        if isinstance(value, CONTAINERS):
            if source is not None and is_traced and value and kinds.is_number_list(value):
                if (stand_in := self._record.stand_in(source, value)) is not None:
                    return stand_in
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
            is_view = isinstance(value, ValuesView | ItemsView) and type(value).__module__ == "builtins"
            return self._exposed_view(value, is_traced) if is_view else value
        is_array = isinstance(value, np.ndarray)
        if (is_array or is_traced) and kinds.is_array(value) and not kinds.has_own_arithmetic(value):
            if (stand_in := self._record.stand_in(source, value)) is not None:
                return stand_in
        self._outside.pin(value)
        if is_array and value.flags.writeable:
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


def _draw_refusal() -> ArgumentError:
    return ArgumentError(
        "a random draw would be made only once, while tracing; draw before the call and pass the noise as an "
        "argument, as in f(x, rng.normal(size=x.shape))"
    )
