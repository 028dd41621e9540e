"""How a run of the benchmark treats failures, and what it gives the chart. Nothing is timed."""

import os

import pytest

from benchmarks import __main__ as command
from benchmarks.chart import Chart, Comparison
from benchmarks.contest import INLOCO, Settings


def test_a_run_goes_on_after_a_failure_and_charts_the_rest(monkeypatch, tmp_path, capsys):
    def broken(rows, contest):
        yield "before"
        raise ValueError("no model")

    def mixed(rows, contest):
        with contest.attempt("crash"):
            contest.worker(INLOCO).call(os._exit, 3)
        yield contest.worker(INLOCO).call(str.upper, "after")
        first, second = {"inloco": 2, "NumPy": 4, "JAX": 1}, {"inloco": 1, "inloco, checked": 5, "NumPy": 8}
        contest.chart("jit", "Both", first, second)

    sections = {"broken": command.Section(["one"], broken), "mixed": command.Section(["two"], mixed)}
    monkeypatch.setattr(command, "SECTIONS", sections)
    # Only the extra `benchmark` has the plotting library.
    monkeypatch.setattr(Chart, "draw", lambda *_: None)
    failures = command.run(["one", "two"], Settings(1, 1, 1, True, {}), tmp_path / "chart.svg")
    assert failures == [
        "The section broken failed: ValueError: no model",
        "crash failed: WorkerError: its process ended with status 3",
    ]
    assert {"before", "AFTER", *failures} <= set(capsys.readouterr().out.splitlines())
    means = pytest.approx({"NumPy": 4, "JAX": 0.5})
    assert Chart.load(tmp_path / "chart.json").comparisons == [Comparison("jit", "Both, mean of 2", means)]
