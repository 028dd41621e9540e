"""The objects that exist outside a trace, and the places in them that it reads and writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CodeType, MethodType
from typing import Any

import numpy as np

from inloco._base.errors import ArgumentError
from inloco._base.fingerprint import fingerprint
from inloco._tracing.capture import kinds
from inloco._tracing.capture.kinds import CONTAINERS, STAND_INS, contents, is_atom
from inloco._tracing.capture.reads import Check, Read, held, lacks, stored
from inloco._tracing.capture.records import Record
from inloco._tracing.variable import Variable

_ABSENT = object()


class Outside:
    """An object is known by the read that gave it, and by its type until something depends on more."""

    def __init__(self, record: Record) -> None:
        self.record = record
        # What takes back the trace's writes, should it have to be made again.
        self.undo: list[Callable[[], object]] = []
        self._reads: Counter[Read] = Counter()
        self._written: set[Read] = set()
        # The checks of counters, which matter only if something reads them after all.
        self._dormant: dict[Read, Check] = {}
        # Containers by identity: what they held before the first write, and those checked item by item.
        self._before: dict[int, tuple[Any, ...]] = {}
        self._opened: dict[int, Any] = {}
        self._rearranged: set[int] = set()

    def source(self, value: Any) -> Read | None:
        """None for what the trace has made."""
        known = self.record.known.get(id(value))
        return None if known is None else known[1]

    def source_of_shared(self, value: Any) -> Read:
        """For a module, a class or a function, which is no trace's own even if no read gave it."""
        return self.record.known.setdefault(id(value), (value, held(value)))[1]

    def read(self, source: Read, fetch: Callable[[], Any], may_vary: bool = False) -> Any:
        self._reads[source] += 1
        if source in self._dormant:
            self.record.checks[source] = self._dormant.pop(source)
        if source in self._written:
            return fetch()
        value = self.record.value(source, fetch)
        is_number = type(value) in (int, float) or (is_atom(value) and isinstance(value, np.generic))
        if may_vary and is_number and (stand_in := self.record.stand_in(source, value)) is not None:
            self._require(source.through("type({})"), "is", type(value))
            return stand_in
        self.meet(value, source)
        return value

    def meet(self, value: Any, source: Read) -> None:
        if is_atom(value):
            self._require(source, "is" if isinstance(value, bool | None) else "same", value)
        elif type(value) is CodeType:
            self._require(source, "==", value)
        elif isinstance(value, STAND_INS):
            self._require(source, "is", value)
        elif self.know(value, source):
            if kinds.is_fixed(value) or isinstance(value, Variable):
                self._require(source, "is", value)
                return
            self._require(source.through("type({})"), "is", type(value))
            if kinds.is_ours(value) and not isinstance(value, kinds.Wrapper):
                self.identify(value)
            elif isinstance(value, np.ndarray):
                self._require(source.attribute("dtype"), "==", value.dtype)
            elif isinstance(value, MethodType | BuiltinMethodType):
                for name in ("__self__", "__func__" if isinstance(value, MethodType) else "__name__"):
                    self.attribute(value, name)

    def know(self, value: Any, source: Read) -> bool:
        """Whether this is the first read that gives it. Other reads must go on giving the same object."""
        first = self.record.known.setdefault(id(value), (value, source))[1]
        if first != source:
            self._require(source.through("{} is {}", first), "is", True)
        return first == source

    def _require(self, source: Read, relation: Any, value: Any) -> None:
        # What no read leads to cannot be replaced.
        if source.template != "{}":
            self.record.checks.setdefault(source, Check(relation, value))

    def identify(self, value: Any) -> None:
        """Something depends on which object this is."""
        if (source := self.source(value)) is not None:
            self._require(source, "alike" if kinds.is_ours(value) else "is", value)

    def pin(self, value: Any) -> None:
        """Code that we cannot see depends on what this object holds."""
        source = self.source(value)
        if source is None or kinds.is_fixed(value):
            return
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self.attribute(value, "shape")
            self.record.pin(source.through("{}.tobytes()"), value.tobytes())
        elif not kinds.is_ours(value) and (digest := fingerprint(value)) is not None:
            self.record.pin(source.through("fingerprint({})"), digest)
        else:
            self.identify(value)

    def attribute(self, owner: Any, name: str, may_vary: bool = False) -> Any:
        """One that takes none of the user's code to get."""
        source = self.source_of_shared(owner)
        try:
            return self.read(source.attribute(name), partial(stored, owner, name), may_vary)
        except AttributeError:
            self.read(source.through("lacks({}, {})", name), partial(lacks, owner, name))
            raise

    def member(self, holder: type, name: str) -> Any:
        """What a class's own body defines."""
        source = self.source_of_shared(holder).through("{}.__dict__[{}]", name)
        return self.read(source, lambda: vars(holder)[name])

    def is_keyed(self, container: Any, key: Any) -> bool:
        """Whether this one item can be checked, and the others left alone."""
        is_whole = id(container) in self._opened or id(container) in self._rearranged
        if self.source(container) is None or is_whole or not is_atom(key) or isinstance(key, slice):
            return False
        if isinstance(container, kinds.MAPPINGS):
            return True
        return isinstance(container, list | tuple) and type(key) is int and 0 <= key < len(container)

    def _place(self, container: Any, key: Any) -> Read:
        return self.source_of_shared(container).item(key)

    def has(self, mapping: Any, key: Any) -> bool:
        if self._place(mapping, key) in self._written:
            return True
        return bool(
            self.read(self.source_of_shared(mapping).through("{1} in {0}", key), lambda: key in mapping)
        )

    def item(self, container: Any, key: Any) -> Any:
        return self.read(self._place(container, key), lambda: container[key], may_vary=True)

    def length(self, container: Any) -> int:
        source = self.source(container)
        if source is None or id(container) in self._before or id(container) in self._opened:
            return len(self.opened(container))
        return int(self.read(source.through("len({})"), lambda: len(container)))

    def opened(self, container: Any) -> Any:
        """The container, with all its items checked. Under a snapshot it may be a copy with older ones."""
        source, key = self.source(container), id(container)
        if source is None or not isinstance(container, CONTAINERS):
            return container
        if key not in self._opened:
            self._opened[key] = container
            items = self._before[key] if key in self._before else contents(container)
            whole = source.through("contents({})")
            if is_atom(items):
                found = self.read(whole, lambda: items)
            else:
                keys = items[: len(items) // 2] if isinstance(container, kinds.MAPPINGS) else ()
                count = self.read(whole.through("len({})"), lambda: len(items))
                found = [self._opened_item(whole, items, keys, number) for number in range(count)]
            if key not in self._before:
                self._opened[key] = kinds.with_contents(container, found)
        return self._opened[key]

    def _opened_item(self, whole: Read, items: tuple[Any, ...], keys: tuple[Any, ...], number: int) -> Any:
        place = keys[number % len(keys)] if keys else number
        label = f"{whole.label}[{place!r}]" if is_atom(place) else whole.label
        item = self.read(Read("{}[{}]", (whole, number), label), lambda: items[number])
        return self.opened(item) if isinstance(item, CONTAINERS) else item

    def will_change(self, container: Any) -> None:
        """For a change that is not to one known item."""
        if self.source(container) is not None and id(container) not in self._rearranged:
            self._rearranged.add(id(container))
            self._before.setdefault(id(container), contents(container))
            self.undo.append(partial(kinds.refill, container, contents(container)))

    def store_item(self, container: Any, key: Any, value: Any, is_augmented: bool) -> None:
        if id(container) not in self._before:
            self._before[id(container)] = contents(container)
        is_new = isinstance(container, dict) and key not in container
        undo = (
            partial(container.pop, key, None)
            if is_new
            else partial(container.__setitem__, key, container[key])
        )
        self._store(self._place(container, key), value, is_augmented)
        container[key] = value
        self.undo.append(undo)

    def store_attribute(self, owner: Any, name: str, value: Any, is_augmented: bool) -> None:
        kind: Any = next(each for each in type(owner).__mro__ if not kinds.is_followed(each.__setattr__))
        if self.source(owner) is None:
            kind.__setattr__(owner, name, value)
            return
        old = _ABSENT
        with suppress(AttributeError, ValueError):
            old = stored(owner, name)
        self._store(self.source_of_shared(owner).attribute(name), value, is_augmented)
        kind.__setattr__(owner, name, value)
        self.undo.append(
            partial(kind.__delattr__, owner, name)
            if old is _ABSENT
            else partial(kind.__setattr__, owner, name, old)
        )

    def _store(self, place: Read, value: Any, is_augmented: bool) -> None:
        if traced := kinds.run_time_values_in(value):
            self.record.unfollow(traced)
            if self._reads[place] and place not in self._written:
                raise ArgumentError(
                    f"{place.label} is read, and then given a traced value, which the next call could not "
                    "read; keep it in a Variable or write into its array with [...] =, or return it"
                )
        if is_augmented and self._reads[place] == 1 and is_atom(value) and place in self.record.checks:
            self._dormant[place] = self.record.checks.pop(place)
        self._written.add(place)
