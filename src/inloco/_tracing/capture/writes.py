"""A trace's writes to Python's state: taken back if it must be made again, and else repeated in each call."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from inloco._base.errors import ArgumentError
from inloco._tracing.capture import kinds
from inloco._tracing.capture.kinds import contents
from inloco._tracing.capture.reads import Read, stored
from inloco._tracing.capture.records import Record, examples_of

ABSENT = object()
# The identity of what holds a value, and its key. An attribute and the item of `__dict__` have the same.
Location = tuple[int, Hashable]


def location_of(owner: Any, name: str, is_written: bool = False) -> Location:
    own = kinds.own_attributes(owner)
    if not is_written and (own is None or name not in own):
        holder = kinds.holder_of((owner if isinstance(owner, type) else type(owner)).__mro__, name)
        if holder is not None and not hasattr(type(vars(holder)[name]), "__set__"):
            return id(holder), name
    return id(owner if own is None else own), name


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Passes over the user's `__setattr__`, which has had its turn."""
    kind: Any = next(each for each in type(owner).__mro__ if not kinds.is_followed(each.__setattr__))
    is_plain = kind is type(owner)
    if value is ABSENT:
        (delattr if is_plain else kind.__delattr__)(owner, name)
    else:
        (setattr if is_plain else kind.__setattr__)(owner, name, value)


def _set_item(container: Any, key: Any, value: Any) -> None:
    if value is ABSENT:
        container.pop(key, None)
    else:
        container[key] = value


class _Write(NamedTuple):
    owner: Any
    source: Read
    key: Any
    store: Callable[[Any, Any, Any], None]
    label: str
    old: Any
    new: Any


class Writes:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._undo: list[partial[Any]] = []
        self.places: dict[Location, _Write] = {}
        # Containers by identity, with what they held before the first write.
        self.before: dict[int, tuple[Any, ...]] = {}
        # Those that may have changed in more than some known items.
        self.rearranged: dict[int, tuple[Any, Read]] = {}
        # What each write went to, in order.
        self.log: list[str] = []
        self._saved: set[int] = set()
        self._shown: set[int] = set()
        self._appends: set[Callable[[], object]] = set()

    def undo(self, is_kept: Callable[[Any], bool] = lambda _: False) -> None:
        """`is_kept` says whether a list keeps what was appended to it."""
        while self._undo:
            step = self._undo.pop()
            if not (step in self._appends and is_kept(step.args[0])):
                step()

    def take_back(self, owner: Any) -> None:
        """Undoes and forgets the writes to one object."""
        for step in [each for each in reversed(self._undo) if each.args[0] is owner]:
            self._undo.remove(step)
            step()
        self.places = {place: each for place, each in self.places.items() if each.owner is not owner}
        self.rearranged.pop(id(owner), None)

    def only_appends(self, container: Any) -> bool:
        return id(container) not in self._saved and all(
            each.owner is not container for each in self.places.values()
        )

    def show(self, container: Any) -> None:
        """Has it hold the stand-ins of the numbers written to it, for code that goes through its items."""
        if id(container) in self._shown:
            return
        self._shown.add(id(container))
        for (holder, _), write in self.places.items():
            if holder == id(container) and write.new is not ABSENT:
                write.store(write.owner, write.key, write.new)

    def attribute(self, owner: Any, source: Read, name: str, value: Any) -> None:
        location, old = location_of(owner, name, True), ABSENT
        if location == location_of(owner, name):
            with suppress(AttributeError, ValueError):
                old = stored(owner, name)
        self._write(
            location, _Write(owner, source, name, set_attribute, source.attribute(name).label, old, value)
        )

    def item(self, container: Any, source: Read, key: Any, value: Any) -> None:
        self._remember(container)
        old = ABSENT if isinstance(container, dict) and key not in container else container[key]
        self._write(
            (id(container), key),
            _Write(container, source, key, _set_item, source.item(key).label, old, value),
        )

    def _write(self, location: Location, write: _Write) -> None:
        # Other threads may look, so they get a plain number.
        write.store(
            write.owner, write.key, write.new if location[0] in self._shown else examples_of(write.new)
        )
        self.log.append(write.label)
        self._undo.append(partial(write.store, write.owner, write.key, write.old))
        self.places[location] = write._replace(old=self.places.get(location, write).old)

    def _remember(self, container: Any) -> None:
        if id(container) not in self.before:
            self.before[id(container)] = contents(container)

    def rearranging(self, container: Any, source: Read) -> None:
        self.show(container)
        self._remember(container)
        self.rearranged[id(container)] = container, source
        self.log.append(source.label)
        if id(container) not in self._saved:
            self._saved.add(id(container))
            self._undo.append(partial(_restore, container, contents(container)))

    def appending(self, log: list[Any], source: Read, value: Any) -> None:
        """Other threads may be appending too, so only this item is ever taken back."""
        self._remember(log)
        self.rearranged[id(log)] = log, source
        self.log.append(source.label)
        self._undo.append(step := partial(_remove_last, log, value))
        self._appends.add(step)

    def finish(self, was_read: Callable[[Any, Any], bool]) -> None:
        """`was_read` says whether the trace depends on what an owner held at a key; for `ABSENT`, at any."""
        record = self._record
        for write in self.places.values():
            matters = was_read(write.owner, write.key)
            if write.new is write.old and (write.new is ABSENT or (matters and not kinds.is_atom(write.new))):
                continue
            if id(write.owner) in self.rearranged:
                continue
            if write.new is ABSENT or not record.repeat(
                write.store, write.owner, write.source, write.key, write.new
            ):
                self._left_behind([write.new], write.label, matters)
            if write.new is not ABSENT:
                write.store(write.owner, write.key, examples_of(write.new))
        for key, (container, source) in self.rearranged.items():
            if not kinds.are_identical(items := contents(container), self.before[key]):
                old = set(map(id, self.before[key]))
                self._left_behind(
                    [each for each in items if id(each) not in old], source.label, was_read(container, ABSENT)
                )

    def _left_behind(self, values: list[Any], label: str, matters: bool) -> None:
        """For a change that later calls cannot repeat."""
        traced = kinds.run_time_values_in(values)
        self._record.unfollow(traced)
        if matters and traced:
            raise ArgumentError(
                f"{label} is read, and then given a traced value, which the next call could not read; "
                "write into its array with [...] =, keep it in a Variable, or return it"
            )
        self._record.is_reusable &= not matters


def _restore(container: Any, items: tuple[Any, ...]) -> None:
    if not kinds.are_identical(contents(container), items):
        kinds.refill(container, items)


def _remove_last(log: list[Any], value: Any) -> None:
    for place in reversed(range(len(log))):
        if log[place] is value:
            del log[place]
            return
