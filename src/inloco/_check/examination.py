"""One check, from the input sets to the result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from inloco._base.dtypes import Array, DType
from inloco._check.findings import Judge
from inloco._check.meter import Meter
from inloco._check.output_tally import OutputTally
from inloco._check.results import CheckResult
from inloco._check.stepping import rounded_names
from inloco._check.steps import Steps
from inloco._check.survey import Survey
from inloco._check.trial import Precisions, Trial
from inloco._dispatch.interface import Interface
from inloco._dispatch.program import Program
from inloco._models.outline import Outline
from inloco._tracing.options import Options

Progress = Callable[[str, int, int | None], None]


@dataclass(frozen=True)
class Expected:
    """What the model as it is does on one input set."""

    outputs: Sequence[Array]
    peaks: Sequence[float]
    iterations: int


class Examination:
    def __init__(self, outline: Outline, dtype: DType | None, tolerance: float, options: Options) -> None:
        self.outline, self.dtype, self.tolerance, self.options = outline, dtype, tolerance, options
        self.steps, self.meter = Steps(outline, options), Meter(dtype, options)
        self.survey = Survey(outline, self.steps, self.meter, tolerance)
        self.outputs = list(map(OutputTally, outline.outputs))
        self._count = 0
        # It checks and converts the inputs as the loaded model would, and gives packed copies.
        interface = Interface(
            outline.title,
            outline.inputs,
            list(outline.inputs),
            outline.inputs,
            names_bind=False,
            is_resizable=outline.is_resizable,
        )
        self._intake = Program(lambda *inputs: inputs, interface, options)
        self._plain = Precisions(cache(lambda node: rounded_names(node, outline.roles(node))), (), {}, None)

    def arrays(self, feeds: Mapping[str, Any]) -> list[Array]:
        return list(self._intake.run(feeds).values())

    def trial(self, precisions: Precisions, expected: Expected) -> Trial:
        return Trial(self.outline, self.steps, self.meter, precisions, 4 * expected.iterations + 100)

    def add(self, inputs: Sequence[Array]) -> Expected:
        survey, before = self.survey, self.survey.iterations
        pairs = survey.run(inputs)
        number, self._count = self._count, self._count + 1
        for tally in survey.tallies.values():
            tally.first_sets = dict.fromkeys(+tally.causes, number) | tally.first_sets
        peaks = [each.statistics.peak for each in pairs]
        expected = Expected([each.exact for each in pairs], peaks, survey.iterations - before)
        converted: Iterable[Array | None] = [each.converted for each in pairs]
        if survey.narrowing.diverged:
            converted = self.trial(self._plain, expected).run(inputs) or [None] * len(pairs)
        for output, pair, array in zip(self.outputs, pairs, converted, strict=True):
            output.observe(pair)
            if self.dtype is not None:
                output.compare(self.meter, number, pair, array, pair.blame | survey.narrowing.diverged)
        return expected

    def result(self) -> CheckResult:
        self.survey.finish()
        judge = Judge(self.outline.entries, self.survey.tallies, self.outputs, self.dtype, self.tolerance)
        return CheckResult(
            self.outline.title,
            None if self.dtype is None else self.dtype.name,
            self.tolerance,
            self._count,
            judge.records("input"),
            judge.records("constant"),
            judge.records("node"),
            tuple(each.record() for each in self.outputs),
            judge.findings(faults=True),
            judge.findings(faults=False),
        )
