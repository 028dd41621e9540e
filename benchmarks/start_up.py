"""How soon a model gives its first result in a new process, and in how much memory."""

import json
import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from benchmarks import jobs
from benchmarks.contest import INLOCO, Contest, alternating
from benchmarks.libraries import ModelTask
from benchmarks.models import FAMILIES, ONNX, Family, can_run, task_for
from benchmarks.published.catalogue import MINILM
from benchmarks.tables import figure, table, verdict
from benchmarks.worker import Worker

MODEL_ROWS = tuple(f"{model.name}-start" for family in FAMILIES for model in family.models)
ROWS = (*MODEL_ROWS, "shared-weights", "checked-chain")
# The most that inloco may take with a warm cache, as multiples of the peer's time: from `load`, and in all.
WARM_LIMITS = {"ONNX": (1, 1.5), "TFLite": (3, 5)}
PROCESSES = 4
CHAIN_LENGTHS = (300, 600, 1200)
CHECKED_LIMIT = 3

# A worker's imports would hide those of the contestants, so these run in bare processes.
SCRIPT = """
import time
start = time.perf_counter()
import numpy, {module}
imported = time.perf_counter()
import json, os, pickle, sys

def memory(field):
    lines = open("/proc/self/status") if sys.platform == "linux" else ()
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(field)), float("nan"))

path, exchange, threads = sys.argv[1], sys.argv[2], int(os.environ["OMP_NUM_THREADS"])
feeds = pickle.load(open(exchange, "rb"))
resident, loading = memory("VmRSS"), time.perf_counter()
{run}
seconds = time.perf_counter() - loading
print(json.dumps([seconds, seconds + imported - start, memory("VmHWM") - resident, memory("VmHWM")]))
with open(exchange, "wb") as file:
    pickle.dump(results, file)
"""
RUNS = {
    "inloco": ("inloco", "results = inloco.load(path).run(feeds)"),
    "onnxruntime": (
        "onnxruntime",
        """
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = threads, 3
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
results = dict(zip([each.name for each in session.get_outputs()], session.run(None, feeds)))""",
    ),
    "litert": (
        "ai_edge_litert.interpreter",
        """
model = ai_edge_litert.interpreter.Interpreter(path, num_threads=threads)
model.allocate_tensors()
for each in model.get_input_details():
    model.set_tensor(each["index"], feeds[each["name"]])
model.invoke()
results = {each["name"]: model.get_tensor(each["index"]) for each in model.get_output_details()}""",
    ),
}


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    for family in FAMILIES:
        models = [model for model in family.models if f"{model.name}-start" in rows]
        if models and can_run(family, contest):
            starts = {}
            for model in models:
                with contest.attempt(f"{model.name}-start"):
                    task = task_for(model, model.timed[0], family.peer, contest)
                    starts[model.title] = _starts(task, family, contest)
            yield from _tables(family, starts)
    if "shared-weights" in rows and sys.platform == "linux" and can_run(ONNX, contest):
        with contest.attempt("shared-weights"):
            yield _shared_weights(contest)
    if "checked-chain" in rows:
        with contest.attempt("checked-chain"):
            yield table("Compiling a chain, empty cache", [_chain_line(it, contest) for it in CHAIN_LENGTHS])


def _start(library: str, task: ModelTask, environment: Mapping[str, str]) -> list[float]:
    """Seconds from `load`, and with the imports; the peak in MiB above the imports', and in all."""
    module, run = RUNS[library]
    with tempfile.TemporaryDirectory() as folder:
        (exchange := Path(folder, "arrays")).write_bytes(pickle.dumps(task.feeds))
        command = [sys.executable, "-c", SCRIPT.format(module=module, run=run), task.path, str(exchange)]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if process.returncode:
            raise RuntimeError(f"{library} failed to start:\n{process.stderr}")
        task.check(pickle.loads(exchange.read_bytes()))
    return json.loads(process.stdout)


