"""Which memory a name may refer to, once a body has bound it to another array.

A loop carries the *values* of such names. That is Python's meaning unless one piece of memory is written
under one name and read under another. An exchange of buffers is followed exactly. Otherwise tensors that may
share memory become *rivals*: a write to one puts the other in doubt, and reading that is refused.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

from inloco._base import guards
from inloco._base.symbolic import Integer
from inloco._tracing.loops.body import Body
from inloco._tracing.loops.values import Kind
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor

# Pieces of memory, each with its owner if that is older than the body.
Memory = dict[Hashable, Tensor | None]


@dataclass(eq=False)
class Carried:
    """A number or an array under one name: before the loop, around a turn, and after the loop."""

    label: str
    kind: Kind
    # These two are None if no turn reads what the one before it left.
    first: Any = None
    start: Any = None
    end: Any = None
    last: Any = None


def memory_of(tensor: Tensor) -> Memory:
    return {id(each): each for each in (tensor.root, *tensor.root.rivals)}


def make_rivals(tensors: Sequence[Tensor], memories: Sequence[Memory]) -> None:
    """Each tensor may lie in its memory."""
    for tensor, memory in zip(tensors, memories, strict=True):
        for owner in memory.values():
            if owner is not None:
                tensor.rival(owner)
    for (one, memory), (other, others) in combinations(zip(tensors, memories, strict=True), 2):
        if one is not other and not memory.keys().isdisjoint(others):
            one.rival(other)


class Aliases:
    """For a closed body. It follows the names from turn to turn, until every pair has come round."""

    def __init__(self, body: Body, carried: Sequence[Carried]) -> None:
        self._body = body
        self._arrays = arrays = [each for each in carried if each.kind.form == "array"]
        self._by_start = {id(each.start): each for each in arrays if each.start is not None}
        self._turns = [{each: {} if each.first is None else memory_of(each.first) for each in arrays}]
        for turn in range(len(self._by_start) ** 2 + 1):
            self._turns.append({each: self._after(each.end, turn) for each in arrays})
        self._cycles = {each: cycle for each in self._by_start.values() if (cycle := self._cycle(each))}

    def _after(self, end: Tensor, turn: int) -> Memory:
        memory: Memory = {}
        for key, owner in memory_of(end).items():
            assert owner is not None
            if id(owner) in self._by_start:
                memory |= self._turns[turn][self._by_start[id(owner)]]
            else:
                memory |= {(key, turn): None} if self._body.contains(owner.body) else {key: owner}
        return memory

    def _cycle(self, carried: Carried) -> list[Carried] | None:
        """Entry k is the name whose first array this one has after k turns."""
        cycle = [carried]
        while (source := self._by_start.get(id(cycle[-1].end))) is not None and source not in cycle:
            cycle.append(source)
        return cycle if source is carried else None

    def conflict(self) -> Carried | None:
        """A name whose memory a turn may also use under another, and write."""
        body, read = self._body, self._by_start.values()
        for memories in self._turns:
            for each in read:
                is_written = body.writes(each.start)
                others = (memories[other] for other in read if other is not each)
                if is_written and any(not memories[each].keys().isdisjoint(other) for other in others):
                    return each
                owners = (
                    owner for owner in memories[each].values() if owner is not None and body.uses(owner)
                )
                if any(is_written or body.writes(owner) for owner in owners):
                    return each
        return None

    def spoiled(self) -> list[Tensor]:
        """The older tensors that get a write which the loop does not make."""
        written = [each for each in self._by_start.values() if self._body.writes(each.start)]
        return [
            owner
            for memories in self._turns
            for each in written
            for owner in memories[each].values()
            if owner is not None and each not in self._cycles
        ]

    def finish(self, turns: Tensor, steps: Integer | None, is_certain: bool) -> None:
        """With the last values in place. `steps` is the number of `turns`, if a guard could tell it."""
        for owner in self.spoiled():
            owner.doubt()
        for each, cycle in self._cycles.items():
            if any(self._body.writes(member.start) for member in cycle):
                value = each.last
                for count in range(1, len(cycle)):
                    value = OPERATORS["where"](turns % len(cycle) == count, cycle[-count].last, value)
                each.first.assign(value)
        exchanged = [] if steps is None else list(self._cycles)
        for each in exchanged:
            each.last.resolve = each.first.root.resolve = partial(self._resolve, steps)
        others = [each for each in self._arrays if each not in exchanged and each.last is not each.end]
        for memories in self._turns[is_certain:]:
            make_rivals([each.last for each in others], [memories[each] for each in others])

    def _resolve(self, steps: Any) -> None:
        """A guard on the number of turns tells which name has which buffer. It waits until that matters."""
        for each in self._cycles:
            each.last.resolve = each.first.root.resolve = None
        for each, cycle in self._cycles.items():
            each.last.become(cycle[guards.specialise(guards.resolve(steps) % len(cycle))].first)
