"""The objects that exist outside a trace, and what it reads of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from types import BuiltinMethodType, CodeType, MethodType
from typing import Any

import numpy as np

from inloco._base.errors import AliasingError
from inloco._tracing.capture import kinds
from inloco._tracing.capture.kinds import CONTAINERS, STAND_INS, contents, is_atom, is_followed
from inloco._tracing.capture.reads import Check, Read, digest, held, lacks, stored
from inloco._tracing.capture.records import Record
from inloco._tracing.capture.writes import ABSENT, Location, Writes, location_of
from inloco._tracing.trace import operating
from inloco._tracing.variable import Variable


class Outside:
    """An object is known by the read that gave it, and by its type until something depends on more."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.writes = Writes(record)
        self._read: set[Location] = set()
        # Containers by identity: those of which anything was read, and those checked item by item.
        self._consulted: set[int] = set()
        self._opened: dict[int, Any] = {}
        self._pinned: set[int] = set()
        # Containers that a compiled loop or branch may or may not have made one, by identity.
        self.uncertain: dict[int, Any] = {}
        self._shown_numbers: dict[Location, Any] = {}
        self._deferred: set[type] = set()

    def source(self, value: Any) -> Read | None:
        """None for what the trace has made."""
        known = self.record.known.get(id(value))
        return None if known is None else known[1]

    def source_of_shared(self, value: Any) -> Read:
        """For a module, a class or a function, which is no trace's own even if no read gave it."""
        return self.source(value) or self.record.known.setdefault(id(value), (value, held(value)))[1]

    def read(self, source: Read, fetch: Callable[[], Any], may_vary: bool = False) -> Any:
        value = self.record.value(source, fetch)
        is_number = type(value) in (int, float, complex) or (
            isinstance(value, np.number) and type(value.item()) in (int, float, complex)
        )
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
        if source is None or kinds.is_fixed(value) or id(value) in self._pinned:
            return
        self._pinned.add(id(value))
        if type(value) is np.ndarray and not value.dtype.hasobject:
            if not self.record.is_snapshot:
                self.attribute(value, "shape")
                self.record.pin(source.through("{}.tobytes()"), value.tobytes())
        elif not kinds.is_ours(value) and (found := digest(value)) is not None:
            self.record.pin(source.through("digest({})"), found)
        else:
            # It holds a lock or a file, perhaps beside other things.
            self.identify(value)
            if isinstance(value, CONTAINERS) or kinds.parts_of(value):
                parts = value if isinstance(value, CONTAINERS) else self.attribute(value, "__dict__")
                for part in contents(self.opened(parts)):
                    self.pin(part)

    def _at(self, location: Location, source: Read, fetch: Callable[[], Any], may_vary: bool) -> Any:
        if location in self.writes.places:
            new = self.writes.places[location].new
            return new if may_vary and new is not ABSENT else fetch()
        self._read.add(location)
        self._consulted.add(location[0])
        return self.read(source, fetch, may_vary)

    def attribute(self, owner: Any, name: str, may_vary: bool = False) -> Any:
        """One that takes none of the user's code to get."""
        source, location = self.source_of_shared(owner), location_of(owner, name)
        read = source.attribute(name)
        if is_followed(type(owner).__getattribute__):
            read = Read("stored({}, {})", (source, name), read.label)
        try:
            return self._at(location, read, partial(stored, owner, name), may_vary)
        except AttributeError:
            self._at(location, source.through("lacks({}, {})", name), partial(lacks, owner, name), False)
            raise

    def member(self, holder: type, name: str) -> Any:
        """What a class's own body defines."""
        source = self.source_of_shared(holder).through("{}.__dict__[{}]", name)
        return self._at((id(holder), name), source, lambda: vars(holder)[name], False)

    def is_keyed(self, container: Any, key: Any) -> bool:
        """Whether this one item of a container from outside can be told from the others."""
        if self.source(container) is None or id(container) in self.writes.rearranged:
            return False
        if any(is_followed(getattr(type(container), name, None)) for name in ("__getitem__", "__contains__")):
            return False
        if isinstance(container, kinds.MAPPINGS):
            return is_atom(key) and not isinstance(key, slice)
        return (
            isinstance(container, list | tuple)
            and type(key) is int
            and -len(container) <= key < len(container)
        )

    def reads_singly(self, container: Any, key: Any) -> bool:
        return not self.record.is_snapshot and not self.is_opened(container) and self.is_keyed(container, key)

    def has(self, mapping: Any, key: Any) -> bool:
        source = self.source_of_shared(mapping).through("{1} in {0}", key)
        return bool(self._at((id(mapping), key), source, lambda: key in mapping, False))

    def item(self, container: Any, key: Any) -> Any:
        place = key % len(container) if isinstance(container, list) else key
        if place != key and id(container) in self.writes.before:
            self.opened(container)
        source = self.source_of_shared(container).item(key)
        return self._at((id(container), place), source, lambda: container[key], True)

    def length(self, container: Any) -> int:
        source = self.source(container)
        if source is None or id(container) in self.writes.before or self.record.is_snapshot:
            return len(self.opened(container))
        self._consulted.add(id(container))
        return int(self.read(source.through("len({})"), lambda: len(container)))

    def opened(self, container: Any) -> Any:
        """The container, with all its items checked. Under a snapshot it may be a copy with older ones."""
        source, key = self.source(container), id(container)
        if source is None or not isinstance(container, CONTAINERS):
            return container
        if key not in self._opened:
            self._opened[key] = container
            self._consulted.add(key)
            self.writes.show(container)
            before = self.writes.before
            items, whole = (
                before[key] if key in before else contents(container),
                source.through("contents({})"),
            )
            if self.record.value(whole.through("is_atom({})"), partial(is_atom, items)):
                found = self.read(whole, lambda: items)
            else:
                keys = items[: len(items) // 2] if isinstance(container, kinds.MAPPINGS) else ()
                count = self.read(whole.through("len({})"), lambda: len(items))
                found = [self._opened_item(container, whole, items, keys, number) for number in range(count)]
            if key not in before:
                self._opened[key] = kinds.with_contents(container, found)
            elif self.record.is_snapshot:
                # The function has written to the container itself, so no older copy can take its place.
                outline = [
                    each if is_atom(each) or isinstance(each, np.ndarray) else each is old
                    for each, old in zip_longest(items, found)
                ]
                self.record.pin(whole.through("digest({})"), digest(outline))
        return self._opened[key]

    def _opened_item(
        self, container: Any, whole: Read, items: tuple[Any, ...], keys: tuple[Any, ...], number: int
    ) -> Any:
        place = keys[number % len(keys)] if keys else number
        label = f"{whole.label}[{place!r}]" if is_atom(place) else whole.label
        read = Read("{}[{}]", (whole, number), label)
        if self.record.is_in_tree(whole) and number >= len(keys) and type(items[number]) in (int, float):
            return self._opened_number(container, place, read, items[number])
        item = self.read(read, lambda: items[number])
        opened = self.opened(item)
        return opened if self.record.is_snapshot else item

    def _opened_number(self, container: Any, place: Any, read: Read, value: Any) -> Any:
        """One that lies beside an argument's arrays may change in each call, as a time does."""
        if (id(container), place) in self.writes.places:
            return value
        is_mutable = type(container) in (dict, list) and self.is_keyed(container, place)
        found = self.read(read, lambda: value, may_vary=is_mutable or isinstance(container, tuple))
        if is_mutable and found is not value:
            self.writes.item(container, self.source_of_shared(container), place, found)
            # The function itself has changed nothing.
            self.writes.log.pop()
            self._shown_numbers[id(container), place] = found
        return found

    def hide_numbers(self) -> None:
        """Takes the stand-ins of opened numbers out of their containers again."""
        for location, number in self._shown_numbers.items():
            write = self.writes.places[location]
            if write.new is number and location[0] not in self.writes.rearranged:
                write.store(write.owner, write.key, write.old)
                del self.writes.places[location]

    def is_opened(self, container: Any) -> bool:
        return id(container) in self._opened

    def refuse_if_uncertain(self, container: Any) -> None:
        if id(container) in self.uncertain:
            with operating(f"a {type(container).__name__}"):
                raise AliasingError(
                    "whether it is one with another depends on a compiled loop or branch; change a copy of it"
                )

    def written(self, container: Any) -> Any:
        """What a write to it goes to: under a snapshot, what reads come from."""
        self.refuse_if_uncertain(container)
        return self.opened(container) if self.record.is_snapshot else container

    def will_change(self, container: Any) -> None:
        """For a change that is not to one known item."""
        self.refuse_if_uncertain(container)
        if (source := self.source(container)) is not None and isinstance(container, kinds.MUTABLE):
            self.writes.rearranging(container, source)

    def was_read(self, owner: Any, key: Any) -> bool:
        """Whether the trace depends on what the owner held at a key; for `ABSENT`, at any."""
        if key is ABSENT:
            return id(owner) in self._consulted
        if isinstance(owner, CONTAINERS):
            return (id(owner), key) in self._read or id(owner) in self._opened
        location = location_of(owner, key, True)
        is_inherited = any((id(each), key) in self._read for each in type(owner).__mro__)
        return location in self._read or location[0] in self._opened or is_inherited

    def take_back(self, owner: Any) -> None:
        """Undoes the writes to an object, which each call will make after its run."""
        self._deferred.add(type(owner))
        self.writes.take_back(owner)

    def finish(self) -> None:
        self.writes.finish(self.was_read)
        # A write to one object is not seen through another, as long as they are two.
        for kind in self._deferred | {type(each.owner) for each in self.writes.places.values()}:
            reads = [read for value, read in self.record.known.values() if type(value) is kind]
            if len(reads) > 1:
                identities = Read("len({{" + "id({}), " * len(reads) + "}})", tuple(reads))
                self._require(identities, "==", len(reads))
