"""What code that we cannot see gets in place of the things from outside."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, ItemsView, ValuesView
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import numpy as np

from inloco._base.errors import ArgumentError, UnsupportedError
from inloco._runtime.arrays import is_on_device
from inloco._tracing.capture import kinds
from inloco._tracing.capture.kinds import CONTAINERS, STAND_INS, contents, is_atom
from inloco._tracing.capture.lost import Lost
from inloco._tracing.capture.outside import Outside
from inloco._tracing.trace import active_trace, operating

# A Python loop over more elements of an array than this would take too long to compile.
_TRACED_PICKS = 256


class Exposure:
    """`copy_of` gives what stands for one of the user's functions."""

    def __init__(self, outside: Outside, copy_of: Callable[[Any], Any]) -> None:
        self._outside, self._record, self._copy_of = outside, outside.record, copy_of
        # Generators of random numbers that the function has seeded, whose draws are constants.
        self.seeded: dict[int, Any] = {}
        self._visiting: set[int] = set()
        self._picks: Counter[int] = Counter()

    def exposed(self, value: Any, is_traced: bool = False) -> Any:
        """`value` with stand-ins for the arrays from outside. All else that it has from there is checked."""
        if isinstance(value, STAND_INS) or is_atom(value):
            return value
        source = self._outside.source(Lost.refused(value))
        if source is not None and _is_operand(value, is_traced) and not self._was_written(value):
            stand_in = self._record.stand_in(source, value)
            if stand_in is not None:
                return stand_in
        if isinstance(value, CONTAINERS):
            return self._exposed_items(self._outside.opened(value), is_traced)
        if isinstance(value, slice):
            return slice(*map(self.exposed, (value.start, value.stop, value.step)))
        if kinds.is_generator(value) and id(value) not in self.seeded:
            raise draw_refusal()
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

    def _was_written(self, value: Any) -> bool:
        """A call converts a list before the function's writes to it."""
        return isinstance(value, list) and any(
            id(each) in self._outside.writes.before for each in (value, *value)
        )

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
        refuse_if_older(iterator)
        return iterator


def _is_operand(value: Any, is_traced: bool) -> bool:
    if isinstance(value, list):
        return is_traced and bool(value) and kinds.is_number_list(value)
    is_wanted = is_traced or isinstance(value, np.ndarray)
    return (
        kinds.is_array(value) and (is_wanted or is_on_device(value)) and not kinds.has_own_arithmetic(value)
    )


def refuse_if_older(iterator: Any) -> None:
    trace = active_trace.get()
    if trace is not None and trace.body is not None and trace.body.is_older(id(iterator)):
        refuse_advancing()


def refuse_advancing() -> NoReturn:
    with operating("an iterator"):
        raise UnsupportedError(
            "the body of a compiled loop or branch would advance it only once, while tracing; put its items "
            "in an array, and index that"
        )


def draw_refusal() -> ArgumentError:
    return ArgumentError(
        "a random draw would be made only once, while tracing; draw before the call and pass the noise as an "
        "argument, as in f(x, rng.normal(size=x.shape))"
    )
