"""The method: a process for each contestant, results checked first, then medians over alternating rounds."""

import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import jobs
from benchmarks.libraries import ModelTask, Task
from benchmarks.worker import Worker, WorkerError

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
UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR")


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
        self._workers: dict[str, Worker] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="inloco-benchmark-")

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._folder.cleanup()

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
        if contestant.name not in self._workers:
            self._workers[contestant.name] = Worker(self.environment())
        return self._workers[contestant.name]

    def time(self, entries: Sequence[tuple[Contestant, Task | ModelTask]]) -> dict[str, Timings]:
        """Times all the entries in the same rounds, and gives the timings of each work."""
        turns = [
            (contestant.name, task.work, form)
            for contestant, task in entries
            for form in self._attempt(jobs.prepare, contestant, task) or ()
        ]
        samples = defaultdict(list)
        for name, work, form in alternating(turns, self.settings.rounds):
            samples[name, work, form].append(self._workers[name].call(jobs.take_turn, work, form))
        timings: dict[str, Timings] = defaultdict(dict)
        for (name, work, form), seconds in samples.items():
            timings[work].setdefault(name, {})[form] = statistics.median(seconds)
        for name in {name for name, _, _ in turns}:
            self._workers[name].call(jobs.forget)
        return timings

    def first_call(self, contestant: Contestant, task: Task) -> float | None:
        """Its seconds, unless a peer fails."""
        return self._attempt(jobs.first_call, contestant, task)

    def _attempt(
        self, job: Callable[..., Item], contestant: Contestant, task: Task | ModelTask
    ) -> Item | None:
        task = replace(task, options={**task.options, **contestant.options})
        try:
            return self.worker(contestant).call(job, contestant.library, task)
        except WorkerError as error:
            if contestant.package == INLOCO.package:
                raise
            self.note(f"{contestant.name} is left out of {task.work}: {error}")
            return None
