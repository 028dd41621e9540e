"""Which variable neighbouring threads should run along, so that their accesses coalesce."""

import math
from collections.abc import Sequence

from inloco._base.symbolic import Symbol, slope
from inloco._schedule.stage import Stage, Term, plain, typical, walk


def least_stride(roots: Sequence[Term], variable: Symbol) -> float:
    """Of the roots that are stores, else of the largest loads: those that depend on the most variables."""
    accesses = [each for each in plain(roots) if each.kind == "store"]
    if not accesses:
        loads = [each for each in walk(plain(roots)) if each.kind == "load"]
        accesses = [each for each in loads if len(each.free) == max(len(other.free) for other in loads)]
    rates = (slope(each.integers[0], variable) for each in accesses)
    return min((typical(rate) for rate in rates if rate is not None and rate != 0), default=math.inf)


def runs_along(roots: Sequence[Term], variable: Symbol, other: Symbol) -> bool:
    return least_stride(roots, variable) <= least_stride(roots, other)


def by_stride(stage: Stage) -> list[Symbol]:
    """The stage's variables, ending with the one that it stores along."""
    return sorted(stage.variables, key=lambda each: -least_stride(stage.stores, each))
