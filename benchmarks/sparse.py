"""Runs the sparse rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.chart import JIT
from benchmarks.contest import Contest, Contestant, Timings, best
from benchmarks.libraries import Task
from benchmarks.sparse_cases import SPARSE_CASES, SparseCase
from benchmarks.tables import cost, figure, rating, table

ROWS = tuple(case.name for case in SPARSE_CASES)
OWN = Contestant("inloco", "inloco", "inloco_sparse")
ALONE = replace(OWN, name="inloco, one thread", options={"threads": 1})
PEERS = (
    Contestant("SciPy", "scipy", "scipy"),
    Contestant("PyTorch", "torch", "torch_sparse"),
    Contestant("MKL", "mkl", "mkl"),
)


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    cases = [case for case in SPARSE_CASES if case.name in rows]
    if not contest.has("scipy", "Every sparse row"):
        return
    peers = [peer for peer in PEERS if contest.has(peer.package, peer.name)]
    variants = [replace(variant, library=OWN.library) for variant in contest.variants()]
    lines, remarks, times = [], [], []
    for case in cases:
        with contest.attempt(case.name):
            task = make_task(case, contest.settings.size)
            contestants = [OWN, *variants, *([ALONE] if case.also_alone else []), *peers]
            timings = contest.time([(contestant, task) for contestant in contestants])[case.work]
            nanoseconds = {name: each * 1e9 / count_entries(task) for name, each in best(timings).items()}
            lines.append(_line(case, task, nanoseconds, peers, variants))
            times.append(nanoseconds)
            remarks += _embedding_remarks(case, timings, peers)
            if case.also_alone:
                remarks.append(_threads_remark(case, task, nanoseconds, contest.settings.threads))
    contest.chart(JIT, "Sparse matrices", *times)
    yield table("Sparse matrices", lines)
    yield "Times are for one stored entry; in attention, for one entry in one head."
    yield from remarks


def make_task(case: SparseCase, size: float) -> Task:
    from benchmarks.libraries.scipy import expected_result

    arguments = case.inputs(np.random.default_rng(0), size)
    return Task(case.work, arguments, expected_result(case.work, *arguments), case.tolerance, case.tolerance)


def count_entries(task: Task) -> int:
    members, dense, *_ = task.arguments
    heads = len(dense) if task.work == "attention" else 1
    return heads * sum(member.nnz for member in members)


def _describe(members: Sequence[Any]) -> str:
    shape = members[0].shape if len(members) == 1 else (len(members), *members[0].shape)
    return f"{' x '.join(f'{size:,}' for size in shape)}, {sum(member.nnz for member in members):,} entries"


def _line(
    case: SparseCase,
    task: Task,
    nanoseconds: Mapping[str, float],
    peers: Sequence[Contestant],
    variants: Sequence[Contestant],
) -> dict[str, str]:
    own = nanoseconds[OWN.name]
    line = {"Row": case.name, "Work": f"{case.title}; {_describe(task.arguments[0])}"}
    line |= {each.name: figure(nanoseconds.get(each.name), "ns") for each in (OWN, *peers)}
    line |= rating(own, (nanoseconds[peer.name] for peer in peers if peer.name in nanoseconds), case.target)
    for variant in variants:
        time = nanoseconds[variant.name]
        line |= {variant.name: figure(time, "ns"), "Cost": cost(time, own)}
    return line


def _embedding_remarks(case: SparseCase, timings: Timings, peers: Sequence[Contestant]) -> Iterator[str]:
    """Few users of sparse matrices would think of this form, so the ratio without it is given too."""
    forms = [(seconds, form) for peer in peers for form, seconds in timings.get(peer.name, {}).items()]
    if case.target and forms and min(forms)[1] == "embedding_bag":
        usual = min(seconds for seconds, form in forms if form != "embedding_bag")
        yield (
            f"In {case.name} the fastest peer is PyTorch's embedding_bag. "
            f"Against the peers' sparse products alone, the ratio is {usual / best(timings)[OWN.name]:.2f}."
        )


def _threads_remark(case: SparseCase, task: Task, nanoseconds: Mapping[str, float], threads: int) -> str:
    (matrix,) = task.arguments[0]
    share, alone = np.diff(matrix.indptr).max() / matrix.nnz, nanoseconds[ALONE.name]
    return (
        f"The longest row of {case.name} holds {share:.0%} of the entries. "
        f"On one thread inloco takes {figure(alone, 'ns')}; on {threads} it is "
        f"{alone / nanoseconds[OWN.name]:.2f} times as fast."
    )
