"""What the compiler asks about a primitive that stays whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from inloco._base.symbolic import Symbol
from inloco._base.target import Machine
from inloco._compiler.groups import Access, Expansion
from inloco._schedule.stage import Term, term


def over_box(value: Term, _: Sequence[Term], bound: Sequence[Symbol]) -> Term:
    return term("reduce", value.dtype, [value], "maximum", bound=bound) if bound else value


@dataclass(frozen=True)
class Rule:
    # The reads that one element of the node needs.
    expand: Callable[[Any, Access], Expansion]
    # That element, from the terms for those reads.
    lower: Callable[[Any, Access, Expansion, Sequence[Term], Machine], Term]
    # The maximum of a term over all those reads, given their terms and variables. Only checks use it.
    greatest: Callable[[Term, Sequence[Term], Sequence[Symbol]], Term] = over_box
    # Whether its kernel runs the tests of its operands, so that no test of the result need stand in.
    tests_operands: bool = False
    # The operands that a NaN or Inf in the result may have been passed on from.
    judged: slice = field(default_factory=lambda: slice(None))
    # Before `greatest`: the term with only those variables that run freely, and these.
    tied: Callable[[Any, Access, Term, Sequence[Symbol]], tuple[Term, Sequence[Symbol]]] | None = None
