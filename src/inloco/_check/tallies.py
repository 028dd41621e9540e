"""What a survey keeps of a tensor: its values while it lives, and its tally over all runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from inloco._base.dtypes import Array, DType
from inloco._check.meter import merged
from inloco._check.results import Statistics, Trouble


@dataclass(eq=False)
class Tally:
    """What all runs have shown of one tensor."""

    dtype: DType | None = None
    statistics: Statistics | None = None
    converted: Statistics | None = None
    overflows: int = 0
    underflows: int = 0
    error: float | None = None
    own_error: float | None = None
    # What it does wrong by itself, and to how many elements; and what it only passes on.
    causes: Counter[Trouble] = field(default_factory=Counter)
    carries: set[Trouble] = field(default_factory=set)
    # The number of the input set on which each of its own troubles first showed.
    first_sets: dict[Trouble, int] = field(default_factory=dict)
    # The first tensor that its lost values turned into a NaN or Inf.
    breaks: str | None = None

    def note(self, converted: Statistics, error: float) -> None:
        self.converted, self.error = merged(self.converted, converted), max(self.error or 0, error)


@dataclass(frozen=True)
class Pair:
    """A tensor in both runs. The two always have one shape."""

    name: str
    exact: Array
    statistics: Statistics
    converted: Array
    # Whether its NaN or Inf come from a fault, and so are no mask.
    is_tainted: bool = False
    is_rounded: bool = False
    # Whether the conversion has given it a NaN or Inf.
    is_broken: bool = False
    # The causes behind its error, and the tensors whose underflow is behind its zeros.
    blame: frozenset[Tally] = frozenset()
    lost: frozenset[Tally] = frozenset()


def union(sets: Iterable[frozenset[Tally]]) -> frozenset[Tally]:
    return frozenset().union(*sets)
