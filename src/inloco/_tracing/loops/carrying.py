"""The names that a body binds anew: a fixed point for their types, and their values after the loop."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT64, INT64
from inloco._base.errors import AliasingError, ArgumentError
from inloco._base.symbolic import Integer, substitute
from inloco._graph import build, nodes
from inloco._graph.in_place_loop import State
from inloco._graph.nodes import Node
from inloco._graph.origin import Origin, originating_from
from inloco._tracing.capture import kinds
from inloco._tracing.capture.lost import Lost
from inloco._tracing.capture.reachable import Place, Reachable
from inloco._tracing.counts import fail_if
from inloco._tracing.loops import values
from inloco._tracing.loops.aliases import Aliases, Carried
from inloco._tracing.loops.body import Body
from inloco._tracing.loops.values import Kind, Path, kind_of
from inloco._tracing.number import Number, size_number
from inloco._tracing.tensor import Tensor


class Verdict(enum.Enum):
    DONE = enum.auto()
    # The body must be traced again, with more placeholders or wider ones.
    AGAIN = enum.auto()
    # The first turn differs from the later ones, and must be traced apart.
    PEEL = enum.auto()


@dataclass(eq=False)
class Slot:
    """A place that the body may change. `is_read` if a turn may see what the one before it left there."""

    place: Place
    is_read: bool = True
    is_used_later: bool = True
    # The parts of its value that differ from turn to turn.
    varying: dict[Path, Kind] = field(default_factory=dict)
    # Set if it cannot be carried. That is refused only where it is then used.
    lost: Lost | None = None

    def __post_init__(self) -> None:
        self.first = self.start = self.end = self.place.get()
        self.carried: dict[Path, Carried] = {}

    def expect_change(self) -> Slot:
        """Its numbers get placeholders at once, so that the first turn's values decide nothing."""
        for path, leaf in values.leaves(self.first, lambda each: not isinstance(each, tuple)):
            if (kind := kind_of(leaf)) and kind.form != "array":
                self.varying[path] = kind
        return self


