"""Running a model as it is, and beside that as it would be in 16 bits, with a tally for each tensor."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from inloco._base.dtypes import FLOAT32, Array, DType, is_float
from inloco._base.errors import InlocoError
from inloco._check.meter import NOTHING, Difference, Meter, merged
from inloco._check.results import Statistics, Trouble
from inloco._check.stepping import Stepper, rounded_names
from inloco._check.steps import Steps
from inloco._models.blocks import Block, Node
from inloco._models.outline import Outline, values_of

# A node has lost accuracy if its own error is that of this many roundings.
_LOSS_ROUNDINGS = 16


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


def _union(sets: Iterable[frozenset[Tally]]) -> frozenset[Tally]:
    return frozenset().union(*sets)


class Survey(Stepper[Pair]):
    def __init__(self, outline: Outline, steps: Steps, meter: Meter, tolerance: float) -> None:
        super().__init__(outline)
        self._steps, self._meter = steps, meter
        self._loss = _LOSS_ROUNDINGS * meter.limits.roundoff
        self._noise = min(tolerance, self._loss)
        self._rounded_names = cache(lambda node: rounded_names(node, outline.roles(node)))
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        for entry in outline.entries:
            shared = next((self.tallies[key] for key in entry.keys if key in self.tallies), Tally())
            self.tallies |= {key: shared for key in entry.keys if key not in self.tallies}
        # Every node that has run.
        self.multiply_adds: Counter[Node] = Counter()
        # In the latest run: the nodes where the converted one went its own way, and the causes of that.
        self.diverged: set[Tally] = set()
        # The tensors that this run has rounded where they were read, and so has tallied.
        self._narrowed: set[str] = set()
        self._read: set[str] = set()
        self._constants = {
            name: self._source(name, values_of(values), True) for name, values in outline.constants.items()
        }

    def run(self, inputs: Sequence[Array]) -> list[Pair]:
        block = self.outline.block
        self.diverged, self._narrowed = set(), self._narrowed & self._constants.keys()
        given = [self._source(name, each, False) for name, each in zip(block.inputs, inputs, strict=True)]
        return self.walk(block, given, {})[: len(self.outline.outputs)]

    def walk(self, block: Block, inputs: Sequence[Pair], outer: Mapping[str, Pair]) -> list[Pair]:
        for name, pair in zip(block.inputs, inputs, strict=True):
            self.tallies[name].dtype = pair.exact.dtype
        return super().walk(block, inputs, outer)

    def finish(self) -> None:
        """A constant in a branch that was not taken is converted all the same."""
        if self._meter.dtype is not None:
            for name in self._constants.keys() - self._read:
                self._narrow(self._constants[name])

    def _source(self, name: str, array: Array, is_constant: bool) -> Pair:
        tally, statistics = self.tallies[name], self._observe(name, array)
        tally.causes.update({"nan": statistics.nan, "inf": 0 if is_constant else statistics.inf})
        return Pair(
            name, array, statistics, array, bool(statistics.nan or statistics.inf * (not is_constant))
        )

    def _observe(self, name: str, array: Array) -> Statistics:
        tally, statistics = self.tallies[name], self._meter.statistics(array)
        tally.dtype, tally.statistics = array.dtype, merged(tally.statistics, statistics)
        self._narrowed.discard(name)
        return statistics

    def constant(self, name: str) -> Pair:
        return self._constants[name]

    def array(self, value: Pair) -> Array:
        return value.exact

    def read(self, node: Node, value: Pair) -> Array:
        if not np.array_equal(value.exact, value.converted) and not is_float(value.exact.dtype):
            self._diverge(node, [value])
        return value.exact

    def _diverge(self, node: Node, operands: Iterable[Pair]) -> None:
        tally = self.tallies[next(filter(None, node.outputs))]
        tally.causes["divergence"] += 1
        self.diverged |= {tally} | _union(each.blame for each in operands)

    def moved(self, function: Callable[..., Array], values: Sequence[Pair]) -> Pair:
        exact = converted = function(*(each.exact for each in values))
        if any(each.converted is not each.exact for each in values):
            converted = function(*(each.converted for each in values))
        return Pair(
            "",
            exact,
            self._meter.statistics(exact),
            converted,
            any(each.is_tainted for each in values),
            all(each.is_rounded for each in values),
            any(each.is_broken for each in values),
            _union(each.blame for each in values),
            _union(each.lost for each in values),
        )

    def crossing(self, node: Node, values: Sequence[Pair]) -> list[Pair]:
        return list(values if self._meter.dtype is None else map(self._narrow, values))

    def given(self, node: Node, results: Mapping[str, Pair]) -> Mapping[str, Pair]:
        self.multiply_adds[node] += 0
        for name, pair in results.items():
            tally, statistics = self.tallies[name], self._observe(name, pair.exact)
            if pair.is_tainted:
                tally.carries.add("nan" if statistics.nan else "inf")
            if self._meter.dtype is not None:
                self._count_misfits(tally, pair)
                self._compare(tally, pair, [pair])
        return {name: replace(pair, name=name) for name, pair in results.items()}

    def compute(self, node: Node, operands: Mapping[str, Pair]) -> Mapping[str, Pair]:
        self._read.update(operands)
        exact = self._steps.run(node, {name: each.exact for name, each in operands.items()})
        if any(is_float(each.dtype) for each in exact.values()):
            arrays = [operands[name].exact if name else None for name in node.inputs]
            self.multiply_adds[node] += self.outline.multiply_adds(node, arrays, list(exact.values()))
        self.multiply_adds[node] += 0
        results = {name: Pair(name, each, self._observe(name, each), each) for name, each in exact.items()}
        if any(each.statistics.nan or each.statistics.inf for each in results.values()):
            results = {name: self._explained(node, operands, each) for name, each in results.items()}
        return results if self._meter.dtype is None else self._converted(node, operands, results)

    # The model as it is

    def _explained(self, node: Node, operands: Mapping[str, Pair], result: Pair) -> Pair:
        """Finds whose a NaN or Inf is, by running the node again without those of its operands."""

        def remaining(replacement: Callable[[Pair], Array]) -> Statistics:
            arrays = {
                name: replacement(each) if each.statistics.nan or each.statistics.inf else each.exact
                for name, each in operands.items()
            }
            if all(arrays[name] is each.exact for name, each in operands.items()):
                return result.statistics
            with suppress(InlocoError):
                return self._meter.statistics(self._steps.attempt(node, arrays)[result.name])
            return NOTHING

        tally, found, own = self.tallies[result.name], result.statistics, Counter[Trouble]()
        replaced = self._meter.replaced
        if found.nan:
            # A mask stays, for a node that multiplies it by 0 is to blame.
            rest = remaining(lambda each: replaced(each.exact, 1.0, 1.0 if each.is_tainted else None))
            own["nan"] = min(found.nan, rest.nan)
        if found.inf and not self.outline.fills(node):
            own["inf"] = min(found.inf, remaining(lambda each: replaced(each.exact, math.nan, math.nan)).inf)
        tally.causes += own
        is_passed_on = any(each.is_tainted for each in operands.values())
        if found.nan or (found.inf and is_passed_on):
            tally.carries.add("nan" if found.nan else "inf")
        return replace(result, is_tainted=bool(own.total() or found.nan or (found.inf and is_passed_on)))

    # The converted model

    def _count_misfits(self, tally: Tally, pair: Pair) -> tuple[int, int]:
        if pair.exact.dtype != FLOAT32:
            return 0, 0
        overflows = self._meter.overflows(pair.exact, pair.statistics)
        underflows = self._meter.underflows(pair.exact, pair.statistics)
        tally.overflows, tally.underflows = tally.overflows + overflows, tally.underflows + underflows
        return overflows, underflows

    def _is_faint(self, pair: Pair) -> bool:
        """Whether even its greatest value is too small to keep the type's precision."""
        return pair.exact.dtype == FLOAT32 and 0 < pair.statistics.peak < self._meter.limits.smallest_normal

    def _narrow(self, pair: Pair) -> Pair:
        """Rounds an input, a constant, or what a node has had to make in float32."""
        if pair.is_rounded or pair.exact.dtype != FLOAT32:
            return pair
        meter, tally, found = self._meter, self.tallies[pair.name], pair.statistics
        rounded = meter.rounded(pair.converted)
        if pair.name not in self._narrowed:
            self._narrowed.add(pair.name)
            overflows, underflows = self._count_misfits(tally, pair)
            error = meter.difference(pair.exact, rounded, found.peak).error
            if tally.error is None or pair.converted is pair.exact:
                tally.note(meter.statistics(rounded), error)
                tally.own_error = tally.error
            is_lost = self._is_faint(pair) and error > self._loss
            tally.causes.update({"overflow": overflows, "underflow": underflows, "loss": is_lost})
        is_broken = found.peak >= meter.limits.overflow
        is_blamed = is_broken or (self._is_faint(pair) and tally.causes["loss"])
        # A few tiny weights among many are behind no zero.
        is_flushed = 2 * tally.underflows * found.count >= (found.count - found.zeros) * _count(tally) > 0
        return replace(
            pair,
            converted=rounded,
            is_rounded=True,
            is_broken=pair.is_broken or is_broken,
            blame=pair.blame | {tally} if is_blamed else pair.blame,
            lost=pair.lost | {tally} if is_flushed else pair.lost,
        )

    def _converted(
        self, node: Node, operands: Mapping[str, Pair], results: Mapping[str, Pair]
    ) -> dict[str, Pair]:
        names, meter = self._rounded_names(node), self._meter
        operands = {name: self._narrow(each) if name in names else each for name, each in operands.items()}
        exact = {name: each.exact for name, each in results.items()}

        def on(arrays: Mapping[str, Array]) -> Mapping[str, Array] | None:
            if self.outline.draws(node) or all(arrays[name] is each.exact for name, each in operands.items()):
                made = exact
            else:
                try:
                    made = self._steps.attempt(node, arrays)
                except InlocoError:
                    return None
            if any(made[name].shape != each.shape for name, each in exact.items()):
                return None
            return {
                name: meter.rounded(each) if name in names and each.dtype == FLOAT32 else each
                for name, each in made.items()
            }

        sources = list(operands.values())
        sound = {name: self._sound(each) if name in names else each.exact for name, each in operands.items()}
        alone = on(sound)
        judged = {
            name: self._judged(each, alone[name] if alone else None, sources, name in names)
            for name, each in results.items()
        }
        # A tiny operand such as an epsilon may be wholly lost, and yet have no part in the result's error.
        faint = {
            name: each.converted for name, each in operands.items() if each.blame and self._is_faint(each)
        }
        if faint and alone and (without := on(sound | faint)):
            gaps = (
                meter.difference(alone[name], without[name], results[name].statistics.peak) for name in alone
            )
            if all(each.error <= self._loss for each in gaps):
                sources = [
                    replace(each, blame=frozenset()) if name in faint else each
                    for name, each in operands.items()
                ]
        alone = without = None
        sound.clear()
        made = on({name: each.converted for name, each in operands.items()})
        if made is None:
            # Going on from sound values keeps the two runs comparable.
            self._diverge(node, sources)
            made = on({name: each.exact for name, each in operands.items()}) or exact
        return {
            name: self._compare(
                self.tallies[name], replace(each, converted=made[name], is_rounded=name in names), sources
            )
            for name, each in judged.items()
        }

    def _sound(self, pair: Pair) -> Array:
        if pair.exact.dtype != FLOAT32:
            return pair.exact
        if pair.name in self._constants and not (pair.blame or pair.lost or self._is_faint(pair)):
            # This spares a large weight a second copy.
            return pair.converted
        return self._meter.sound(pair.exact)

    def _judged(self, result: Pair, alone: Array | None, operands: Sequence[Pair], is_rounded: bool) -> Pair:
        """`alone` is what the node gives on sound operands. The result blames the node if that is wrong."""
        meter, tally, found = self._meter, self.tallies[result.name], result.statistics
        floats = [each for each in operands if each.exact.dtype == FLOAT32]
        is_poisoned = any(each.statistics.peak >= meter.limits.overflow for each in floats)
        _, underflows = self._count_misfits(tally, result) if is_rounded else (0, 0)
        own = Counter[Trouble]()
        if alone is not None and (is_float(alone.dtype) or not is_poisoned):
            difference = meter.difference(result.exact, alone, found.peak)
            own["overflow"] = difference.inf + (0 if is_poisoned else difference.nan)
            error = difference.finite_error
            if self._is_faint(result) and any(map(self._is_faint, floats)):
                error = min(error, meter.limits.roundoff)
            own["loss"] = error > self._loss
            tally.own_error = max(tally.own_error or 0, math.inf if own["overflow"] else error)
        is_blamed = bool(own.total())
        if underflows:
            given = sum(
                meter.underflows(each.exact, each.statistics) / max(each.statistics.count, 1)
                for each in floats
            )
            own["underflow"] = underflows if underflows / found.count > given else 0
        tally.causes += own
        itself = frozenset([tally])
        return replace(
            result,
            blame=itself if is_blamed else frozenset(),
            lost=itself if own["underflow"] else frozenset(),
        )

    def _compare(self, tally: Tally, result: Pair, operands: Sequence[Pair]) -> Pair:
        """Tallies the converted tensor, and hands on the blame if it is wrong."""
        meter, found = self._meter, result.statistics
        difference = meter.difference(result.exact, result.converted, found.peak)
        if not difference.error and not is_float(result.exact.dtype):
            tally.note(found, 0.0)
            return replace(result, converted=result.exact, blame=frozenset())
        tally.note(meter.statistics(result.converted), difference.error)
        # An epsilon is there to keep zeros away, so its loss explains them best.
        guards = [each for each in operands if each.lost and self._is_faint(each)]
        blame, lost = (
            _union(each.blame for each in operands),
            _union(each.lost for each in guards or operands),
        )
        is_broken = bool(difference.inf or difference.nan)
        if is_broken and not any(each.is_broken for each in operands):
            blame = self._first_break(result, difference, blame, lost)
        if difference.error <= self._noise:
            blame = frozenset()
        if blame - {tally}:
            tally.carries.add("overflow" if any(each.causes["overflow"] for each in blame) else _kind(blame))
        if lost and not (result.exact.size and meter.flushed(result.exact, result.converted)):
            lost = frozenset()
        return replace(result, is_broken=is_broken, blame=blame | result.blame, lost=result.lost or lost)

    def _first_break(
        self, result: Pair, difference: Difference, blame: frozenset[Tally], lost: frozenset[Tally]
    ) -> frozenset[Tally]:
        """The causes of a NaN or Inf that is made from finite operands."""
        tally = self.tallies[result.name]
        if result.blame and tally.causes["overflow"]:
            return blame
        suspects = lost or blame
        for suspect in suspects:
            suspect.breaks = suspect.breaks or result.name
        if not suspects:
            # Small errors have added up, and pushed it over the edge.
            tally.causes["overflow"] += difference.inf + difference.nan
        return suspects | blame or frozenset([tally])


def _count(tally: Tally) -> int:
    return tally.statistics.count if tally.statistics else 0


def _kind(blame: Iterable[Tally]) -> Trouble:
    return "underflow" if any(each.causes["underflow"] for each in blame) else "loss"
