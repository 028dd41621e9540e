"""What a model costs besides its runs: loading, memory, a new shape, and checking."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from benchmarks import jobs
from benchmarks.contest import INLOCO, Contest, Contestant, alternating, best
from benchmarks.libraries import ModelTask
from benchmarks.models import FAMILIES, Family, can_run, spell, task_for
from benchmarks.published.catalogue import MINILM, Model
from benchmarks.tables import MISSING, cost, figure, table, verdict
from benchmarks.worker import Worker

ROWS = tuple(f"{model.name}-costs" for family in FAMILIES for model in family.models)
CHECKED = replace(INLOCO, name="checked", options={"check_numerics": True})
# The most that inloco may take, as a multiple of the peer's figure or of a plain, repeated run.
# The limits on starting and on a new shape are MiniLM's alone.
START_LIMITS = {"empty": 25, "warm": 5}
NEW_SHAPE_LIMIT = 1.3
MEMORY_LIMIT = 1
CHECKED_LIMIT = 1.05

Line = dict[str, str]


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    for family in FAMILIES:
        models = [model for model in family.models if f"{model.name}-costs" in rows]
        if models and can_run(family, contest):
            yield from _report(family, models, contest)


def _report(family: Family, models: Sequence[Model], contest: Contest) -> Iterator[str]:
    peer = family.peer
    tables: dict[str, list[Line]] = defaultdict(list)
    for model in models:
        task = task_for(model, model.timed[0], peer, contest)
        label = {"Model": model.title, "Input": spell(model.timed[0])}
        seconds, peaks = _starts(task, peer, contest)
        tables["Load to first result, imports aside"].append(label | _start_line(model, seconds, peer))
        if math.isnan(peaks[peer.name]):
            contest.note("Peak memory is left out: it is measured on Linux only.")
        else:
            tables["Peak memory, above that of the imports"].append(label | _memory_line(peaks, peer))
        if model.rising:
            tables["A shape not seen before"].append(label | _new_shape_line(model, task, contest))
        tables["A checked run"].append(label | _checked_line(task, contest))
    for title, lines in tables.items():
        yield table(f"{title}: {family.title} models", lines)


def _starts(task: ModelTask, peer: Contestant, contest: Contest) -> list[dict[str, float]]:
    """Seconds and peak bytes, for the peer and for each state of inloco's cache."""
    samples = defaultdict(list)
    for contestant in alternating([INLOCO, peer], min(contest.settings.rounds, 3)):
        # The second process finds the cache that the first one filled.
        environment = contest.environment()
        for cache in START_LIMITS if contestant is INLOCO else [peer.name]:
            with closing(Worker(environment)) as worker:
                samples[cache].append(worker.call(jobs.start_model, contestant.library, task))
    return [
        {name: float(np.median(figures, axis=0)[column]) for name, figures in samples.items()}
        for column in range(2)
    ]


def _by_cache(figures: dict[str, float], peer: Contestant, scale: float, unit: str) -> Line:
    theirs = figures[peer.name]
    return {
        f"inloco, {cache} cache": f"{figure(figures[cache] * scale, unit)} ({figures[cache] / theirs:.2f}x)"
        for cache in START_LIMITS
    } | {peer.name: figure(theirs * scale, unit)}


def _judged(target: str, is_met: bool, applies: bool = True) -> Line:
    return {"Target": target if applies else MISSING, "Met": verdict(is_met) if applies else MISSING}


def _start_line(model: Model, seconds: dict[str, float], peer: Contestant) -> Line:
    target = "at most " + ", ".join(f"{limit}x {cache}" for cache, limit in START_LIMITS.items())
    is_met = all(seconds[cache] <= limit * seconds[peer.name] for cache, limit in START_LIMITS.items())
    return _by_cache(seconds, peer, 1, "s") | _judged(target, is_met, model is MINILM)


def _memory_line(peaks: dict[str, float], peer: Contestant) -> Line:
    is_met = all(peaks[cache] <= MEMORY_LIMIT * peaks[peer.name] for cache in START_LIMITS)
    return _by_cache(peaks, peer, 2**-20, "MiB") | _judged(f"at most {MEMORY_LIMIT}x", is_met)


def _new_shape_line(model: Model, task: ModelTask, contest: Contest) -> Line:
    sizes = model.rising[: 2 * contest.settings.rounds + 1]
    batches = [model.feeds(*each) for each in sizes]
    with closing(Worker(contest.environment())) as worker:
        multiple, kernels = worker.call(jobs.run_new_shapes, INLOCO.library, task.path, {}, batches)
    return {
        "Input": f"{spell(sizes[1])} to {spell(sizes[-1])}",
        "First run over a repeated one": f"{multiple:.2f}x",
        f"Kernels compiled for {len(sizes) - 1} shapes": str(kernels),
    } | _judged(
        f"at most {NEW_SHAPE_LIMIT}x, and 0", multiple <= NEW_SHAPE_LIMIT and not kernels, model is MINILM
    )


def _checked_line(task: ModelTask, contest: Contest) -> Line:
    seconds = best(contest.time([(INLOCO, task), (CHECKED, task)])[task.work])
    plain, checked = seconds[INLOCO.name], seconds[CHECKED.name]
    return {
        "Plain": figure(plain * 1e3, "ms"),
        "Checked": figure(checked * 1e3, "ms"),
        "Cost": cost(checked, plain),
    } | _judged(f"at most {CHECKED_LIMIT - 1:+.0%}", checked <= CHECKED_LIMIT * plain)
