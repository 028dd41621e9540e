"""The loops and branches of a jitted function: a body that overwrites its states where they lie.

A step may write a single element of a large array, and a loop may have no steps. A branch is such a loop of
at most one step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from inloco._artifact.checks import UNKNOWN_LINE, Iteration
from inloco._base import guards
from inloco._base.dtypes import BOOL
from inloco._base.symbolic import Integer, Symbol
from inloco._graph import build, nodes
from inloco._graph.counts import live_effects
from inloco._graph.nodes import Node
from inloco._graph.origin import current_origin
from inloco._graph.scan_loop import body_of


@dataclass(frozen=True, eq=False, repr=False)
class InPlaceLoop(nodes.Loop):
    """Every step sees its operands whole. `LoopResult` gives the states afterwards."""

    # The count that holds the number of the step, from 0.
    counter: Symbol
    # The number of an operand, a single int64. The loop ends before a step that finds it 0.
    flag: int | None
    # How an error names the step; None for a branch.
    iteration: Iteration | None

    @property
    def overwritten(self) -> tuple[Node, ...]:
        return self.operands[: self.states]


@dataclass(frozen=True, eq=False, repr=False)
class LoopResult(nodes.Version):
    """State `which` of its operand, an `InPlaceLoop`, after the last step."""

    which: int

    @property
    def base(self) -> Node:
        return self.operands[0].operands[self.which]


class State(NamedTuple):
    # What a step was traced on.
    placeholder: Node
    first: Node
    # What the step leaves.
    next: Node


class LoopTracing:
    """Make one before a step is traced. All nodes from then on belong to the step."""

    def __init__(self, steps: Integer, effects: list[Node], start: Integer = 0, stride: Integer = 1) -> None:
        """`steps` may be 0 or less only through counts. `effects` are the trace's, which the step extends.

        An error names a step by the index `start + counter * stride`, and the loop by the origin at `finish`.
        """
        self._steps, self._effects, self._earlier = guards.resolve(steps), effects, len(effects)
        self._start = nodes.next_number()
        self.counter = guards.new_counter(steps)
        self._index = start + self.counter * stride

    def finish(self, states: Sequence[State], flag: Node | None = None) -> list[Node]:
        """The last value of each state. `flag` is a state's placeholder, or a node from before the loop."""
        effects, self._effects[self._earlier :] = self._effects[self._earlier :], []
        guards.make_local(each.symbol for each in effects if isinstance(each, nodes.Count))
        states = [each._replace(first=_filled(each.first)) for each in states]
        filled = [each for each in states if not build.is_empty(each.first.shape)]
        # A state that a step hands on unchanged is only read.
        moving = [each for each in filled if each.next is not each.placeholder]
        given = [*moving, *(each for each in filled if each not in moving)]
        may_fail = not all(isinstance(each, nodes.Count) for each in effects)
        if not moving and not may_fail:
            return [each.first for each in states]
        placeholders, outputs = [each.placeholder for each in given], [each.next for each in moving]
        effects = live_effects(outputs, effects)
        body, captured = body_of(placeholders, outputs, False, effects, self._start, flag)
        # The body has its own checks.
        origin = current_origin()
        origin = origin and replace(origin, forbidden=0)
        is_branch = flag is not None and self._steps == 1
        loop = InPlaceLoop(
            *(BOOL, (), (*(each.first for each in given), *captured), body, self._steps, len(moving)),
            self.counter,
            None if flag is None else [*placeholders, *captured].index(flag),
            None if is_branch else Iteration(origin.place if origin else UNKNOWN_LINE, self._index),
            origin=origin,
        )
        self._effects += [loop] * may_fail
        results = {
            each.placeholder: LoopResult(each.first.dtype, each.first.shape, (loop,), which, origin=origin)
            for which, each in enumerate(moving)
        }
        return [results.get(each.placeholder, each.first) for each in states]


def _filled(node: Node) -> Node:
    """No step may come to write it."""
    return build.full(node.shape, 0, node.dtype) if isinstance(node, nodes.Blank) else node