def _starts(task: ModelTask, family: Family, contest: Contest) -> dict[str, np.ndarray]:
    samples, baseline = defaultdict(list), contest.settings.baseline
    for _ in range(min(contest.settings.rounds, 3)):
        if baseline:
            environment = contest.environment() | {"PYTHONPATH": str(baseline)}
            samples["baseline"].append(_start("inloco", task, environment))
        samples["empty"].append(_start("inloco", task, environment := contest.environment()))
    for name in alternating(["warm", "peer"], contest.settings.rounds):
        samples[name].append(_start("inloco" if name == "warm" else family.peer.library, task, environment))
    return {name: np.median(figures, axis=0) for name, figures in samples.items()}


def _tables(family: Family, starts: Mapping[str, Mapping[str, np.ndarray]]) -> Iterator[str]:
    def compared(column: int, scale: float, unit: str, limit: float, states: Sequence[str]) -> list[dict]:
        return [
            {"Model": title}
            | {f"inloco, {state} cache": figure(each[state][column] * scale, unit) for state in states}
            | {family.peer.name: figure(each["peer"][column] * scale, unit)}
            | {"Warm over the peer": f"{(multiple := each['warm'][column] / each['peer'][column]):.2f}x"}
            | {"Target": f"at most {limit}x", "Met": verdict(multiple <= limit)}
            for title, each in starts.items()
        ]

    (loading, whole), both = WARM_LIMITS[family.title], ("empty", "warm")
    yield table(f"From load to the first result: {family.title}", compared(0, 1e3, "ms", loading, both))
    yield table(f"The same with the imports: {family.title}", compared(1, 1e3, "ms", whole, both))
    yield table(f"Peak memory above that of the imports: {family.title}", compared(2, 1, "MiB", 1, both))
    yield table(f"Peak memory of the process: {family.title}", compared(3, 1, "MiB", 1, both))
    lines = [
        {"Model": title}
        | {name: figure(each[name][0], "s") for name in ("empty", "baseline")}
        | {"Share": f"{each['empty'][0] / each['baseline'][0]:.2f}"}
        | {"With the imports": f"{each['empty'][1] / each['baseline'][1]:.2f}"}
        for title, each in starts.items()
        if "baseline" in each
    ]
    if lines:
        yield table(f"An empty cache, beside the baseline's: {family.title}", lines)


def _shared_weights(contest: Contest) -> str:
    task, environment = task_for(MINILM, MINILM.timed[0], ONNX.peer, contest), contest.environment()
    _start("inloco", task, environment)
    lines = []
    for contestant in (INLOCO, ONNX.peer):
        line = {"MiniLM in": contestant.name}
        for count in (1, PROCESSES):
            with ExitStack() as stack:
                workers = [stack.enter_context(closing(Worker(environment))) for _ in range(count)]
                before = _memory_after(workers, jobs.import_library, contestant.library)
                after = _memory_after(workers, jobs.hold_model, contestant.library, task)
            line[f"{count} process{'es' * (count > 1)}"] = figure((after - before) / 2**20, "MiB")
        lines.append(line)
    return table("Memory that a model adds, with shared pages counted once", lines)


def _memory_after(workers: Sequence[Worker], job: Callable[..., None], *arguments: object) -> int:
    for each in workers:
        each.call(job, *arguments)
    return sum(each.call(jobs.proportional_memory) for each in workers)


def _chain_line(length: int, contest: Contest) -> dict[str, str]:
    samples = defaultdict(list)
    for is_checked in alternating([False, True], min(contest.settings.rounds, 3)):
        with closing(Worker(contest.environment())) as worker:
            samples[is_checked].append(worker.call(jobs.compile_chain, length, is_checked))
    plain, checked = (float(np.median(samples[each])) for each in (False, True))
    return {
        "Operators": str(length),
        "Plain": figure(plain, "s"),
        "Checked": figure(checked, "s"),
        "Multiple": f"{checked / plain:.2f}x",
        "Target": f"at most {CHECKED_LIMIT}x",
        "Met": verdict(checked <= CHECKED_LIMIT * plain),
    }
