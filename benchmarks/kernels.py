"""Runs the kernel rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.cases import CASES, Case
from benchmarks.chart import JIT
from benchmarks.contest import INLOCO, Contest, Contestant, Timings, best
from benchmarks.libraries import Task
from benchmarks.libraries.numpy import SPELLINGS
from benchmarks.tables import cost, figure, rating, table, verdict

ROWS = tuple(case.name for case in CASES)
# The chart has the mean of all, and by themselves the two that fuse a chain of operators over a large array.
CHARTED = {"chain": "Scale, bias, leaky ReLU and clip", "photo": "Normalise and pad a 1080p photo"}
TORCH = Contestant("PyTorch", "torch", "torch")
TORCH_COMPILE = Contestant("torch.compile", "torch", "torch_compile")
PEERS = (
    Contestant("NumPy", "numpy", "numpy"),
    Contestant("numexpr", "numexpr", "numexpr"),
    TORCH,
    TORCH_COMPILE,
    Contestant("jax.jit", "jax", "jax"),
)


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    cases = [case for case in CASES if case.name in rows]
    peers = [peer for peer in PEERS if contest.has(peer.package, peer.name)]
    if contest.settings.quick and TORCH_COMPILE in peers:
        peers.remove(TORCH_COMPILE)
        contest.note("torch.compile is left out of a quick run.")
    lines, remarks, times = [], [], []
    for case in cases:
        with contest.attempt(case.name):
            try:
                task = _task(case, case.inputs(contest.settings.size))
            except ModuleNotFoundError as error:
                contest.note(f"The {case.name} row is left out: {error.name} is not installed.")
                continue
            timings = _time(case, task, peers, contest)
            lines.append(_line(case, task, timings[case.work], peers, contest.variants()))
            times.append(best(timings[case.work]) | {INLOCO.name: best(timings[case.work], max)[INLOCO.name]})
            if case.name in CHARTED:
                contest.chart(JIT, CHARTED[case.name], times[-1])
            if case.copy_margin is not None:
                own, count = times[-1][INLOCO.name], task.arguments[0].size
                remarks.append(_copy_remark(case.name, case.copy_margin, own, timings["copy"], count))
    contest.chart(JIT, "Kernels", *times)
    yield table("Kernels", lines)
    yield "Times in ns are for one element written or checked, and those in µs for one call."
    yield from remarks


def _time(case: Case, task: Task, peers: Sequence[Contestant], contest: Contest) -> dict[str, Timings]:
    entries = [(contestant, task) for contestant in (INLOCO, *contest.variants(), *peers)]
    if case.copy_margin is not None:
        copy = Task("copy", task.arguments, task.arguments[0])
        entries += [(contestant, copy) for contestant in (INLOCO, *peers) if contestant in (INLOCO, TORCH)]
    return contest.time(entries)


def _task(case: Case, arguments: tuple[np.ndarray, ...]) -> Task:
    expected = SPELLINGS[case.work][0](*(each.copy() for each in arguments), out=None)
    tolerance = 1e-13 if expected.dtype == np.float64 else 1e-5
    return Task(case.work, arguments, expected, tolerance, tolerance, case.options, case.per_call)


def _line(
    case: Case, task: Task, timings: Timings, peers: Sequence[Contestant], variants: Sequence[Contestant]
) -> dict[str, str]:
    counted = task.expected if case.counted_argument is None else task.arguments[case.counted_argument]
    scale, unit = (1e6, "µs") if case.per_call else (1e9 / counted.size, "ns")
    fastest, slowest = best(timings), best(timings, max)

    def cell(name: str) -> str:
        return figure(fastest[name] * scale if name in fastest else None, unit)

    def own_cell(name: str) -> str:
        if not case.per_call:
            return cell(name)
        return ", ".join(f"{figure(seconds * scale, unit)} {form}" for form, seconds in timings[name].items())

    shape = " x ".join(f"{size:,}" for size in task.arguments[0].shape)
    line = {"Row": case.name, "Work": f"{case.title}; {shape}", INLOCO.name: own_cell(INLOCO.name)}
    line |= {peer.name: cell(peer.name) for peer in peers}
    own = slowest[INLOCO.name]
    line |= rating(own, (fastest[peer.name] for peer in peers if peer.name in fastest), case.target)
    for variant in variants:
        line |= {variant.name: own_cell(variant.name), "Cost": cost(slowest[variant.name], own)}
    return line


def _copy_remark(row: str, margin: float, own: float, timings: Timings, count: int) -> str:
    copies = best(timings)
    fastest = min(copies.values())
    figures = ", ".join(f"{name} {figure(seconds * 1e9 / count, 'ns')}" for name, seconds in copies.items())
    return (
        f"A threaded copy of the {row} row's input: {figures}. The row runs at {fastest / own:.0%} of the "
        f"fastest copy's speed, {cost(own, fastest)} in time. "
        f"Target: at most {margin:+.0%}. Met: {verdict(own <= fastest * (1 + margin))}."
    )
