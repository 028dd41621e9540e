"""A model's branches and loops, planned whole where their shapes allow it, even if data decides their course.

`NeedsValues` says that they do not. The model is then cut, or the loop is driven from Python.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from inloco._artifact.instructions import WORD_LIMIT
from inloco._base import guards
from inloco._base.dtypes import BOOL, INT64
from inloco._base.errors import InlocoError, ModelError
from inloco._base.guards import ExamplesMustChange
from inloco._base.symbolic import Integer, product, total
from inloco._dispatch.containers import Forms, TensorList, flattened, forms_of, rebuilt
from inloco._graph import build, nodes
from inloco._graph.nodes import made_after
from inloco._graph.scan_loop import ScanResult, with_bodies
from inloco._models.arguments import is_data, is_true, scalar
from inloco._models.blocks import Block, Iteration, Scope, Value, check_state_types, only_tensors
from inloco._models.counts import counted
from inloco._models.sequences import as_rows
from inloco._operators.control_flow import Case, cond
from inloco._operators.scan_loop import StateChanges, repeat
from inloco._tracing.operands import as_tensor, constant
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import NeedsInputs, NeedsValues, current_trace

# Stands for a missing trip count.
ENDLESS = WORD_LIMIT
# A loop that may end early gets room for the scan outputs of its whole trip count, which are copied once.
# Past this size, that would cost more than driving a few dozen iterations.
_STACKED_BYTES = 1 << 22
# The iterations of one call, for a loop with more than that. Python's share of each is then slight.
_STRETCH = 256
# The results of a branch pass through memory. Past this size a graph break costs less, since it lets
# them fuse with what follows.
_BRANCH_BYTES = 1 << 17
# Both sides of a branch get their memory beforehand. Past this size, only the one that is taken should.
_RESERVED_BYTES = 1 << 26


def branch(condition: Tensor, then_branch: Block, else_branch: Block, scope: Scope) -> Block | list[Value]:
    """The outputs, or the block in which the walk is to go on."""
    if is_data(flag := scalar(condition, "the condition")):
        with suppress(NeedsValues):
            return _either_block(as_tensor(flag, BOOL), then_branch, else_branch, scope)
    return then_branch if is_true(condition) else else_branch


def _either_block(flag: Tensor, if_true: Block, if_false: Block, scope: Scope) -> list[Value]:
    structures: list[Forms] = []

    def case(block: Block) -> list[Tensor]:
        results = scope.call(block, ())
        structures.append(forms_of(results))
        if structures[0] != structures[-1]:
            raise NeedsValues
        return flattened(results)

    tensors = _either(flag, partial(case, if_true), partial(case, if_false))
    return rebuilt(structures[0], tensors)


def _bytes_of(tensors: Sequence[Tensor]) -> Integer:
    return total(product(each.sizes) * each.dtype.itemsize for each in tensors)


def _either(flag: Tensor, if_true: Case, if_false: Case) -> list[Tensor]:
    """It traces what may never run. A fault in that is left for a call that does run it."""
    trace, start = current_trace(), nodes.next_number()
    equalities = sum(trace.guards.zeros.values())
    try:
        results = cond(flag, if_true, if_false)
    except ExamplesMustChange:
        raise NeedsInputs from None
    except InlocoError:
        raise NeedsValues from None
    # Invented sizes describe the outputs, so they must not be tied by what only one side needs.
    if trace.guards.invented and sum(trace.guards.zeros.values()) > equalities:
        raise NeedsInputs
    if trace.can_cut and not guards.is_at_most(_bytes_of(results), _BRANCH_BYTES):
        raise NeedsValues
    if trace.may_break:
        made = with_bodies(made_after(start, [each.node for each in results]))
        computed = (each for each in made if each.operands and not isinstance(each, nodes.View))
        sizes = dict.fromkeys(product(each.shape) * each.dtype.itemsize for each in computed)
        if not guards.is_at_most(total(sizes), _RESERVED_BYTES):
            raise NeedsValues
    return results


def goes_on(condition: Value) -> bool | None:
    """None if data decides it."""
    (condition,) = only_tensors([condition], "the condition that its body gives")
    if condition.dtype != BOOL or not guards.must_equal(product(condition.sizes), 1):
        raise ModelError("the condition that its body gives must be a single bool")
    known = current_trace().known(condition.node)
    return None if known is None else known[0] != 0


def loop_if(
    scope: Scope,
    iteration: Iteration,
    count: Tensor | None,
    condition: Tensor | None,
    states: Sequence[Tensor],
) -> list[Tensor]:
    """The last states of a Loop for which data decides whether it has any iterations."""
    count = count if count is None else scalar(count, "the trip count")
    starts = constant(np.array(True)) if count is None else count > 0
    if condition is not None:
        starts = starts & as_tensor(scalar(condition, "the condition"), BOOL)
    return _either(starts, lambda: loop(scope, iteration, ENDLESS, states, count)[0], lambda: states)


def loop(
    scope: Scope,
    iteration: Iteration,
    steps: Integer,
    states: Sequence[Tensor],
    count: Tensor | None = None,
    may_end_early: bool = True,
    start: Tensor | None = None,
) -> tuple[list[Tensor], Tensor | None, Tensor]:
    """The outputs of a Loop with at least one iteration, no more than `steps`, and none from `count` on.

    Then its last counter, if they need to be `trimmed`; and an integer that says whether it would go on.
    """
    true, ends_early = constant(np.ones(iteration.condition_shape, BOOL)), False

    def step(always: Tensor, number: Tensor, *old: Tensor) -> list[Tensor]:
        nonlocal ends_early
        given = rebuilt(iteration.forms, old)
        condition, *values = scope.call(iteration.body, [number, true, *given])
        check_state_types(given, values)
        if forms_of(values[: len(given)]) != iteration.forms:
            raise NeedsValues
        results = [*flattened(values[: len(given)]), *_rows(values[len(given) :], iteration)]
        (going,) = only_tensors([condition], "the condition that its body gives")
        number = number + 1
        tests = [] if iteration.ignores_condition or goes_on(going) else [going]
        tests += [] if count is None else [number < count]
        if not tests:
            return [always, number, *results]
        ends_early = True
        # Even an empty stack cannot have any number of rows.
        row = _bytes_of(results[len(old) :]) + len(iteration.stacks)
        if not (may_end_early and guards.is_at_most(row * steps, _STACKED_BYTES)):
            raise NeedsValues
        again = scalar(tests[0], "the condition") & scalar(tests[-1], "the condition")
        return [as_tensor(again, INT64), number, *results]

    start = constant(np.zeros(iteration.counter_shape, INT64)) if start is None else start
    first = [constant(np.ones((), INT64)), start, *states]
    try:
        going, done, *results = repeat(
            steps, step, first, (), [1] * len(iteration.stacks), may_end_early=True
        )
    except StateChanges:
        raise NeedsValues from None
    return results, done if ends_early and iteration.stacks else None, going


def _rows(results: Sequence[Value], iteration: Iteration) -> list[Tensor]:
    """What one iteration adds to each stack. The elements of a gathered sequence lie along a first axis."""
    rows = []
    for sequence in results[: iteration.gathered]:
        assert isinstance(sequence, TensorList)
        if (found := as_rows(sequence) if sequence.parts else Tensor(nodes.Blank(BOOL, (0,), ()))) is None:
            raise NeedsValues
        rows.append(found)
    return rows + only_tensors(results[len(rows) : len(iteration.stacks)], "a scan output")


def stretch(
    scope: Scope, iteration: Iteration, start: Tensor, count: Tensor, *states: Tensor
) -> list[Tensor]:
    """Some iterations of a Loop from number `start` on: whether it goes on, then its outputs for those.

    It gives nothing if they cannot be planned together.
    """
    try:
        results, done, going = loop(scope, iteration, _STRETCH, states, count, start=start)
    except NeedsValues:
        return []
    assert done is not None
    current_trace().may_count = True
    return [going, *trimmed(results, len(states), done - start)]


def trimmed(results: Sequence[Tensor], states: int, done: Tensor) -> list[Tensor]:
    """The outputs of a loop that may have ended early."""
    results = [Tensor(current_trace().carried(each.node)) for each in results]
    length = counted(done.node, results[-1].sizes[0], low=1)
    # Every index must be known to lie inside its operand.
    guards.is_at_most(length, results[-1].sizes[0])
    return [*results[:states], *(_first_rows(each.node, length) for each in results[states:])]


def _first_rows(stack: nodes.Node, length: Integer) -> Tensor:
    """They are taken before the stack's copy, which would also move all that no iteration has reached."""
    if stack.operands and isinstance(stack.operands[0], ScanResult):
        return Tensor(build.apply("copy", _first_rows(stack.operands[0], length).node))
    return Tensor(build.view(stack, (length, *stack.shape[1:]), nodes.axes(len(stack.shape))))
