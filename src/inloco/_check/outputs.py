"""The tally of a model's outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from inloco._base.dtypes import Array
from inloco._check.meter import Difference, Meter, merged
from inloco._check.results import OutputRecord, Statistics
from inloco._check.survey import Pair, Tally


@dataclass
class OutputTally:
    name: str
    dtype: str = ""
    statistics: Statistics | None = None
    converted: Statistics | None = None
    error: float | None = None
    largest_difference: float | None = None
    # The causes behind it, on the input sets where it misses the tolerance.
    blame: set[Tally] = field(default_factory=set)

    def observe(self, pair: Pair) -> None:
        self.dtype, self.statistics = pair.exact.dtype.name, merged(self.statistics, pair.statistics)

    def compare(self, meter: Meter, pair: Pair, converted: Array | None) -> float:
        """Gives the error on this input set. `converted` is None if that run has failed."""
        difference = Difference(math.inf)
        if converted is not None:
            difference = meter.difference(pair.exact, converted, pair.statistics.peak)
            self.converted = merged(self.converted, meter.statistics(converted))
        self.error = max(self.error or 0.0, difference.error)
        self.largest_difference = max(self.largest_difference or 0.0, difference.largest)
        return difference.error

    def record(self) -> OutputRecord:
        assert self.statistics is not None
        return OutputRecord(
            self.name, self.dtype, self.statistics, self.converted, self.error, self.largest_difference
        )
