"""Runs the everyday rows: NumPy code with loops, masks and fresh arrays, beside Numba and JAX."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from statistics import geometric_mean

import numpy as np

from benchmarks import jobs
from benchmarks.contest import Contest, Contestant, best
from benchmarks.everyday.cases import CASES, TOLERANCE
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
    cases = [case for case in CASES if case.name in rows]
    if not cases:
        return
    peers = [peer for peer in PEERS if contest.has(peer.package, peer.name)]
    lines, ratios = [], {peer.name: list[float]() for peer in peers}
    for case in cases:
        size = max(8, round(case.size * contest.settings.size))
        arguments = case.arguments(size)
        task = Task(
            case.function.__name__, arguments, np.asarray(case.function(*arguments)), TOLERANCE, TOLERANCE
        )
        seconds = best(contest.time([(each, task) for each in (OWN, *peers)])[task.work])
        line = {"Row": case.name, "Work": case.title.format(f"{size:,}")}
        for each in (OWN, *peers):
            line[each.name] = figure(seconds[each.name] * 1e3 if each.name in seconds else None, "ms")
        for name, found in ratios.items():
            found += [seconds[name] / seconds[OWN.name]] if name in seconds else []
            line[f"Over {name}"] = f"{found[-1]:.2f}" if name in seconds else MISSING
        with closing(Worker(contest.environment())) as worker:
            lines.append(line | {"First call": figure(worker.call(jobs.first_call, OWN.library, task), "s")})
    means = {f"Over {name}": f"{geometric_mean(found):.2f}" for name, found in ratios.items() if found}
    yield table("Everyday NumPy", [*lines, dict.fromkeys(lines[0], "") | {"Row": "geometric mean"} | means])
    yield "A first call is inloco's, in a new process with an empty cache. It includes loading the compiler."
