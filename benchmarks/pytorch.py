"""PyTorch's modules under `torch.compile(backend="inloco")`, beside eager PyTorch and Inductor."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks import jobs
from benchmarks.chart import TORCH_COMPILE
from benchmarks.contest import Contest, Contestant, best
from benchmarks.libraries import Task
from benchmarks.published.language_models import BUILDER, environment_with
from benchmarks.tables import MISSING, cost, figure, rating, table

LIBRARY = "torch_modules"
OWN = Contestant("inloco", "inloco", LIBRARY, {"backend": "inloco"})
EAGER = Contestant("Eager", "torch", LIBRARY)
INDUCTOR = Contestant("Inductor", "torch", LIBRARY, {"backend": "inductor"})
MEAN_TARGET, FIRST_CALL_TARGET, MOST_ROUNDS = 1.2, 3, 5
# Of the range of a result, or of all gradients. Those jump where rounding takes a ReLU's operand across zero.
TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 5e-3
# Otherwise glibc hands the gradients' memory back at irregular steps, which then take a fifth longer.
STEADY_HEAP = dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), str(1 << 30))
FIRST, LIVE, FROZEN, TRAINING, CHECKED = "first call", "live", "frozen", "training", "checked"

# Seconds, by the work and then the contestant.
Times = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Case:
    """Its sizes are a batch, and a length or side."""

    model: str
    inference: tuple[int, int]
    training: tuple[int, int] | None = None


CASES = {
    "torch-minilm": Case("MiniLM", (1, 128), (4, 64)),
    "torch-resnet": Case("ResNet-18", (1, 224), (4, 128)),
    "torch-vit": Case("ViT", (1, 224)),
    "torch-gpt2": Case("distilgpt2", (1, 64)),
}
ROWS = tuple(CASES)


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    if not all(contest.has(each, "PyTorch") for each in ("torch", "huggingface_hub", "safetensors")):
        return
    times = {}
    for name in rows:
        with contest.attempt(name):
            case = CASES[name]
            times[case] = _time(case, contest)
            contest.chart(TORCH_COMPILE, f"{case.model}, inference", times[case][LIVE])
    if not times:
        return
    for work in (LIVE, FROZEN):
        lines = [_line(case.model, case.inference, seconds[work]) for case, seconds in times.items()]
        mean = geometric_mean(min(_peers(each[work])) / each[work][OWN.name] for each in times.values())
        last = dict.fromkeys(lines[0], "") | {"Model": "geometric mean"} | rating(1, [mean], MEAN_TARGET)
        yield table(f"PyTorch: inference with {work} weights", [*lines, last])
    lines = [
        _line(case.model, case.inference, seconds[FIRST], "s", FIRST_CALL_TARGET)
        for case, seconds in times.items()
    ]
    yield table("PyTorch: the first call, in a new process with empty caches", lines)
    lines = [
        _line(case.model, case.training, seconds[TRAINING]) | _costs(seconds)
        for case, seconds in times.items()
        if case.training
    ]
    if lines:
        yield table("PyTorch: a forward and a backward pass, without dropout", lines)


def _time(case: Case, outer: Contest) -> Times:
    """Each model has new processes. Inductor keeps its caches, headers included, in the temporary folder."""
    settings = replace(outer.settings, rounds=min(outer.settings.rounds, MOST_ROUNDS))
    variables = {
        name: value for name, value in environment_with(BUILDER).items() if "TORCHINDUCTOR" not in name
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Contest(settings, variables | STEADY_HEAP | {"TMPDIR": folder})) as contest,
    ):
        compilers = [OWN] if settings.quick else [OWN, INDUCTOR]
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(
                    lambda each: contest.worker(each).call(jobs.import_library, LIBRARY), (*compilers, EAGER)
                )
            )
        live = _task(LIVE, (case.model, *case.inference, False), TOLERANCE, contest)
        first = {each.name: contest.first_call(each, live) for each in compilers}
        entries = [(each, live) for each in (*compilers, EAGER)]
        entries += [(each, _variant(live, FROZEN, freeze=True)) for each in compilers]
        if case.training:
            training = _task(TRAINING, (case.model, *case.training, True), GRADIENT_TOLERANCE, contest)
            entries += [(each, training) for each in (*compilers, EAGER)]
            entries += [(each, _variant(training, CHECKED, check_numerics=True)) for each in (OWN, EAGER)]
        times = {work: best(timings) for work, timings in contest.time(entries).items()}
    for note in contest.notes:
        outer.note(f"{case.model}: {note}")
    times[FROZEN][EAGER.name] = times[LIVE][EAGER.name]
    return times | {FIRST: {name: seconds for name, seconds in first.items() if seconds is not None}}


def _task(work: str, arguments: tuple[Any, ...], tolerance: float, contest: Contest) -> Task:
    task = Task(work, arguments, np.empty(0))
    expected = contest.worker(EAGER).call(jobs.result, LIBRARY, task)
    return replace(task, expected=expected, absolute_tolerance=tolerance * float(np.ptp(expected)))


def _variant(task: Task, work: str, **options: Any) -> Task:
    return replace(task, work=work, options=options)


def _peers(seconds: Mapping[str, float]) -> list[float]:
    return [value for name, value in seconds.items() if name != OWN.name]


def _line(
    model: str,
    sizes: Sequence[int],
    seconds: Mapping[str, float],
    unit: str = "ms",
    target: float | None = None,
) -> dict[str, str]:
    line, factor = {"Model": model, "Input": "x".join(map(str, sizes))}, 1e3 if unit == "ms" else 1
    for name in (OWN.name, EAGER.name, INDUCTOR.name):
        line[name] = figure(seconds[name] * factor, unit) if name in seconds else MISSING
    return line | rating(seconds[OWN.name], _peers(seconds), target)


def _costs(times: Times) -> dict[str, str]:
    titles = {OWN.name: "Cost of check_numerics", EAGER.name: "Cost of detect_anomaly"}
    return {title: cost(times[CHECKED][name], times[TRAINING][name]) for name, title in titles.items()}
