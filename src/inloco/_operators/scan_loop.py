"""Repeating a traced step natively, for any number of steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from inloco._base import guards
from inloco._base.errors import ShapeError, private
from inloco._base.symbolic import Integer
from inloco._graph import build, nodes, scan_loop
from inloco._tracing.tensor import Tensor

# From the states and one entry of each sequence to the next states, then the values to stack.
Step = Callable[..., Sequence[Tensor]]


@private
class StateChanges(ShapeError):
    """A step gave a state another shape, which one plan cannot serve."""


def repeat(
    steps: Integer,
    step: Step,
    states: Sequence[Tensor],
    sequences: Sequence[tuple[Tensor, int]] = (),
    stacking: Sequence[int] = (),
    may_end_early: bool = False,
) -> list[Tensor]:
    """The last states, then the stacks. Sequences and stacks run along axis 0, in direction 1 or -1.

    If it `may_end_early`, the first state is as for a `WhileScan`, unless the step hands it on unchanged.
    """
    steps = guards.resolve(steps) if guards.is_less(0, steps) else 0
    if steps == 1:
        entries = [Tensor(build.reshape(each.node, each.sizes[1:])) for each, _ in sequences]
        results = step(*states, *entries)
        stacks = [Tensor(build.reshape(each.node, (1, *each.sizes))) for each in results[len(states) :]]
        return [*results[: len(states)], *stacks]
    inputs = [
        (scan_loop.placeholder(each.dtype, each.sizes[abs(way) :]), each.node, way)
        for each, way in (*((state, 0) for state in states), *sequences)
    ]
    results = step(*(Tensor(each[0]) for each in inputs))
    if steps == 0:
        stacks = [Tensor(nodes.Blank(each.dtype, (0, *each.sizes), ())) for each in results[len(states) :]]
        return [*states, *stacks]
    for old, new in zip(states, results, strict=False):
        assert old.dtype == new.dtype
        if old.ndim != new.ndim or not all(map(guards.is_equal, old.sizes, new.sizes)):
            raise StateChanges(
                f"a state of shape {guards.spell(old.sizes)} becomes {guards.spell(new.sizes)}"
            )
    # A state that a step hands on unchanged is only read, and need not be copied from step to step.
    steady = {at for at in range(len(states)) if results[at].node is inputs[at][0]}
    ways = [*[0] * len(states), *stacking]
    outputs = [(each.node, ways[at]) for at, each in enumerate(results) if at not in steady]
    inputs = [inputs[at] for at in sorted(range(len(inputs)), key=steady.__contains__)]
    kind = scan_loop.WhileScan if may_end_early and 0 not in steady else scan_loop.ScanLoop
    made = iter(scan_loop.repeat(steps, inputs, outputs, kind))
    return [Tensor(states[at].node if at in steady else next(made)) for at in range(len(results))]
