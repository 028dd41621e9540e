"""What a profile needs to know of a plan, and an artifact does not keep."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from inloco._artifact.artifact import Artifact
from inloco._base.symbolic import Symbol, evaluate, product
from inloco._compiler.plan import Plan
from inloco._compiler.tally import Tally, tally
from inloco._schedule.stage import Stage

_plans: ContextVar[dict[Artifact, Plan] | None] = ContextVar("plans", default=None)


@contextmanager
def keeping_plans() -> Iterator[dict[Artifact, Plan]]:
    """Gathers the plan of each artifact that is assembled inside."""
    plans: dict[Artifact, Plan] = {}
    token = _plans.set(plans)
    try:
        yield plans
    finally:
        _plans.reset(token)


def keep(artifact: Artifact, plan: Plan) -> None:
    if (plans := _plans.get()) is not None:
        plans[artifact] = plan


class Piece(NamedTuple):
    """One kernel at the sizes of one call, or all those of a chain or an outer loop."""

    stages: tuple[Stage, ...]
    is_loop: bool
    # For each kernel, that of one turn, and the number of turns.
    tallies: list[tuple[Tally, int]]

    @property
    def operations(self) -> int:
        return sum(each.operations * turns for each, turns in self.tallies)

    @property
    def bytes(self) -> int:
        return sum(each.bytes * turns for each, turns in self.tallies)


def pieces_of(plan: Plan, sizes: Mapping[Symbol, int], array_bytes: Sequence[int]) -> list[Piece]:
    pieces = []
    for launches in plan.pieces():
        tallies = [each for number in launches if (each := _tally(plan, number, sizes, array_bytes))]
        stages = tuple(plan.reports[number].stage for number in launches)
        is_loop = any(launches.start in loop.launches for loop in plan.loops)
        pieces.append(Piece(stages, is_loop, tallies))
    return pieces


def _tally(
    plan: Plan, number: int, sizes: Mapping[Symbol, int], array_bytes: Sequence[int]
) -> tuple[Tally, int] | None:
    loops = [loop for loop in plan.loops if number in loop.launches]
    if any(loop.moving_states or loop.counter is not None for loop in loops):
        # Nothing counts its steps, or they differ in size.
        return None
    if loops:
        # The positions in a body are those of its cursors, whose memory has no stated end.
        array_bytes = [sys.maxsize] * len(loops[-1].cursors)
    turns = evaluate(product(loop.steps for loop in loops), sizes)
    links = (link for chain in plan.chains if number in chain.launches for link in chain.links)
    kept = {storage for link in links for storage in link.kept}
    return tally(plan.reports[number].stage, sizes, array_bytes, kept), turns