class Carrying:
    """Call `begin`, run the body, and call `review`, until the verdict is not `AGAIN`.

    It `is_certain` if there is at least one turn. `peels` counts those that were traced apart already.
    """

    def __init__(
        self, origin: Origin, slots: Sequence[Slot], reachable: Reachable, is_certain: bool, peels: int | None
    ) -> None:
        self._origin, self._reachable, self._is_certain = origin, reachable, is_certain
        self._may_peel = is_certain and peels is not None and peels < 2
        self._is_first = peels == 0
        # A branch has no next turn.
        self._is_branch = peels is None
        self.slots = list(slots)

    def begin(self, steps: Integer, start: Integer = 0, stride: Integer = 1) -> Body:
        for slot in self.slots:
            slot.carried = {
                path: Carried(slot.place.label, kind, values.operand_of(values.part_at(slot.first, path)))
                for path, kind in slot.varying.items()
            }
        for each in self._carried():
            if isinstance(each.first, Tensor):
                each.first = each.first.identified()
        self._body = body = Body(self._origin, steps, start, stride)
        body.is_certain = self._is_certain and not self._is_branch
        self._placeholders = {
            each: body.placeholder(each.kind.dtype, each.kind.shape) for each in self._carried()
        }
        for each, placeholder in self._placeholders.items():
            each.start = each.kind.stand_in(placeholder)
        for slot in self.slots:
            starts = {path: each.start for path, each in slot.carried.items()}
            slot.start = slot.lost or values.replaced(slot.first, starts)
            slot.place.set(slot.start)
        self._made = self._reachable.beside({each.place.label: each.start for each in self.slots})
        self._reachable.begin()
        return body

    def _carried(self) -> list[Carried]:
        return list(dict.fromkeys(each for slot in self.slots for each in slot.carried.values()))

    def review(self) -> Verdict:
        body = self._body
        body.check_is_innermost()
        with originating_from(self._origin):
            self._made.refuse_changes()
            known = {slot.place.key for slot in self.slots}
            for place, first in self._reachable.changes():
                if place.key not in known:
                    self.slots.append(slot := Slot(place, not self._is_branch))
                    slot.first = slot.start = first
        # The names that are bound to one new array share its state.
        self._exports: dict[int, Carried] = {}
        verdicts = {self._reviewed(slot) for slot in self.slots}
        verdict = max(verdicts | {Verdict.DONE}, key=lambda each: each.value)
        with originating_from(self._origin):
            self._nexts = {each: _next_of(each) for each in self._carried() if verdict is Verdict.DONE}
        body.close(list(self._nexts.values()))
        verdict = self._aliases_reviewed() if verdict is Verdict.DONE else verdict
        if verdict is not Verdict.DONE:
            body.discard()
            for slot in self.slots:
                slot.place.set(slot.first)
        return verdict

    def _reviewed(self, slot: Slot) -> Verdict:
        slot.end = slot.place.get()
        if slot.end is slot.start and not slot.varying:
            return Verdict.DONE
        if not (slot.is_read or slot.is_used_later):
            slot.end = self._lost(slot, "is bound in its body, and not kept")
        elif isinstance(slot.start, Lost) or (self._is_certain and not slot.is_read):
            self._export(slot)
        elif isinstance(slot.end, Lost):
            slot.lost, slot.varying = slot.end, {}
            return Verdict.AGAIN
        else:
            return self._merged(slot)
        return Verdict.DONE

    def _lost(self, slot: Slot, reason: str) -> Lost:
        return Lost(f"{self._origin}: {slot.place.label} {reason}")

    def _export(self, slot: Slot) -> None:
        """For a value that only the last turn decides."""
        body, kept = self._body, {}
        if not self._is_certain:
            reason = "has no value if there are no turns; give it one before the loop"
            slot.end = slot.lost or self._lost(slot, reason)
            return
        for path, leaf in values.leaves(slot.end, self._reachable.is_shared):
            if isinstance(leaf, Number) and leaf.varies and leaf.symbolic is not None:
                last = substitute(leaf.symbolic, {body.counter: body.steps - 1})
                if not body.has_own_counts([last]):
                    kept[path] = size_number(last)
                    continue
            if self._outlives_body(leaf):
                continue
            kind = kind_of(leaf)
            if kind is None or body.has_own_counts(kind.shape):
                what = "has a shape that varies" if kind else f"is {values.described(leaf)} made in the body"
                slot.end, slot.carried = self._lost(slot, f"{what}, and cannot be used after it"), {}
                return
            slot.carried[path] = self._exports.setdefault(id(leaf), Carried(slot.place.label, kind, end=leaf))
        slot.end = values.replaced(slot.end, kept)

    def _outlives_body(self, value: Any) -> bool:
        if isinstance(value, Tensor | Number):
            return not (value.varies if isinstance(value, Number) else self._body.has_made(value))
        is_plain = kinds.is_atom(value) or kinds.is_fixed(value) or kinds.is_array(value)
        return is_plain or self._reachable.is_shared(value)

    def _merged(self, slot: Slot) -> Verdict:
        verdict = Verdict.DONE
        for path, start, end in values.differences(slot.start, slot.end, self._reachable.is_shared):
            old, new = kind_of(start), kind_of(end)
            joined = old and new and old.joined(new)
            if old and new and joined and path not in slot.varying:
                # A real number may have become a complex one, which is carried by its parts.
                slot.varying.pop(path[:-1], None)
                slot.varying[path], verdict = old, Verdict.AGAIN
                continue
            if self._may_peel and not (old and new and (old.matches(new) or _is_promotable(start, new))):
                return Verdict.PEEL
            if not joined:
                change = f"is {values.described(start)} before a turn, and {values.described(end)} after it"
                remedy = "what a compiled loop carries must be numbers and arrays of one type and shape"
                slot.lost, slot.varying = self._lost(slot, f"{change}; {remedy}"), {}
                return Verdict.AGAIN
            # These would reach a turn in another type than Python's.
            promoted = [end]
            if isinstance(start, Number) and not _is_promotable(start, joined):
                promoted.append(values.part_at(slot.first, path))
            if misfit := joined.misfit(slot.place.label, *promoted):
                slot.lost, slot.varying = Lost(f"{self._origin}: {misfit}"), {}
                return Verdict.AGAIN
            if not joined.matches(slot.varying[path]):
                slot.varying[path], verdict = joined, Verdict.AGAIN
        for path, each in slot.carried.items() if verdict is Verdict.DONE else ():
            each.end = values.operand_of(values.part_at(slot.end, path))
        return verdict

    def _aliases_reviewed(self) -> Verdict:
        self._aliases = aliases = Aliases(self._body, self._carried())
        conflict = aliases.conflict()
        if self._may_peel and self._is_first and (conflict or aliases.spoiled()):
            return Verdict.PEEL
        if conflict:
            with originating_from(self._origin):
                raise AliasingError(
                    f"{conflict.label} is bound anew in each turn, to memory that the body also uses under "
                    "another name, and writes; bind it to a copy(), or write into it with [...] ="
                )
        return Verdict.DONE

    def finish(self, flag: Slot | Node | None = None) -> None:
        """Makes the loop, and binds the names to its results. A `flag` that is 0 ends it before a turn."""
        body, carried = self._body, self._carried()
        with originating_from(self._origin):
            states = list(map(self._state, carried))
            if isinstance(flag, Slot):
                zero, following = build.full((), 0, INT64), build.formula((), body.counter + 1)
                counting = State(body.placeholder(INT64, ()), zero, following)
                *lasts, turns = body.finish([*states, counting], self._placeholders[flag.carried[()]])
            else:
                lasts, turns = body.finish(states, flag), build.formula((), body.steps)
            if not self._is_certain:
                self._refuse_misfits(Tensor(turns))
            starts, made = {id(each.start) for each in carried}, dict[int, Any]()
            for each, last in zip(carried, lasts, strict=True):
                each.last = self._last(each, last)
                if self._is_certain and each.kind.form == "array" and id(each.end) not in starts:
                    # The last turn has bound these names to one array.
                    each.last = made.setdefault(id(each.end), each.last)
                if isinstance(each.first, Tensor):
                    each.first.note_read()
            is_guardable = flag is None and not guards.has_counts(body.steps)
            self._aliases.finish(Tensor(turns), body.steps if is_guardable else None, self._is_certain)
        for slot in self.slots:
            value = values.replaced(slot.end, {path: each.last for path, each in slot.carried.items()})
            slot.place.set(value)
            for path, container in values.containers(value, () if self._is_certain else slot.carried).items():
                self._reachable.confuse(container, values.part_at(slot.first, path))

    def _refuse_misfits(self, turns: Tensor) -> None:
        """Without turns, a Python number would stay one."""
        for each in (each for slot in self.slots if slot.is_used_later for each in slot.carried.values()):
            if misfit := each.kind.misfit(each.label, each.first):
                fail_if((turns <= 0).node, misfit, ArgumentError)

    def _last(self, carried: Carried, node: Node) -> Any:
        end, kind = carried.end, carried.kind
        if end is carried.start and kind.form != "array":
            return carried.first
        is_older = isinstance(end, Tensor) and not self._body.has_made(end)
        return end if is_older and self._is_certain and kind == kind_of(end) else kind.stand_in(node)

    def _state(self, carried: Carried) -> State:
        kind, following = carried.kind, self._nexts[carried]
        if carried.start is None:
            blank = nodes.Blank(kind.dtype, kind.shape, ())
            return State(self._body.placeholder(kind.dtype, kind.shape), blank, following)
        return State(self._placeholders[carried], kind.node_of(carried.first), following)


def _next_of(carried: Carried) -> Node:
    if isinstance(carried.end, Tensor):
        carried.end = carried.end.identified()
    return carried.kind.node_of(carried.end)


def _is_promotable(start: Any, kind: Kind) -> bool:
    """Whether a Python number was used only in that kind, so that it may as well start in it."""
    if not isinstance(start, Number) or kind.form == "array":
        return False
    own = kind_of(start)
    if own is None or own.joined(kind) != kind:
        return False
    is_float = kind == Kind("number", FLOAT64)
    return all(each == kind.dtype or (is_float and dtypes.is_float(each)) for each in start.types)
