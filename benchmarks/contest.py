"""The method: a process for each contestant, results checked first, then medians over alternating rounds."""

import os
import statistics
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import jobs
from benchmarks.chart import Comparison
from benchmarks.libraries import ModelTask, Task
from benchmarks.worker import Worker, WorkerError, summary

Item = TypeVar("Item")
# Seconds for a call, by the contestant's name and then the form's.
Timings = dict[str, dict[str, float]]

# XLA sizes its pool by PJRT_NPROC.
THREAD_VARIABLES = (
    "INLOCO_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_MAX_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "PJRT_NPROC",
)
UNSET_VARIABLES = (
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "JAX_COMPILATION_CACHE_DIR",
    # A peer that was installed without its bytecode would be compiled anew in each process.
    "PYTHONDONTWRITEBYTECODE",
)


@dataclass(frozen=True)
class Settings:
    threads: int
    rounds: int
    size: float
    quick: bool
    options: Mapping[str, Any]
    baseline: Path | None = None


@dataclass(frozen=True)
class Contestant:
    name: str
    package: str
    # Its module in `benchmarks.libraries`.
    library: str
    # For `inloco.jit` and `inloco.load`.
    options: Mapping[str, Any] = field(default_factory=dict)


INLOCO = Contestant("inloco", "inloco", "inloco")


def alternating(items: Sequence[Item], rounds: int) -> Iterator[Item]:
    """Every item once a round, backwards in every other, so that a drift favours none."""
    for number in range(rounds):
        yield from items[:: -1 if number % 2 else 1]


def best(timings: Timings, pick: Callable[[Iterable[float]], float] = min) -> dict[str, float]:
    """Each contestant's time in its fastest form."""
    return {name: pick(forms.values()) for name, forms in timings.items()}


class Contest:
    def __init__(self, settings: Settings, variables: Mapping[str, str] = os.environ) -> None:
        self.settings, self._variables = settings, variables
        self.notes: list[str] = []
        self.failures: list[str] = []
        self.comparisons: list[Comparison] = []
        self._workers: dict[str, Worker] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="inloco-benchmark-")

    def close(self) -> None:
        self._close_workers()
        self._folder.cleanup()

    def _close_workers(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    @contextmanager
    def attempt(self, title: str) -> Iterator[None]:
        """A failure inside is reported, and the run goes on with new processes."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{title} failed: {summary(error)}")
            self.note(self.failures[-1])
            self._close_workers()

    def chart(self, way_in: str, title: str, *rows: Mapping[str, float]) -> None:
        """Adds a line to the chart, from one row's times by contestant, or as the mean of several rows."""
        multiples = defaultdict(list)
        for times in rows:
            for name in (name for name in times if not name.startswith(INLOCO.name)):
                multiples[name].append(times[name] / times[INLOCO.name])
        if multiples:
            means = {name: statistics.geometric_mean(each) for name, each in multiples.items()}
            title += f", mean of {len(rows)}" * (len(rows) > 1)
            self.comparisons.append(Comparison(way_in, title, means))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def has(self, package: str, purpose: str) -> bool:
        # Not by its module: MKL's package has none.
        if not any(distributions(name=package)):
            self.note(f"{purpose} is left out: {package} is not installed.")
            return False
        return True

    def variants(self) -> list[Contestant]:
        """inloco with the options whose cost was asked for, if any."""
        options = self.settings.options
        name = ", ".join(f"{name}={value!r}" for name, value in options.items())
        return [replace(INLOCO, name=f"inloco, {name}", options=options)] if options else []

    def environment(self) -> dict[str, str]:
        """For a contestant's process, with a new and empty kernel cache."""
        return (
            {name: value for name, value in self._variables.items() if name not in UNSET_VARIABLES}
            | dict.fromkeys(THREAD_VARIABLES, str(self.settings.threads))
            | {"INLOCO_CACHE_DIR": tempfile.mkdtemp(dir=self._folder.name), "JAX_PLATFORMS": "cpu"}
            | {"ORT_DISABLE_TELEMETRY": "1"}
        )

    def worker(self, contestant: Contestant) -> Worker:
        if contestant.name not in self._workers or self._workers[contestant.name].has_ended():
            self._workers[contestant.name] = Worker(self.environment())
        return self._workers[contestant.name]

    def time(self, entries: Sequence[tuple[Contestant, Task | ModelTask]]) -> dict[str, Timings]:
        """Times all the entries in the same rounds, and gives the timings of each work."""
        turns = self._prepare(entries)
        samples = defaultdict(list)
        for name, work, form in alternating(turns, self.settings.rounds):
            samples[name, work, form].append(self._workers[name].call(jobs.take_turn, work, form))
        timings: dict[str, Timings] = defaultdict(dict)
        for (name, work, form), seconds in samples.items():
            timings[work].setdefault(name, {})[form] = statistics.median(seconds)
        for name in {name for name, _, _ in turns}:
            self._workers[name].call(jobs.forget)
        return timings

    def _prepare(self, entries: Sequence[tuple[Contestant, Task | ModelTask]]) -> list[tuple[str, str, str]]:
        """Gives the contestant, work and name of each form. Nothing here is timed, so all compile at once."""

        def forms_by_work(name: str) -> dict[str, list[str] | None]:
            return {
                task.work: self._ask(jobs.prepare, who, task) for who, task in entries if who.name == name
            }

        names = list(dict.fromkeys(who.name for who, _ in entries))
        with ThreadPoolExecutor() as pool:
            forms = dict(zip(names, pool.map(forms_by_work, names), strict=True))
        return [
            (who.name, task.work, form) for who, task in entries for form in forms[who.name][task.work] or ()
        ]

    def first_call(self, contestant: Contestant, task: Task) -> float | None:
        """Its seconds, unless a peer fails."""
        return self._ask(jobs.first_call, contestant, task)

    def _ask(self, job: Callable[..., Item], contestant: Contestant, task: Task | ModelTask) -> Item | None:
        task = replace(task, options={**task.options, **contestant.options})
        try:
            return self.worker(contestant).call(job, contestant.library, task)
        except WorkerError as error:
            if contestant.package == INLOCO.package:
                raise
            self.note(f"{contestant.name} is left out of {task.work}: {error}")
            return None
