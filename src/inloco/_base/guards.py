"""Questions about symbolic sizes.

What the bounds of the symbols cannot settle is answered from the example sizes of the call being
traced, and the answer is recorded. The resulting code serves every call that gives the same answers.

A *count* is a size that comes from data. A question about one has an answer only if that is the same for all
its values; otherwise it raises `DependsOnData`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, combinations, dropwhile, islice

from inloco._base.errors import UnsupportedError, private
from inloco._base.intervals import greater, interval
from inloco._base.symbolic import (
    CountedSize,
    Expression,
    Integer,
    Quotient,
    Shape,
    Step,
    Symbol,
    atoms,
    evaluate,
    is_nonnegative,
    linear_part,
    loop_variable,
    slope,
    substitute,
    symbols_of,
)

# The greatest size that is tried for an invented example.
_INVENTION_LIMIT = 1024


class ExamplesMustChange(Exception):
    """Invented example sizes broke an equality that better ones would meet."""

    def __init__(self, symbol: Symbol, value: int) -> None:
        self.symbol, self.value = symbol, value


@private
class DependsOnData(UnsupportedError):
    """What is asked would need the value of a count. A model then breaks its graph; a function cannot."""

    def __init__(self, reason: str = "it must know the size when compiling") -> None:
        super().__init__(
            f"a size here depends on data or on a compiled loop's index, and {reason}; keep the size fixed "
            "and blank elements with where(), use cond() for a condition, or do this step outside jit"
        )


@dataclass
class Guards:
    examples: dict[Symbol, int]
    # True when no arrays were given, and the examples are our own.
    invented: bool = False
    # The recorded answers to "is this at least 0?" and "is this 0?".
    signs: dict[Expression, bool] = field(default_factory=dict)
    zeros: dict[Expression, bool] = field(default_factory=dict)
    # Symbols that the recorded answers express through others.
    solved: dict[Symbol, Integer] = field(default_factory=dict)
    # Whether some sizes will never be known, as a Dask array's may not. Only what is needed may be asked.
    has_unknown_sizes: bool = False
    # Symbols that `prepare` was not given, and whose values are to follow from the others'.
    following: frozenset[Symbol] = frozenset()
    # Each count, with sizes that it never exceeds, which may have earlier counts. The first gives its upper
    # bound, which is also its example.
    counts: dict[Symbol, Shape] = field(default_factory=dict)
    # The counts that a loop's body sets in each step: its counter, and those that it reads from data.
    local_counts: frozenset[Symbol] = frozenset()

    @property
    def lasting_counts(self) -> list[Symbol]:
        """Those that have one value in a run, which it gives to its caller."""
        local = set(self.local_counts)
        for count, limits in self.counts.items():
            if any(symbols_of(each) & local for each in limits):
                local.add(count)
        return [each for each in self.counts if each not in local]

    def hold_for(self, bindings: Mapping[Symbol, int]) -> bool:
        try:
            return all(
                (evaluate(value, bindings) == 0) == answer for value, answer in self.zeros.items()
            ) and all((evaluate(value, bindings) >= 0) == answer for value, answer in self.signs.items())
        except ZeroDivisionError:
            # The divisor is a size that another guard requires to be positive.
            return False

    def extended(self, examples: dict[Symbol, int]) -> Guards:
        """Guards that start with no answers, for work that relies on these."""
        examples |= {each: evaluate(self.upper_bound(each), examples) for each in self.counts}
        return Guards(
            examples,
            self.invented,
            solved=dict(self.solved),
            counts=self.counts,
            local_counts=self.local_counts,
        )

    def upper_bound(self, value: Integer) -> Integer:
        """An expression without counts that is never less."""
        counts = symbols_of(value) & self.counts.keys()
        if not counts:
            return value
        bounds = {each: self.upper_bound(self.counts[each][0]) for each in counts}
        return substitute(interval(value, counts)[1], bounds)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[Guards] = ContextVar("guards")


def resolve(value: Integer) -> Integer:
    """`value` without the symbols that are known to equal something else."""
    if isinstance(value, int):
        return value
    solved = _active.get().solved
    # A decoder has hundreds that are solved, and a size only a few.
    known = {each: solved[each] for each in value.symbols if each in solved}
    return substitute(value, known) if known else value


def examples() -> Mapping[Symbol, int]:
    return _active.get().examples


def counts() -> dict[Symbol, Shape]:
    return _active.get().counts


def spell(shape: Sequence[Integer]) -> str:
    """A shape for a message: the caller's own numbers if there are any, else the sizes' names."""
    is_named = _active.get().invented
    return str(tuple(resolve(size) if is_named or has_counts(size) else example(size) for size in shape))


def example(value: Integer) -> int:
    """The value in the call being traced. It records nothing, so use it for messages and preferences."""
    return value if isinstance(value, int) else int(evaluate(value, _active.get().examples))


def is_at_most(left: Integer, right: Integer) -> bool:
    margin = resolve(right - left)
    if is_nonnegative(margin):
        return True
    if isinstance(margin, int) or is_nonnegative(-1 - margin):
        return False
    if has_counts(margin):
        if (answer := is_always_at_most(0, margin)) or is_always_at_most(margin, -1):
            return answer
        raise DependsOnData
    answer = _active.get().signs[margin] = example(margin) >= 0
    return answer


def has_counts(value: Integer) -> bool:
    return not isinstance(value, int) and not value.symbols.isdisjoint(_active.get().counts)


def is_always_at_most(left: Integer, right: Integer) -> bool:
    """`is_at_most`, but False unless it can be shown for all values of the counts."""
    guards, margin = _active.get(), resolve(right - left)
    count = next((each for each in reversed(guards.counts) if each in symbols_of(margin)), None)
    if count is None:
        return is_at_most(0, margin)
    rate = slope(margin, count)
    if rate is None and len(steps := {each for each in atoms(margin) if isinstance(each, Step)}) == 1:
        return all(is_always_at_most(0, substitute(margin, dict.fromkeys(steps, each))) for each in (0, 1))
    if rate is None and (undivided := _without_quotient(margin, count)) is not None:
        return is_always_at_most(0, undivided)
    if rate is not None and is_always_at_most(0, rate):
        return is_always_at_most(0, substitute(margin, {count: count.low or 0}))
    if rate is None or not is_always_at_most(rate, 0):
        return is_nonnegative(margin) or is_at_most(guards.upper_bound(-margin), 0)
    # A limit that cancels something tells more than one that is merely lower.
    limits = guards.counts[count]
    limit = next((each for each in limits if symbols_of(each) & symbols_of(margin)), limits[0])
    return is_always_at_most(0, substitute(margin, {count: limit}))


def _without_quotient(margin: Integer, count: Symbol) -> Integer | None:
    """A margin with the same sign, if this one adds or subtracts a quotient of the count by a number."""
    for atom in atoms(margin):
        if isinstance(atom, Quotient) and count in atom.symbols and isinstance(divisor := atom.parts[1], int):
            factor, rest = linear_part(margin, atom) or (0, 0)
            if factor in (1, -1):
                return divisor * rest + (atom.parts[0] if factor == 1 else divisor - 1 - atom.parts[0])
    return None


def new_count(name: str, low: int, *limits: Integer) -> Symbol:
    guards, count = _active.get(), CountedSize(name, low)
    guards.counts[count] = tuple(map(resolve, limits))
    guards.examples[count] = example(guards.upper_bound(count))
    return count


def new_counter(steps: Integer) -> Symbol:
    """The number of a loop's step, from 0."""
    counter = new_count(f"step {len(_active.get().counts)}", 0, steps - 1)
    make_local([counter])
    return counter


