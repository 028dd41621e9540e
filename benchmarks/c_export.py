"""Exported models from C, beside the same models from Python."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import inloco as il
from benchmarks import jobs
from benchmarks.contest import INLOCO, Contest, alternating
from benchmarks.libraries import ModelTask
from benchmarks.models import FAMILIES, can_run, spell, task_for
from benchmarks.published.catalogue import BLAZEFACE, DETECTOR, MINILM, SILERO
from benchmarks.published.ranges import RANGES
from benchmarks.tables import figure, table

MODELS = (MINILM, DETECTOR, SILERO, BLAZEFACE)
ROWS = tuple(f"{model.name}-c" for model in MODELS)
SHAPES = {
    MINILM.name: {"input_ids": (range(1, 9), range(1, 257))},
    DETECTOR.name: RANGES[DETECTOR.name].shapes,
    SILERO.name: {"input": (1, 576)},
}
_TIMING = Path(__file__).with_name("timing.c")


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    if sys.platform != "linux" or not shutil.which("cc"):
        contest.note("Exports for C are left out: they need Linux and cc.")
        return
    lines = []
    for family in FAMILIES:
        models = [each for each in family.models if each in MODELS and f"{each.name}-c" in rows]
        for model in models if models and can_run(family, contest) else ():
            with contest.attempt(f"{model.name}-c"), tempfile.TemporaryDirectory() as name:
                folder, program = Path(name), il.load(model.fetch(), threads=contest.settings.threads)
                il.export(program, folder, SHAPES.get(model.name), name="net")
                build = ["cc", "-O2", "main.c", "net.o", "-pthread"]
                subprocess.run([*build, "-o", "once"], cwd=folder, check=True)
                subprocess.run(
                    [*build, "-I.", _TIMING, "-Wl,--wrap=net_run", "-o", "timed"], cwd=folder, check=True
                )
                for sizes in sorted(model.timed):
                    task = task_for(model, sizes, family.peer, contest)
                    lines.append(
                        {"Model": model.title, "Input": spell(sizes)} | _line(program, task, folder, contest)
                    )
    if lines:
        yield table("Exports for C", lines)


def _line(program: il.Program, task: ModelTask, folder: Path, contest: Contest) -> dict[str, str]:
    arguments = []
    for number, array in enumerate(task.feeds[name] for name in program.inputs):
        array.tofile(folder / f"{number}.in")
        arguments.append(f"{number}.in" + f":{spell(array.shape)}" * bool(array.ndim))
    arguments += [f"{number}.out" for number in range(len(program.outputs))]
    starts = []
    for _ in range(contest.settings.rounds):
        start = time.perf_counter()
        subprocess.run(["./once", *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)
        starts.append(time.perf_counter() - start)
    for number, expected in enumerate(program.run(task.feeds).values()):
        if (folder / f"{number}.out").read_bytes() != expected.tobytes():
            raise RuntimeError(f"output {number} has other bits from C")
    seconds = _seconds(task, folder, arguments, contest)
    python = min(each for form, each in seconds.items() if form != "C")
    return {
        "C": figure(seconds["C"] * 1e3, "ms"),
        "Python": figure(python * 1e3, "ms"),
        "Ratio": f"{python / seconds['C']:.2f}",
        "Whole process": figure(statistics.median(starts) * 1e3, "ms"),
        "Program": figure((folder / "once").stat().st_size / 1e3, "KB"),
    }


def _seconds(task: ModelTask, folder: Path, arguments: Sequence[str], contest: Contest) -> dict[str, float]:
    """For a run from C, and for each of Python's forms."""
    worker, samples = contest.worker(INLOCO), defaultdict(list)
    forms = worker.call(jobs.prepare, INLOCO.library, task)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["./timed", *arguments], cwd=folder, **pipes) as process:

        def batch() -> float:
            print(jobs.TURN_SECONDS / (jobs.BATCHES + 1), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        def take_turn() -> float:
            return statistics.median([batch() for _ in range(jobs.BATCHES + 1)][1:])

        for form in alternating(["C", *forms], 2 * contest.settings.rounds):
            samples[form].append(take_turn() if form == "C" else worker.call(jobs.take_turn, task.work, form))
        process.communicate()
    worker.call(jobs.forget)
    return {form: statistics.median(each) for form, each in samples.items()}
