"""The tally of a model's outputs."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from inloco._base.dtypes import Array
from inloco._check.meter import Difference, Meter, merged
from inloco._check.results import OutputRecord, Statistics
from inloco._check.tallies import Pair, Tally


@dataclass
class OutputTally:
    name: str
    dtype: str = ""
    statistics: Statistics | None = None
    converted: Statistics | None = None
    largest_difference: float | None = None
    worst_set: int | None = None
    # The root of the sum of its squares. For integers, that of their count.
    _length: float = 0.0
    _worst: Difference | None = None
    # For each cause: the worst input set on which it is behind the output.
    _blame: dict[Tally, Difference] = field(default_factory=dict)

    @property
    def size(self) -> float:
        """The root mean square over all input sets, so that one whose output is near zero cannot rule."""
        return self._length / math.sqrt(self.statistics.count) if self._length and self.statistics else 0.0

    @property
    def error(self) -> float | None:
        return None if self._worst is None else self._worst.error_against(self.size)

    def is_spoilt_by(self, cause: Tally, tolerance: float) -> bool:
        return cause in self._blame and self._blame[cause].error_against(self.size) > tolerance

    def observe(self, pair: Pair) -> None:
        self.dtype, self.statistics = pair.exact.dtype.name, merged(self.statistics, pair.statistics)

    def compare(
        self, meter: Meter, number: int, pair: Pair, converted: Array | None, causes: Iterable[Tally]
    ) -> None:
        """`converted` is None if that run has failed."""
        size = meter.difference(pair.exact, pair.exact, pair.statistics.peak).size
        self._length = math.hypot(self._length, size * math.sqrt(pair.exact.size))
        difference, largest = Difference(is_comparable=False), 0.0
        if converted is not None:
            difference = meter.difference(pair.exact, converted, pair.statistics.peak)
            largest = meter.largest_gap(pair.exact, converted)
            self.converted = merged(self.converted, meter.statistics(converted))
        self.largest_difference = max(self.largest_difference or 0.0, largest)
        if _worse(self._worst, difference) is not self._worst:
            self._worst, self.worst_set = difference, number
        self._blame |= {each: _worse(self._blame.get(each), difference) for each in causes}

    def record(self) -> OutputRecord:
        assert self.statistics is not None
        return OutputRecord(
            self.name, self.dtype, self.statistics, self.converted, self.error, self.largest_difference
        )


def _worse(old: Difference | None, new: Difference) -> Difference:
    return new if old is None or new.error_against(1) > old.error_against(1) else old
