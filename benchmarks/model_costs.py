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
CHECKED = replace(INLOCO, name="checked", options={"check_numerics": True})
SHAPE_COUNT = 200
# The most that inloco may take, as a multiple of a plain, repeated run.
NEW_SHAPE_LIMIT = 1.3
CHECKED_LIMIT = 1.03

Line = dict[str, str]


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    names = [name for name in RANGES if f"{name}-shapes" in rows]
    if names and can_run(ONNX, contest):
        lines = []
        for name in names:
            with contest.attempt(f"{name}-shapes"):
                lines.append(_new_shape_line(name, contest))
        yield table("New shapes, after prepare", lines)
    for family in FAMILIES:
        models = [model for model in family.models if f"{model.name}-checked" in rows]
        if models and can_run(family, contest):
            lines = []
            for model in models:
                with contest.attempt(f"{model.name}-checked"):
                    task = task_for(model, model.timed[0], family.peer, contest)
                    line = {"Model": model.title, "Input": spell(model.timed[0])}
                    lines.append(line | _checked_line(task, contest))
            yield table(f"A checked run: {family.title} models", lines)


def _new_shape_line(name: str, contest: Contest) -> Line:
    """Each round is a new process. A first run cannot be repeated, so the best round counts, for all.

    A repeat at once also finds its weights in the processor's caches, and its results' pages mapped.
    """
    model = next((each for each in ONNX.models if each.name == name), None)
    path = model.fetch() if model else cached("decoder.onnx", lambda _: DECODER.model().SerializeToString())
    ranges, environment, rounds, built = RANGES[name], contest.environment(), [], 0
    calls = random.Random(0).sample(list(itertools.product(*ranges.free)), SHAPE_COUNT)
    for _ in range(min(contest.settings.rounds, 3)):
        with closing(Worker(environment)) as worker:
            times, count = worker.call(jobs.run_new_shapes, path, ranges, calls)
        rounds.append(times)
        built += count
    first, at_once, later = np.min(rounds, axis=0)

    def spread(multiples: np.ndarray) -> str:
        worst = multiples.argmax()
        return f"{np.median(multiples):.2f}x; {multiples[worst]:.2f}x at {spell(calls[worst])}"

    return {
        "Model": model.title if model else "A decoder with a past",
        "Over the same call in a second pass: median; worst": spread(first / later),
        "Over a repeat at once": spread(first / at_once),
        "Traces, plans and kernels": str(built),
        "Target": f"at most {NEW_SHAPE_LIMIT}x the second pass, and 0",
        "Met": verdict((first <= NEW_SHAPE_LIMIT * later).all() and not built),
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
