"""Choosing the nodes that stay in float32.

Independent roundings add their variances. So a group of nodes is weighed by a run in which it alone is
narrow, and only the heaviest group is ever divided: a few bad nodes among n cost some log n runs each.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from inloco._models.blocks import Node

# Past these numbers of runs, groups are taken or left whole.
_WEIGHINGS = 300
_PRUNINGS = 150


@dataclass(frozen=True)
class Outcome:
    # Once it is known to miss the target, the other input sets are not tried.
    error: float
    # The further nodes that had to stay in float32, each with the tensor that is too large for it.
    widened: Mapping[Node, str]


@dataclass(order=True)
class _Group:
    # The least comes first.
    rank: float
    start: int
    nodes: Sequence[Node] = field(compare=False)
    variance: float = field(compare=False)


class Search:
    """`measure` runs with these nodes in float32. `weigh` gives the variance with only these narrow."""

    def __init__(
        self,
        nodes: Sequence[Node],
        costs: Mapping[Node, float],
        measure: Callable[[Collection[Node], float], Outcome],
        weigh: Callable[[Collection[Node]], float],
    ) -> None:
        self._nodes, self._costs, self._measure, self._weigh = nodes, costs, measure, weigh
        self._groups = [_Group(0, 0, nodes, math.inf)] if nodes else []
        self._taken: list[_Group] = []
        self._weighings = 0

    def meet(self, target: float, suspects: Sequence[Node] = ()) -> tuple[set[Node], Outcome]:
        """Few nodes with which the error is within the target; or all, if it is not even then."""
        if suspects and (outcome := self._measure(suspects, target)).error <= target:
            return self._pruned([[each] for each in suspects], outcome, target)
        while True:
            outcome = self._measure(_members(each.nodes for each in self._taken), target)
            if outcome.error <= target:
                # Those that gain least for their cost are the first to be given up.
                return self._pruned(
                    [each.nodes for each in sorted(self._taken, reverse=True)], outcome, target
                )
            if not self._groups:
                return set(self._nodes), outcome
            # Another run is worth its time only once the variance has fallen by some of what it must.
            shortfall, gone = 1 - (target / outcome.error) ** 2, self._take()
            while self._groups and gone < shortfall / 4 * (gone + self._variance()) < math.inf:
                gone += self._take()

    def _variance(self) -> float:
        return sum(each.variance for each in self._groups)

    def _take(self) -> float:
        """Keeps the node that gains most for its cost, and gives its variance."""
        group = heapq.heappop(self._groups)
        while len(group.nodes) > 1 and self._weighings < _WEIGHINGS:
            half = len(group.nodes) // 2
            for start, nodes in ((group.start, group.nodes[:half]), (group.start + half, group.nodes[half:])):
                variance = self._weigh(nodes)
                # No member gains more for its cost than this.
                gain = variance / min(self._costs[each] for each in nodes)
                heapq.heappush(self._groups, _Group(-gain, start, nodes, variance))
                self._weighings += 1
            group = heapq.heappop(self._groups)
        self._taken.append(group)
        return group.variance

    def _pruned(
        self, groups: Sequence[Sequence[Node]], outcome: Outcome, target: float
    ) -> tuple[set[Node], Outcome]:
        """Gives up each group that the target can do without, or else such halves of it."""
        wide, pending = _members(groups), list(groups)
        for nodes, _ in zip(pending, range(_PRUNINGS), strict=False):
            without = self._measure(wide.difference(nodes), target)
            if without.error <= target and len(without.widened) < len(outcome.widened) + len(nodes):
                wide, outcome = wide.difference(nodes), without
            elif len(nodes) > 1:
                pending += [nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]]
        return wide, outcome


def _members(groups: Iterable[Sequence[Node]]) -> set[Node]:
    return {node for nodes in groups for node in nodes}
