"""From tallies to records, faults and remarks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from inloco._base.dtypes import FLOAT32, DType, is_float
from inloco._check.meter import extreme_of, limits_of
from inloco._check.output_tally import OutputTally
from inloco._check.results import Finding, TensorRecord, Trouble, Verdict
from inloco._check.tallies import Tally
from inloco._models.outline import Entry

# The gravest comes first.
_TROUBLES: tuple[Trouble, ...] = ("nan", "inf", "overflow", "divergence", "underflow", "loss")


class Judge:
    def __init__(
        self,
        entries: Sequence[Entry],
        tallies: Mapping[str, Tally],
        outputs: Sequence[OutputTally],
        dtype: DType | None,
        tolerance: float,
    ) -> None:
        self._outputs, self._dtype, self._tolerance = outputs, dtype, tolerance
        self._entries = [(each, tallies[each.keys[0]] if each.keys else Tally()) for each in entries]
        self._by_key = {key: each for each in reversed(entries) for key in each.keys}

    def records(self, kind: str) -> tuple[TensorRecord, ...]:
        return tuple(self._record(*each) for each in self._entries if each[0].kind == kind)

    def findings(self, faults: bool) -> tuple[Finding, ...]:
        # TFLite gives a tensor a second name where it leaves a subgraph.
        entries = {tally: entry for entry, tally in reversed(self._entries)}
        found = [
            Finding(
                trouble,
                *entry[:5],
                message,
                None if entry.kind == "constant" else tally.first_sets.get(trouble),
            )
            for entry, tally in self._entries
            if entries[tally] is entry
            for trouble, message, is_fault in self._findings(entry, tally)
            if is_fault == faults
        ]
        return (*found, *(self._output_faults() if faults else ()))

    def _harm(self, tally: Tally) -> str | None:
        if tally.breaks in self._by_key:
            return f"That leads to a NaN or Inf in {_subject(self._by_key[tally.breaks], False)}."
        spoilt = next(
            (each.name for each in self._outputs if each.is_spoilt_by(tally, self._tolerance)), None
        )
        return None if spoilt is None else f"That reaches output {spoilt!r}."

    def _record(self, entry: Entry, tally: Tally) -> TensorRecord:
        names = entry.name, entry.operator, entry.tensor, entry.scope
        if tally.statistics is None or tally.dtype is None:
            return TensorRecord(*names, "unobserved")
        causes = [each for each in _TROUBLES if tally.causes[each]]
        # A few tiny values that harm nothing make no cause.
        if causes == ["underflow"] and not self._harm(tally):
            causes = []
        carries = [each for each in _TROUBLES if each in tally.carries]
        verdict: Verdict = "cause" if causes else "carrier" if carries else "clean"
        headroom = None
        if is_float(tally.dtype) and tally.statistics.peak:
            dtype = self._dtype if self._dtype is not None and tally.dtype == FLOAT32 else tally.dtype
            headroom = limits_of(dtype).largest / tally.statistics.peak
        return TensorRecord(
            *names,
            verdict,
            next(iter(causes or carries), None),
            tally.dtype.name,
            tally.statistics,
            headroom,
            tally.converted,
            tally.overflows,
            tally.underflows,
            tally.error,
            tally.own_error,
        )

    def _findings(self, entry: Entry, tally: Tally) -> Iterator[tuple[Trouble, str, bool]]:
        if tally.statistics is None:
            return
        subject, causes, found, dtype = _subject(entry), tally.causes, tally.statistics, self._dtype
        verb, harm = "makes" if entry.kind == "node" else "holds", self._harm(tally)

        def share(trouble: Trouble) -> str:
            return "" if found.count == 1 else f" in {causes[trouble]:,} of its {found.count:,} values"

        if causes["nan"]:
            yield "nan", f"{subject} {verb} NaN{share('nan')}.", True
        if causes["inf"]:
            yield "inf", f"{subject} {verb} Inf{share('inf')}.", True
        if dtype is None:
            return
        limits, sequel = limits_of(dtype), f" {harm}" if harm and not causes["overflow"] else ""
        if causes["overflow"] and tally.overflows:
            fact = f"it {'is' if found.count == 1 else 'reaches'} {extreme_of(found):.4g}"
            fact += f", and the limit is {limits.largest:.5g}"
            yield "overflow", f"{subject} overflows {dtype}{share('overflow')}: {fact}.", True
        elif causes["overflow"]:
            fact = f"once its operands are rounded to {dtype}"
            yield "overflow", f"{subject} makes NaN or Inf{share('overflow')}, {fact}.", True
        if causes["divergence"]:
            fact = "takes another path, gives another shape or fails"
            yield "divergence", f"{subject} {fact} in {dtype}.{sequel}", bool(sequel)
        is_faint = found.peak < limits.smallest_normal
        if causes["underflow"]:
            fact = f"{'it is' if found.count == 1 else 'the least is'} {found.smallest:.2g}"
            is_fault = bool(sequel) and (is_faint or not causes["loss"])
            message = f"{subject} underflows {dtype} to zero{share('underflow')}: {fact}.{sequel * is_fault}"
            yield "underflow", message, is_fault
        if causes["loss"] and not causes["overflow"] and not (is_faint and causes["underflow"]):
            fact = f"its own error is {tally.own_error:.2g}"
            yield "loss", f"{subject} loses accuracy in {dtype}: {fact}.{sequel}", bool(sequel)

    def _output_faults(self) -> Iterator[Finding]:
        dtype, tolerance = self._dtype, self._tolerance
        for output in self._outputs:
            if output.error is None or output.error <= tolerance:
                continue
            assert output.statistics is not None
            before, after = output.statistics, output.converted
            if after is None:
                fact = f"is not reached in {dtype}, as the run fails or does not end"
            elif after.nan > before.nan or after.inf > before.inf:
                counts = (
                    f"{count:,} {kind}" for count, kind in ((after.nan, "NaN"), (after.inf, "Inf")) if count
                )
                fact = f"has {' and '.join(counts)} among its {after.count:,} values in {dtype}"
            elif math.isinf(output.error):
                fact = f"differs in shape, or in where it is finite, or is not reached in {dtype}"
            else:
                fact = f"has an error of {output.error:.2g} in {dtype}; the tolerance is {tolerance:g}"
            yield Finding(
                "tolerance",
                "output",
                output.name,
                "output",
                output.name,
                "",
                f"Output {output.name!r} {fact}.",
                output.worst_set,
            )


def _subject(entry: Entry, begins: bool = True) -> str:
    noun = entry.kind.capitalize() if begins else entry.kind
    operator = f" ({entry.operator})" if entry.kind == "node" and entry.operator.isidentifier() else ""
    return f"{noun} {entry.name!r}{operator}" + (f" in {entry.scope!r}" if entry.scope else "")
