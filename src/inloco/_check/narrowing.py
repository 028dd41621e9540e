"""The 16-bit half of a survey: rounding each node, and telling who is to blame for what goes wrong."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from inloco._base.dtypes import FLOAT32, Array, is_float
from inloco._base.errors import InlocoError
from inloco._check.meter import Difference, Meter
from inloco._check.results import Trouble
from inloco._check.stepping import rounded_names
from inloco._check.steps import Steps
from inloco._check.tallies import Pair, Tally, union
from inloco._models.blocks import Node
from inloco._models.outline import Outline

# A node has lost accuracy if its own error is that of this many roundings.
_LOSS_ROUNDINGS = 16


class Narrowing:
    def __init__(
        self, outline: Outline, steps: Steps, meter: Meter, tallies: Mapping[str, Tally], tolerance: float
    ) -> None:
        self._outline, self._steps, self._meter, self._tallies = outline, steps, meter, tallies
        self._loss = _LOSS_ROUNDINGS * meter.limits.roundoff
        self._noise = min(tolerance, self._loss)
        self._rounded_names = cache(lambda node: rounded_names(node, outline.roles(node)))
        # In the latest run: the nodes where the converted one went its own way, and the causes of that.
        self.diverged: set[Tally] = set()
        # The tensors that this run has rounded where they were read, and so has tallied.
        self._narrowed: set[str] = set()

    def start_run(self) -> None:
        self.diverged, self._narrowed = set(), self._narrowed & self._outline.constants.keys()

    def renew(self, name: str) -> None:
        """The tensor has new values, which are yet to be tallied."""
        self._narrowed.discard(name)

    def diverge(self, node: Node, operands: Iterable[Pair]) -> None:
        tally = self._tallies[next(filter(None, node.outputs))]
        tally.causes["divergence"] += 1
        self.diverged |= {tally} | union(each.blame for each in operands)

    def count_misfits(self, tally: Tally, pair: Pair) -> tuple[int, int]:
        if pair.exact.dtype != FLOAT32:
            return 0, 0
        overflows = self._meter.overflows(pair.exact, pair.statistics)
        underflows = self._meter.underflows(pair.exact, pair.statistics)
        tally.overflows, tally.underflows = tally.overflows + overflows, tally.underflows + underflows
        return overflows, underflows

    def _is_faint(self, pair: Pair) -> bool:
        """Whether even its greatest value is too small to keep the type's precision."""
        return pair.exact.dtype == FLOAT32 and 0 < pair.statistics.peak < self._meter.limits.smallest_normal

    def narrow(self, pair: Pair) -> Pair:
        """Rounds an input, a constant, or what a node has had to make in float32."""
        if pair.is_rounded or pair.exact.dtype != FLOAT32:
            return pair
        meter, tally, found = self._meter, self._tallies[pair.name], pair.statistics
        rounded = meter.rounded(pair.converted)
        if pair.name not in self._narrowed:
            self._narrowed.add(pair.name)
            overflows, underflows = self.count_misfits(tally, pair)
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

    def compute(
        self, node: Node, operands: Mapping[str, Pair], results: Mapping[str, Pair]
    ) -> dict[str, Pair]:
        names, meter = self._rounded_names(node), self._meter
        operands = {name: self.narrow(each) if name in names else each for name, each in operands.items()}
        exact = {name: each.exact for name, each in results.items()}

        def on(arrays: Mapping[str, Array]) -> Mapping[str, Array] | None:
            if self._outline.draws(node) or all(
                arrays[name] is each.exact for name, each in operands.items()
            ):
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
            self.diverge(node, sources)
            made = on({name: each.exact for name, each in operands.items()}) or exact
        return {
            name: self.compare(
                self._tallies[name], replace(each, converted=made[name], is_rounded=name in names), sources
            )
            for name, each in judged.items()
        }

    def _sound(self, pair: Pair) -> Array:
        if pair.exact.dtype != FLOAT32:
            return pair.exact
        if pair.name in self._outline.constants and not (pair.blame or pair.lost or self._is_faint(pair)):
            # This spares a large weight a second copy.
            return pair.converted
        return self._meter.sound(pair.exact)

    def _judged(self, result: Pair, alone: Array | None, operands: Sequence[Pair], is_rounded: bool) -> Pair:
        """`alone` is what the node gives on sound operands. The result blames the node if that is wrong."""
        meter, tally, found = self._meter, self._tallies[result.name], result.statistics
        floats = [each for each in operands if each.exact.dtype == FLOAT32]
        is_poisoned = any(each.statistics.peak >= meter.limits.overflow for each in floats)
        _, underflows = self.count_misfits(tally, result) if is_rounded else (0, 0)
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

    def compare(self, tally: Tally, result: Pair, operands: Sequence[Pair]) -> Pair:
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
            union(each.blame for each in operands),
            union(each.lost for each in guards or operands),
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
        tally = self._tallies[result.name]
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