def counts_from(counter: Symbol) -> frozenset[Symbol]:
    """It and the later counts. Of those that a loop's body has, these may differ from step to step."""
    return frozenset(dropwhile(lambda each: each != counter, _active.get().counts))


def with_count(sizes: Mapping[Symbol, int], count: Symbol, value: int) -> dict[Symbol, int]:
    """`sizes` once a run has read the count. Each later one is the least of its limits until it is read."""
    counts = _active.get(Guards({})).counts
    value = min([max(value, count.low or 0), *(evaluate(each, sizes) for each in counts.get(count, ()))])
    later = dropwhile(lambda each: each != count, counts)
    return at_limits({**sizes, count: value}, {each: counts[each] for each in later if each != count})


def at_limits(sizes: Mapping[Symbol, int], counts: Mapping[Symbol, Shape]) -> dict[Symbol, int]:
    """`sizes`, and each of the `counts` in turn as the least of its limits, where those have values."""
    found = dict(sizes)
    for count, limits in counts.items():
        with suppress(KeyError, ZeroDivisionError):
            found[count] = min(evaluate(each, found) for each in limits)
    return found


def with_bounded_counts(value: Integer) -> Integer:
    """With a loop variable up to its first limit for each count. Proofs about that record no guard."""
    counts = _active.get().counts

    @cache
    def bounded(symbol: Symbol) -> Integer:
        low = symbol.low or 0
        if symbol in counts:
            return low + loop_variable(symbol.name, replaced(resolve(counts[symbol][0])) + 1 - low)
        return symbol if symbol.extent is None else loop_variable(symbol.name, replaced(symbol.extent))

    def replaced(size: Integer) -> Integer:
        return substitute(size, {each: bounded(each) for each in symbols_of(size)})

    return replaced(value)


def make_local(counts: Iterable[Symbol]) -> None:
    _active.get().local_counts |= frozenset(counts)


def least(left: Integer, right: Integer) -> Integer:
    """The lesser of two. Where data decides that, it is a count that the run works out."""
    try:
        return left if is_at_most(left, right) else right
    except DependsOnData:
        for one, other in ((left, right), (right, left)):
            if is_always_at_most(one, other):
                return one
        if not (is_always_at_most(0, left) and is_always_at_most(0, right)):
            raise
    if not is_at_most(*map(_active.get().upper_bound, (left, right))):
        left, right = right, left
    low = is_always_at_most(1, left) and is_always_at_most(1, right)
    return new_count(f"min({resolve(left)}, {resolve(right)})", int(low), left, right)


