"""Runs the everyday rows: NumPy code with loops, masks and fresh arrays, beside Numba and JAX."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from statistics import geometric_mean

import numpy as np

from benchmarks import jobs
from benchmarks.chart import JIT
from benchmarks.contest import Contest, Contestant, best
from benchmarks.everyday.cases import CASES, TOLERANCE, Case
from benchmarks.libraries import Task
from benchmarks.tables import MISSING, figure, table
from benchmarks.worker import Worker

ROWS = tuple(case.name for case in CASES)
OWN = Contestant("inloco", "inloco", "inloco_everyday")
PEERS = (
    Contestant("NumPy", "numpy", "numpy_everyday"),
    Contestant("Numba", "numba", "numba_everyday"),
    Contestant("JAX", "jax", "jax_everyday"),
)


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    peers = [peer for peer in PEERS if contest.has(peer.package, peer.name)]
    lines, times = [], []
    for case in (case for case in CASES if case.name in rows):
        with contest.attempt(case.name):
            size = max(8, round(case.size * contest.settings.size))
            task = _task(case, size)
            seconds = best(contest.time([(each, task) for each in (OWN, *peers)])[task.work])
            with closing(Worker(contest.environment())) as worker:
                first = worker.call(jobs.first_call, OWN.library, task)
            line = {"Row": case.name, "Work": case.title.format(f"{size:,}")}
            for each in (OWN, *peers):
                line[each.name] = figure(seconds[each.name] * 1e3 if each.name in seconds else None, "ms")
            lines.append(line | _ratios([seconds], peers) | {"First call": figure(first, "s")})
            times.append(seconds)
    if lines:
        lines.append(dict.fromkeys(lines[0], "") | {"Row": "geometric mean"} | _ratios(times, peers))
    contest.chart(JIT, "Everyday NumPy", *times)
    yield table("Everyday NumPy", lines)
    yield "A first call is inloco's, in a new process with an empty cache. It includes loading the compiler."


def _task(case: Case, size: int) -> Task:
    arguments = case.arguments(size)
    return Task(
        case.function.__name__, arguments, np.asarray(case.function(*arguments)), TOLERANCE, TOLERANCE
    )


def _ratios(times: Sequence[Mapping[str, float]], peers: Sequence[Contestant]) -> dict[str, str]:
    """Each peer's time over inloco's, as the mean of the rows that it does."""
    ratios = {peer.name: [it[peer.name] / it[OWN.name] for it in times if peer.name in it] for peer in peers}
    return {
        f"Over {name}": f"{geometric_mean(each):.2f}" if each else MISSING for name, each in ratios.items()
    }
