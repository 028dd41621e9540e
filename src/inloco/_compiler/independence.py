"""Finding the in-place loops whose steps touch nothing that another step writes, so threads may share them.

Each written array must be cut into stretches of memory, one for each step, as it is by `out[i, j] = ...` in a
loop over `i`. Whether the stretches are long enough depends on strides, so the prologue decides that.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import dropwhile
from typing import NamedTuple

from inloco._base.guards import Guards
from inloco._base.intervals import greater, interval, lesser
from inloco._base.symbolic import (
    Integer,
    Symbol,
    evaluate,
    extent_of,
    is_counted,
    product,
    slope,
    substitute,
    terms_of,
    total,
    variables_of,
)
from inloco._compiler.parts import Cursor
from inloco._compiler.plan import Loop, Plan
from inloco._schedule.addresses import STATUS, WORKSPACE
from inloco._schedule.stage import Storage, Term, walk

# A nest keeps a temporary of up to this size to itself, in registers or on the stack.
PRIVATE_BYTES = 128
# Guesses at the steps of a loop that a condition ends, and of one whose bounds are data.
_WHILE_STEPS, _DATA_STEPS = 16, 256
# So great a bound on a count comes from its type, and says nothing of its value.
_LOOSE_BOUND = 1 << 30


class Sharing(NamedTuple):
    # The steps are independent if none of these is negative. They have no counts.
    margins: list[Integer]
    # An estimate of the operations of one step, likewise without counts.
    work: Integer


def beneath_cursors(storage: Storage) -> Storage:
    """The memory that in-place loops have handed down to their bodies."""
    return beneath_cursors(storage.odd) if isinstance(storage, Cursor) and not storage.moves else storage


def small_size(storage: Storage) -> int:
    """The bytes of a temporary that is small at all sizes; else 0."""
    size = beneath_cursors(storage).size
    return size if isinstance(size, int) and size <= PRIVATE_BYTES else 0


def sharing_of(plan: Plan, loop: Loop, guards: Guards, may_fail: bool) -> Sharing | None:
    """None if the steps may depend on each other, or do at the sizes of the present call.

    Unless it `may_fail`, so is a loop with checks.
    """
    assert loop.counter is not None
    inside = plan.loops_within(loop)
    arguments = {each for number in loop.launches for each in plan.launches[number].arguments}
    stages = [plan.reports[number].stage for number in loop.launches]
    if loop.condition or loop.steps == 1 or any(each.rotations for each in inside):
        return None
    # There is only one workspace, and other schedules touch more than their terms show.
    if WORKSPACE in arguments or any(each.opaque() for each in stages):
        return None
    accesses: dict[Hashable, list[Term]] = defaultdict(list)
    for each in walk(store for stage in stages for store in stage.stores):
        if each.kind in ("load", "store"):
            accesses[_array_of(each.detail)].append(each)
    outer, margins = set(map(_array_of, loop.cursors)), list[Integer]()
    for array, terms in accesses.items():
        is_private = array not in outer and small_size(terms[0].detail)
        if not is_private and any(each.kind == "store" for each in terms):
            if array not in outer or (STATUS in arguments and not (may_fail and _can_be_redone(terms))):
                return None
            margins += _margins(terms, loop.counter, guards)
    if not margins or any(evaluate(each, guards.examples) < 0 for each in margins):
        return None
    return Sharing(margins, total(_work_of(plan, number, inside[1:], guards) for number in loop.launches))


def _array_of(storage: Storage) -> Hashable:
    storage = beneath_cursors(storage)
    return storage if storage.position is None else storage.position


def _can_be_redone(accesses: Sequence[Term]) -> bool:
    """Whether the steps after one that fails leave no trace: neither the loop nor the caller reads them."""
    return all(each.kind == "store" and not beneath_cursors(each.detail).is_input for each in accesses)


def _margins(accesses: Sequence[Term], counter: Symbol, guards: Guards) -> Iterator[Integer]:
    """By how much each step's accesses to one array stay clear of the stores of the other steps."""
    rate, *others = {slope(each.integers[0], counter) for each in accesses}
    if others or rate is None or is_counted(rate) or variables_of([rate]):
        yield -1
        return
    # What all steps have in common, such as the place of an outer loop, would only widen the bounds.
    moving = {*dropwhile(lambda each: each != counter, guards.counts), *variables_of(accesses[0].integers)}
    common = total(
        product(atoms) * factor
        for atoms, factor in terms_of(accesses[0].integers[0]).items()
        if all(atom.symbols.isdisjoint(moving) for atom in atoms)
    )

    def stretch(access: Term) -> tuple[Integer, Integer]:
        offset = access.integers[0] - rate * counter - common
        return -_most(-offset, guards), _most(offset, guards) + access.dtype.itemsize

    stretches, distance = {each: stretch(each) for each in accesses}, greater(rate, -rate)
    for start, stop in dict.fromkeys(stretches[each] for each in accesses if each.kind == "store"):
        for other_start, other_stop in dict.fromkeys(stretches.values()):
            yield from (distance - (stop - other_start), distance - (other_stop - start))


def _most(offset: Integer, guards: Guards) -> Integer:
    variables = variables_of([offset])
    last = {each: extent_of(each) - 1 for each in variables}
    return guards.upper_bound(substitute(interval(offset, variables)[1], last))


def _work_of(plan: Plan, number: int, loops: Sequence[Loop], guards: Guards) -> Integer:
    work = guards.upper_bound(total(each.work for each in plan.launches[number].passes))
    return work * product(_likely_steps(each, guards) for each in loops if number in each.launches)


def _likely_steps(loop: Loop, guards: Guards) -> Integer:
    most = guards.upper_bound(loop.steps)
    if loop.condition:
        return lesser(most, _WHILE_STEPS)
    return _DATA_STEPS if is_counted(loop.steps) and evaluate(most, guards.examples) > _LOOSE_BOUND else most
