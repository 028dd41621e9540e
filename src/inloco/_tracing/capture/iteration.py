"""Loops, unpacking, and the built-ins that pass items on without looking at them."""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from inloco._tracing.capture.attributes import Attributes
from inloco._tracing.capture.exposure import Exposure
from inloco._tracing.capture.kinds import CONTAINERS, is_atom, is_iterator
from inloco._tracing.capture.outside import Outside
from inloco._tracing.loops.ranges import Range, Turns
from inloco._tracing.trace import Trace, call_site, current_trace

_FIRST, _LATER, _ALL = slice(1), slice(1, None), slice(None)
# With the arguments that they go through.
ITERATING: dict[Any, slice] = {
    **dict.fromkeys((list, tuple, deque, enumerate, iter, next, reversed, dict), _FIRST),
    **dict.fromkeys((itertools.accumulate, itertools.cycle, itertools.islice, itertools.pairwise), _FIRST),
    **dict.fromkeys((zip, itertools.chain, itertools.product, itertools.zip_longest), _ALL),
    **dict.fromkeys((map, filter, tuple.__new__), _LATER),
    functools.reduce: slice(1, 2),
}
# These need the object itself, and not an iterator over it.
_TAKING_WHOLE = (next, reversed, dict)
# With the argument that they call.
_CALLING: dict[Any, int] = {map: 0, filter: 0, functools.reduce: 0, itertools.accumulate: 1}
# A plain loop of more turns than the first, that makes more operators than the second, is slow to compile.
_FEW_TURNS, _MANY_OPERATORS = 8, 2000
_warned: set[str] = set()


class Iteration:
    def __init__(
        self, outside: Outside, exposure: Exposure, attributes: Attributes, call: Callable[..., Any]
    ) -> None:
        self._outside, self._exposure, self._attributes, self._call = outside, exposure, attributes, call

    def iterable(self, value: Any) -> Any:
        if method := self._attributes.method(value, "iter"):
            value = self._call(method)
            step = self._attributes.method(value, "next")
            return iter(partial(self._call, step), object()) if step else self.iterable(value)
        return self.inspected(value)

    def looped(self, value: Any) -> Any:
        is_long = type(value) is range and value[_FEW_TURNS:]
        return _unrolled(value, current_trace()) if is_long else self.iterable(value)

    def inspected(self, value: Any) -> Any:
        if isinstance(value, CONTAINERS):
            return self._outside.opened(value)
        if is_iterator(value):
            return self._exposure.unconsumed(value)
        if self._outside.source(value) is None:
            return value
        if isinstance(value, np.ndarray) and value.ndim == 1:
            self._exposure.picking(value, value.size)
        return self._exposure.exposed(value)

    def sum(self, items: Any, /, start: Any = 0) -> Any:
        values = list(self.iterable(items))
        # Python's own sum of floats is more accurate than adding them in turn.
        if is_atom((start, *values)):
            return sum(values, start)
        return functools.reduce(partial(self._call, operator.add), values, start)

    def call(self, function: Any, given: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """For one of `ITERATING`."""
        if function is enumerate and given and isinstance(given[0], Range | Turns):
            return given[0].enumerated(*given[1:], **keywords)
        arguments, places = list(given), ITERATING[function]
        arguments[places] = map(
            self.inspected if function in _TAKING_WHOLE else self.iterable, arguments[places]
        )
        place = _CALLING.get(function, len(arguments))
        if place < len(arguments) and arguments[place] is not None:
            arguments[place] = partial(self._call, arguments[place])
        return function(*arguments, **keywords)


def _unrolled(turns: range, trace: Trace) -> Iterator[int]:
    limit = trace.operators + _MANY_OPERATORS
    for turn in turns:
        yield turn
        if trace.operators > limit and (line := call_site()) not in _warned:
            _warned.add(line)
            warnings.warn(
                f"the loop at {line} unrolls into thousands of operators, which are slow to compile; a for "
                "statement over il.range is compiled once",
                RuntimeWarning,
                stacklevel=2,
            )
