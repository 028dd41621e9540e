"""Operations that only move the items of lists, tuples and dicts, and so leave the items themselves alone."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from inloco._base.errors import DTypeError
from inloco._tracing.capture.external import External
from inloco._tracing.capture.iteration import Iteration
from inloco._tracing.capture.kinds import CONTAINERS, MAPPINGS, compares_by_identity, is_atom, stand_ins_in
from inloco._tracing.capture.outside import Outside
from inloco._tracing.number import Number, refuse_placeholder
from inloco._tracing.tensor import Tensor

# By the name of the method or operator, without underscores. The first do not depend on what is there.
_ADDING = {"append", "appendleft", "extend", "update", "iadd", "clear"}
_CHANGING = {*_ADDING, "setitem", "delitem", "insert", "pop", "popleft", "popitem", "setdefault", "reverse"}
_CHANGING |= {"rotate", "move_to_end", "imul", "ior"}
_READING = {"getitem", "get", "len", "bool", "keys", "values", "items", "copy", "add", "mul", "or"}
_KEYED = {"getitem", "get", "setitem", "delitem", "pop", "setdefault", "contains", "move_to_end"}
_JOINING = {"extend", "update", "add", "iadd", "or", "ior", "mul", "imul"}
# These compare the items, and also change the container.
_SEARCHING = {"sort", "remove", "discard"}


def settled(key: Any) -> Any:
    """With plain numbers where Python may look at them, since a key may outlive the trace."""
    refuse_placeholder(key)
    if type(key) is tuple:
        return tuple(map(settled, key))
    return key.fixed("a key") if isinstance(key, Number) and key.is_visible else key


class Containers:
    def __init__(self, outside: Outside, external: External, iteration: Iteration) -> None:
        self._outside, self._external, self._iteration = outside, external, iteration

    def call(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        """For a built-in whose first argument is a container."""
        outside, (container, *rest) = self._outside, arguments
        name = function.__name__.strip("_")
        is_operator = getattr(operator, function.__name__, None) is function
        name = "append" if name == "add" and isinstance(container, set) and not is_operator else name
        is_moving = (
            name in _CHANGING or name in _READING or (name == "contains" and isinstance(container, MAPPINGS))
        )
        if is_operator and name in _JOINING and not isinstance(rest[0], (*CONTAINERS, int)):
            is_moving = name == "iadd" and isinstance(container, list)
        if not is_moving:
            if name in _SEARCHING:
                outside.will_change(container)
                self._external.exposure.exposed(container)
                return function(container, *map(self._external.exposure.exposed, rest), **keywords)
            return self._external.call(function, arguments, keywords)
        if name in ("len", "bool"):
            return outside.length(container) if name == "len" else outside.length(container) > 0
        if name in _KEYED and rest:
            key = rest[0] = self._key(container, rest[0])
            if name in ("getitem", "get", "contains") and outside.reads_singly(container, key):
                is_there = not isinstance(container, MAPPINGS) or outside.has(container, key)
                if name == "contains":
                    return is_there
                if is_there:
                    return outside.item(container, key)
                if not isinstance(container, defaultdict):
                    return function(container, *rest)
        if name in _JOINING:
            is_mapping = isinstance(container, MAPPINGS)
            rest = list(map(self._iteration.inspected if is_mapping else self._iteration.iterable, rest))
        source = outside.source(container)
        if name == "append" and type(container) is list and source and not outside.is_opened(container):
            outside.writes.appending(container, source, *rest)
        elif name in _CHANGING or (name == "getitem" and isinstance(container, defaultdict)):
            outside.will_change(container := outside.written(container))
        return function(container if name in _ADDING else outside.opened(container), *rest, **keywords)

    def refuse_arithmetic(self, operands: Sequence[Any]) -> None:
        """For `+` and `*`. With a list for an argument, its author may as well have meant an array's."""
        if any(isinstance(each, Tensor | np.ndarray | np.generic) for each in operands):
            return
        for each in operands:
            if isinstance(each, list) and (source := self._outside.source(each)) and source.is_argument:
                raise DTypeError(
                    f"{source.label} is a list, which + joins and * repeats; pass np.asarray() of it for "
                    "arithmetic, or a tuple to join or repeat"
                )

    def _key(self, container: Any, key: Any) -> Any:
        if is_atom(key := settled(key)):
            return key
        exposed = key if compares_by_identity(key) else self._external.exposure.exposed(key)
        self._outside.identify(key)
        self._outside.record.unfollow(stand_ins_in(exposed))
        return key if isinstance(container, MAPPINGS) else exposed
