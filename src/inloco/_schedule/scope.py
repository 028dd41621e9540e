"""What is known at one point of a kernel that is being written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from inloco._base.symbolic import (
    Symbol,
)
from inloco._kernel.ir import Value
from inloco._schedule.stage import Term


@dataclass(frozen=True)
class Lanes:
    """The variable that is spread over the vector, from `first` on."""

    variable: Symbol
    first: Value
    count: int
    active: Value | None = None


@dataclass(frozen=True)
class Scope:
    """What has been computed at one point of the kernel."""

    known: frozenset[Symbol] = frozenset()
    lanes: Lanes | None = None
    values: dict[Any, Value] = field(default_factory=dict)

    def nested(self) -> Scope:
        return replace(self, values=dict(self.values))

    def having(self, variable: Symbol, value: Value) -> Scope:
        return Scope(self.known | {variable}, self.lanes, {**self.values, variable: value})

    def having_all(self, variables: Sequence[Symbol], values: Sequence[Value]) -> Scope:
        given = dict(zip(variables, values, strict=True))
        return Scope(self.known.union(given), self.lanes, {**self.values, **given})

    def spreading(self, lanes: Lanes) -> Scope:
        if lanes.count == 1:
            return self.having(lanes.variable, lanes.first)
        return Scope(self.known | {lanes.variable}, lanes, dict(self.values))

    def width(self, term: Term) -> int:
        if self.lanes is not None and self.lanes.variable in term.free:
            return self.lanes.count
        return max((self.values[variable].lanes for variable in term.free), default=1)