def within(value: Integer, size: Integer) -> Integer:
    """`value`, brought within 0 to `size`, whatever the counts."""
    if is_always_at_most(0, value):
        return least(value, size)
    if is_always_at_most(value, size):
        return size - least(size - value, size)
    return new_count(f"clip({resolve(value)}, {resolve(size)})", 0, size, greater(value, 0))


def is_less(left: Integer, right: Integer) -> bool:
    return is_at_most(left + 1, right)


def first_least(values: Sequence[Integer]) -> int:
    """Its place, for a choice that shows in a result's bits, and so cannot be left to the example."""
    least = min(range(len(values)), key=lambda at: example(values[at]))
    if not _active.get().has_unknown_sizes:
        for at, value in enumerate(values):
            is_at_most(values[least] + int(at < least), value)
    return least


def is_equal(left: Integer, right: Integer) -> bool:
    difference = resolve(left - right)
    if isinstance(difference, int):
        return difference == 0
    if is_nonnegative(difference - 1) or is_nonnegative(-1 - difference):
        return False
    if has_counts(difference):
        if is_always_at_most(1, difference) or is_always_at_most(difference, -1):
            return False
        raise DependsOnData
    guards, difference = _active.get(), _lowest_terms(difference)
    answer = guards.zeros[difference] = example(difference) == 0
    solution = _solve(difference) if answer else None
    if solution is not None:
        learned = dict([solution])
        guards.solved = {
            symbol: substitute(value, learned) for symbol, value in guards.solved.items()
        } | learned
    return answer


def must_equal(left: Integer, right: Integer) -> bool:
    """`is_equal`, for a caller that will fail on False: invented examples get another try first."""
    if is_equal(left, right):
        return True
    difference = resolve(left - right)
    if isinstance(difference, Expression) and _active.get().invented and not has_counts(difference):
        solution = _solve(difference := _lowest_terms(difference))
        if solution is not None and example(solution[1]) > 0:
            raise ExamplesMustChange(solution[0], example(solution[1]))
        if changes := list(_nearest_roots(difference)):
            raise ExamplesMustChange(*min(changes, key=lambda change: abs(change[1] - example(change[0]))))
    return False


def note_no_broadcast(*sizes: Integer) -> None:
    """For sizes that do not fit, and would if one were 1. One that is to follow another is never that 1."""
    guards = _active.get()
    if not guards.invented and all(guards.following.isdisjoint(symbols_of(size)) for size in sizes):
        for size in (each for each in sizes if not has_counts(each)):
            is_equal(size, 1)


def namesakes(size: Symbol, among: Iterable[Symbol]) -> list[Symbol]:
    """The sizes to which a model gives the name of this one."""
    return [each for each in among if each.name.rstrip("'") == size.name.rstrip("'")]


def as_first_namesake(size: Integer) -> Integer:
    """`size`, spelled as the first with its name if they are equal, so that like layers share kernels."""
    if isinstance(size := resolve(size), Symbol) and size in examples() and not has_counts(size):
        is_equal(namesakes(size, examples())[0], size)
    return resolve(size)


def equate_namesakes(left: Integer, right: Integer) -> None:
    """Asks whether the sizes in the two that a model gives one name are equal, as they nearly always are."""
    known = [each for each in examples() if each in symbols_of(left) | symbols_of(right)]
    for first, second in combinations(known, 2):
        if namesakes(first, [second]):
            is_equal(first, second)


def specialise(value: Integer) -> int:
    """The value as an int; the code will serve only calls that share it."""
    number = example(value)
    is_equal(value, number)
    return number


def _lowest_terms(difference: Expression) -> Expression:
    """One spelling for all the multiples of an equation, so that they make one guard."""
    leading = next(factor for monomial, factor in difference.terms.items() if monomial)
    lowest = (difference if leading > 0 else -difference) // math.gcd(*difference.terms.values())
    assert isinstance(lowest, Expression)
    return lowest


def _solve(difference: Expression) -> tuple[Symbol, Integer] | None:
    # The latest symbol goes, so that sizes keep the names of the first input that has them.
    solutions = [
        (symbol, symbol - difference * rate)
        for symbol in reversed(_active.get().examples)
        if (rate := slope(difference, symbol)) in (1, -1)
    ]
    # But a sum is better than a difference, whose sign would need guards.
    sums = (each for each in solutions if each[0].low is None or is_nonnegative(each[1] - each[0].low))
    return next(chain(sums, solutions), None)


def _nearest_roots(difference: Expression) -> Iterator[tuple[Symbol, int]]:
    """For each size, the least change that makes `difference` 0 and keeps the other answers."""
    guards = _active.get()
    met = {value: True for value, answer in guards.zeros.items() if answer}
    wanted = Guards({}, signs=guards.signs, zeros={difference: True, **met})
    for symbol, now in guards.examples.items():
        if symbol in difference.symbols and symbol.low is not None:
            nearest = sorted(range(1, _INVENTION_LIMIT + 1), key=lambda size: abs(size - now))
            roots = (size for size in nearest if wanted.hold_for({**guards.examples, symbol: size}))
            yield from ((symbol, size) for size in islice(roots, 1))
