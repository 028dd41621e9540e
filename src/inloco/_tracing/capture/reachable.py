"""The Python objects that the body of a compiled loop or branch could change.

Python runs such a body once. A new value under an old key can be carried from turn to turn; any other change
would happen only while tracing, and is refused.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Iterator, Mapping, MappingView
from contextlib import suppress
from functools import partial
from operator import setitem
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from inloco._base.errors import UnsupportedError
from inloco._tracing.capture import kinds
from inloco._tracing.capture.lost import UNBOUND
from inloco._tracing.capture.outside import Outside
from inloco._tracing.capture.reads import digest
from inloco._tracing.capture.rewriting import performer
from inloco._tracing.capture.writes import set_attribute
from inloco._tracing.trace import current_trace

# These only lead to other objects.
_LINKS = (MethodType, BuiltinMethodType, MappingView, partial)
_OPEN = (*kinds.CONTAINERS, *_LINKS, CellType, FunctionType, SimpleNamespace, kinds.Wrapper)


class Place(NamedTuple):
    """A variable, an item or an attribute."""

    label: str
    key: Hashable
    get: Callable[[], Any]
    set: Callable[[Any], None]


class _Attribute(NamedTuple):
    name: str


_CONTENTS = _Attribute("cell_contents")


class _Seen(NamedTuple):
    label: str
    owner: Any
    parts: dict[Any, Any]
    # Of a library's object, whose parts we cannot see.
    state: str | None


class Reachable:
    """What the function has made and the `roots` lead to, as it is now. Nothing from outside may change."""

    def __init__(self, outside: Outside, roots: Mapping[str, Any], known: Reachable | None = None) -> None:
        self._outside, self._seen = outside, dict[int, _Seen]()
        pending = list(roots.items())[::-1]
        while pending:
            label, value = pending.pop()
            is_new = id(value) not in self._seen and not (known and id(value) in known._seen)
            if is_new and outside.source(value) is None and _may_change(value):
                self._seen[id(value)] = seen = _Seen(label, value, _parts(value), _state(value))
                pending += ((_label(seen, key), part) for key, part in seen.parts.items())

    @staticmethod
    def of(outside: Outside, roots: Mapping[str, Any]) -> Reachable:
        writes = outside.writes
        stored = {each.label: each.new for each in writes.places.values()}
        stored |= {source.label: kinds.contents(each) for each, source in writes.rearranged.values()}
        return Reachable(outside, {**stored, **roots})

    def beside(self, roots: Mapping[str, Any]) -> Reachable:
        """The further objects that these lead to."""
        return Reachable(self._outside, roots, self)

    def is_shared(self, value: Any) -> bool:
        """Whether it is an older object that may change, so that a copy would not do for it."""
        is_older = id(value) in self._seen or self._outside.source(value) is not None
        return is_older and not isinstance(value, tuple)

    def confuse(self, result: Any, *others: Any) -> None:
        """Notes that a new container stands for whichever of the others a run would have had."""
        older = [each for each in others if self.is_shared(each)]
        self._outside.uncertain |= {id(each): each for each in (result, *older) if older}

    def forget_cell(self, variable: Place) -> bool:
        """Whether a closure has the cell of this variable, which then is to be its only place."""
        for key, (label, cell, parts, _) in self._seen.items():
            if type(cell) is CellType and label == variable.label and parts[_CONTENTS] is not UNBOUND:
                cell.cell_contents = self
                is_it, cell.cell_contents = variable.get() is self, parts[_CONTENTS]
                if is_it:
                    del self._seen[key]
                    return True
        return False

    def begin(self) -> None:
        self._writes = len(self._outside.writes.log)
        body = current_trace().body
        assert body is not None
        body.is_older = self._seen.__contains__

    def changes(self) -> Iterator[tuple[Place, Any]]:
        """The places that have a new value, each with its old one."""
        if labels := self._outside.writes.log[self._writes :]:
            raise _refusal(
                labels[0], "keep the value in a local variable, or in an array that it writes into"
            )
        yield from self._changes()

    def refuse_changes(self) -> None:
        for place, _ in self._changes():
            raise _refusal(place.label, "make a new container, as it is also bound anew")

    def _changes(self) -> Iterator[tuple[Place, Any]]:
        for seen in self._seen.values():
            label, owner, before, state = seen
            if isinstance(owner, _LINKS):
                continue
            now = _parts(owner)
            changed = [key for key in now if now[key] is not before.get(key, self)]
            can_store = isinstance(owner, dict | list) or all(type(key) is _Attribute for key in changed)
            if list(now) != list(before) or not can_store or _state(owner) != state:
                raise _refusal(label, "make an array before the loop and write into that")
            yield from ((_place(seen, key), before[key]) for key in changed)


def reachable_from(roots: Mapping[str, Any]) -> Reachable:
    """The watch knows what is from outside, and so makes it."""
    found: Reachable = performer.get()(Reachable.of, roots)
    return found


def _may_change(value: Any) -> bool:
    if isinstance(value, kinds.STAND_INS) or kinds.is_atom(value) or kinds.is_fixed(value):
        return False
    return isinstance(value, kinds.Wrapper) or not kinds.is_ours(value)


def _is_plain(value: Any) -> bool:
    return isinstance(value, SimpleNamespace) or not kinds.is_library(type(value).__module__)


def _parts(owner: Any) -> dict[Any, Any]:
    if type(owner) is CellType:
        with suppress(ValueError):
            return {_CONTENTS: owner.cell_contents}
        return {_CONTENTS: UNBOUND}
    if isinstance(owner, kinds.Wrapper):
        return {_Attribute("_function"): vars(owner)["_function"]}
    if isinstance(owner, _LINKS):
        return dict(enumerate(gc.get_referents(owner)))
    parts: dict[Any, Any] = {}
    if type(owner) is FunctionType:
        parts = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
        parts |= {_Attribute(name): getattr(owner, name) for name in ("__defaults__", "__kwdefaults__")}
    elif isinstance(owner, kinds.CONTAINERS):
        parts = dict(owner) if isinstance(owner, kinds.MAPPINGS) else dict(enumerate(owner))
    if _is_plain(owner) or callable(owner):
        parts |= {_Attribute(name): part for name, part in _attributes(owner).items()}
    return parts


def _attributes(owner: Any) -> dict[str, Any]:
    found = dict(kinds.own_attributes(owner) or {})
    for kind in type(owner).__mro__:
        for name, member in () if kinds.is_library(kind.__module__) else vars(kind).items():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = member.__get__(owner)
    return found


def _place(seen: _Seen, key: Any) -> Place:
    owner, is_item = seen.owner, type(key) is not _Attribute
    store = partial(setitem, owner, key) if is_item else partial(set_attribute, owner, key.name)
    return Place(_label(seen, key), (id(owner), key), lambda: _parts(owner)[key], store)


def _state(value: Any) -> str | None:
    is_own_class = _is_plain(value) and kinds.own_attributes(value) is not None
    return None if isinstance(value, _OPEN) or is_own_class or kinds.is_iterator(value) else digest(value)


def _label(seen: _Seen, key: Any) -> str:
    if key == _CONTENTS or isinstance(seen.owner, _LINKS):
        return seen.label
    if type(key) is _Attribute:
        return f"{seen.label}.{key.name}"
    return key if type(seen.owner) is FunctionType else f"{seen.label}[{key!r}]"


def _refusal(label: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        f"its body changes {label}, which would happen only while tracing; {remedy}, or use a plain loop"
    )
