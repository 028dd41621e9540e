"""A function that reads its surroundings as they once were, for `compile` and for Dask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from inloco._base.fingerprint import names_in
from inloco._tracing.capture import kinds
from inloco._tracing.capture.calling import Copies
from inloco._tracing.capture.forms import Form
from inloco._tracing.capture.outside import Outside
from inloco._tracing.capture.reads import FUNCTION, argument, lacks
from inloco._tracing.capture.records import Snapshot
from inloco._tracing.capture.watch import Watch
from inloco._tracing.capture.writes import ABSENT

_WRAPPERS = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    kinds.Wrapper: ("_function",),
}


@dataclass(frozen=True)
class Frozen:
    """It takes all the function's arguments but the `fixed` ones."""

    function: Any
    form: Form
    fixed: Mapping[str, Any]
    snapshot: Snapshot
    # The arguments that stand for NumPy's scalars.
    scalars: Sequence[str] = ()

    def __call__(self, *stand_ins: Any) -> Any:
        watch, given = Watch(self.snapshot), iter(stand_ins)
        values = self._fixed(outside := watch.outside)
        for name in self.form.names:
            if name not in values:
                values[name] = next(given)
                if name in self.scalars:
                    values[name] = values[name].as_scalar()
        try:
            return self.form.run(watch, self.function, [values[name] for name in self.form.names])
        finally:
            # They were made from old values. A log stays, unless the next trace would read it.
            outside.writes.undo(lambda log: not outside.was_read(log, ABSENT))
            self.snapshot.end_trace()

    def _fixed(self, outside: Outside) -> dict[str, Any]:
        return {
            name: outside.read(argument(number, name), partial(self.fixed.get, name))
            for number, name in enumerate(self.form.names)
            if name in self.fixed
        }

    def reach(self) -> None:
        """Takes in all that the code names, since other sizes may later lead down other branches."""
        outside = Outside(self.snapshot)
        outside.know(self.function, FUNCTION)
        copies, names = Copies(outside), {"__call__"}
        found = {id(each): each for each in (self.function, *self._fixed(outside).values())}
        count = 0
        while count < len(found) + len(names):
            count = len(found) + len(names)
            for value in list(found.values()):
                if kinds.is_followed(value) and not kinds.is_library(kinds.package_of(value)):
                    copy = copies.of(value)
                    names.update(own := set(names_in(value.__code__)))
                    parts = [
                        outside.item(value.__globals__, name)
                        for name in sorted(own & value.__globals__.keys())
                    ]
                    parts += [*(copy.__defaults__ or ()), *(copy.__kwdefaults__ or {}).values()]
                    parts += [_cell(outside, each) for each in value.__closure__ or ()]
                else:
                    parts = _parts(outside, value, names)
                found |= {id(each): each for each in parts if not kinds.is_atom(each)}
        self.snapshot.end_trace()

    def stored(self) -> dict[str, Any]:
        return self.snapshot.stored(self.function, list(map(self.fixed.get, self.form.names)))

    def _likeness(self) -> tuple[Any, ...]:
        return self.function, self.form, self.fixed, self.stored(), self.scalars


def _parts(outside: Outside, value: Any, names: set[str]) -> list[Any]:
    if isinstance(value, kinds.CONTAINERS):
        outside.opened(value)
        return list(kinds.contents(value))
    for kind, fields in _WRAPPERS.items():
        if isinstance(value, kind):
            return [outside.attribute(value, name) for name in fields]
    is_library = kinds.is_fixed(value) and kinds.is_library(kinds.package_of(value))
    if is_library or kinds.is_ours(value) or kinds.is_foreign_array(value) or outside.source(value) is None:
        return []
    classes = (value if isinstance(value, type) else type(value)).__mro__
    parts = []
    for name in sorted(names):
        holder = kinds.holder_of(classes, name)
        is_stored = name in (kinds.own_attributes(value) or ())
        if holder is not None and not kinds.is_library(holder.__module__):
            parts.append(member := outside.member(holder, name))
            # To get any other descriptor would run the user's code.
            is_stored |= isinstance(member, FunctionType | MemberDescriptorType) or not hasattr(
                member, "__get__"
            )
        if is_stored and not lacks(value, name):
            parts.append(outside.attribute(value, name))
    return parts


def _cell(outside: Outside, cell: CellType) -> Any:
    # It may be empty.
    with suppress(ValueError):
        return outside.attribute(cell, "cell_contents")
