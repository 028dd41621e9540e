"""Nested dicts, lists, tuples, named tuples and dataclasses, as flat leaves and a structure."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from inloco._base.errors import ArgumentError
from inloco._tracing.capture import kinds

# Far inside Python's own limit on recursion.
DEPTH_LIMIT = 64
_DICTS = (dict, OrderedDict, defaultdict)


class Structure(NamedTuple):
    """All of a tree but its leaves. Dicts with their keys in another order have another structure."""

    # None for a leaf.
    kind: Any = None
    # A dict's keys or a dataclass's attributes.
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()
    # That of a `defaultdict`.
    factory: Any = None

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """A new tree. No constructor runs, since its work is already in the leaves."""
        return self._built(iter(leaves))

    def _built(self, leaves: Iterator[Any]) -> Any:
        kind = self.kind
        if kind is None:
            return next(leaves)
        items = [each._built(leaves) for each in self.children]
        if kind is list:
            return items
        if issubclass(kind, tuple):
            return tuple.__new__(kind, items)
        pairs = zip(self.keys, items, strict=True)
        if kind in _DICTS:
            return defaultdict(self.factory, pairs) if kind is defaultdict else kind(pairs)
        made = object.__new__(kind)
        for name, item in pairs:
            object.__setattr__(made, name, item)
        return made


_LEAF = Structure()


def is_branch(value: Any) -> bool:
    """Subclasses of dict and list may hold more than their items, and so are leaves."""
    kind = type(value)
    if kind is tuple or kind is list or kind in _DICTS:
        return True
    if isinstance(value, tuple):
        return hasattr(kind, "_fields") and not kinds.own_attributes(value)
    return dataclasses.is_dataclass(kind) and not (
        isinstance(value, kinds.CONTAINERS) or kinds.is_ours(value) or kinds.is_array(value)
    )


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """Whatever is no branch is a leaf, None too. `is_leaf` may keep branches whole."""
    leaves: list[Any] = []
    return leaves, _taken_apart(tree, is_leaf, leaves, ())


def children_of(branch: Any) -> tuple[list[Any], Structure]:
    """`flatten`, by one level."""
    return flatten(branch, lambda each: each is not branch)


def _taken_apart(
    value: Any, is_leaf: Callable[[Any], bool] | None, leaves: list[Any], above: tuple[int, ...]
) -> Structure:
    if not is_branch(value) or (is_leaf is not None and is_leaf(value)):
        leaves.append(value)
        return _LEAF
    kind = type(value)
    if id(value) in above:
        raise ArgumentError(f"a {kind.__name__} contains itself")
    if len(above) == DEPTH_LIMIT:
        raise ArgumentError(f"containers are nested more than {DEPTH_LIMIT} deep")
    named = None if isinstance(value, list | tuple) else value if kind in _DICTS else _attributes(value)
    children = tuple(
        _taken_apart(each, is_leaf, leaves, (*above, id(value)))
        for each in (value if named is None else named.values())
    )
    return Structure(
        kind, tuple(named or ()), children, value.default_factory if kind is defaultdict else None
    )


def _attributes(instance: Any) -> dict[str, Any]:
    """Also those that are no fields, which `__post_init__` may have added."""
    state: Any = object.__getstate__(instance)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(slots or {})}
