"""What a model costs besides its plain, repeated runs: a shape that is new, and checking."""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from benchmarks import jobs
from benchmarks.contest import INLOCO, Contest, best
from benchmarks.libraries import ModelTask
from benchmarks.models import FAMILIES, ONNX, can_run, spell, task_for
from benchmarks.published.fetching import cached
from benchmarks.published.ranges import DECODER, RANGES
from benchmarks.tables import cost, figure, table, verdict
from benchmarks.worker import Worker

SHAPE_ROWS = tuple(f"{name}-shapes" for name in RANGES)
CHECKED_ROWS = tuple(f"{model.name}-checked" for family in FAMILIES for model in family.models)
ROWS = (*SHAPE_ROWS, *CHECKED_ROWS)
CHECKED = replace(INLOCO, name="checked", options={"check_numerics": True})
SHAPE_COUNT = 200
# The most that inloco may take, as a multiple of a plain, repeated run.
NEW_SHAPE_LIMIT = 1.3
CHECKED_LIMIT = 1.05

Line = dict[str, str]


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    names = [name for name in RANGES if f"{name}-shapes" in rows]
    if names and can_run(ONNX, contest):
        yield table("New shapes, after prepare", [_new_shape_line(name, contest) for name in names])
    for family in FAMILIES:
        models = [model for model in family.models if f"{model.name}-checked" in rows]
        if models and can_run(family, contest):
            lines = [
                {"Model": model.title, "Input": spell(model.timed[0])}
                | _checked_line(task_for(model, model.timed[0], family.peer, contest), contest)
                for model in models
            ]
            yield table(f"A checked run: {family.title} models", lines)


def _new_shape_line(name: str, contest: Contest) -> Line:
    """Each round is a new process. A first run cannot be repeated, so the best round counts, for both."""
    model = next((each for each in ONNX.models if each.name == name), None)
    path = model.fetch() if model else cached("decoder.onnx", lambda _: DECODER.model().SerializeToString())
    ranges, environment, rounds, built = RANGES[name], contest.environment(), [], 0
    calls = random.Random(0).sample(list(itertools.product(*ranges.free)), SHAPE_COUNT)
    for _ in range(min(contest.settings.rounds, 3)):
        with closing(Worker(environment)) as worker:
            times, count = worker.call(jobs.run_new_shapes, path, ranges, calls)
        rounds.append(times)
        built += count
    first, repeated = np.min(rounds, axis=0).T
    multiples = first / repeated
    return {
        "Model": model.title if model else "A decoder with a past",
        "First run over a repeated one": f"{np.median(multiples):.2f}x",
        f"The worst of {SHAPE_COUNT}": f"{multiples.max():.2f}x at {spell(calls[multiples.argmax()])}",
        "Traces, plans and kernels": str(built),
        "Target": f"at most {NEW_SHAPE_LIMIT}x, and 0",
        "Met": verdict(multiples.max() <= NEW_SHAPE_LIMIT and not built),
    }


def _checked_line(task: ModelTask, contest: Contest) -> Line:
    seconds = best(contest.time([(INLOCO, task), (CHECKED, task)])[task.work])
    plain, checked = seconds[INLOCO.name], seconds[CHECKED.name]
    return {
        "Plain": figure(plain * 1e3, "ms"),
        "Checked": figure(checked * 1e3, "ms"),
        "Cost": cost(checked, plain),
        "Target": f"at most {CHECKED_LIMIT - 1:+.0%}",
        "Met": verdict(checked <= CHECKED_LIMIT * plain),
    }
