"""all-MiniLM-L6-v2 beside ONNX Runtime: its speed, and the costs of starting it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from benchmarks import jobs
from benchmarks.contest import INLOCO, Contest, Contestant, alternating, best
from benchmarks.libraries import Feeds, Task
from benchmarks.tables import MISSING, cost, figure, rating, table, verdict
from benchmarks.worker import Worker

ROWS = ("minilm", "minilm-costs")
PEER = Contestant("ONNX Runtime", "onnxruntime", "onnxruntime")
SHAPES = ((1, 16), (1, 128), (8, 64))
SPEED_TARGET = 0.8
# The most that inloco may take, as a multiple of the peer's figure or of a repeated run.
START_LIMITS = {"empty": 25, "warm": 5}
MEMORY_LIMIT = 1
NEW_LENGTH_LIMIT = 1.3


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    if not set(ROWS) & set(rows):
        return
    if not (contest.has("huggingface_hub", "MiniLM") and contest.has(PEER.package, "MiniLM")):
        return
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if "minilm" in rows:
        yield table("MiniLM", [_speed_line(path, shape, contest) for shape in SHAPES])
    if "minilm-costs" in rows:
        yield table("MiniLM's costs", [*_start_lines(path, contest), *_new_length_lines(path, contest)])
        yield "Starts are at 1x128 tokens, imports aside. Memory is counted above that of the imports."


def _feeds(batch: int, length: int) -> Feeds:
    """Random words of the vocabulary: the work does not depend on which they are."""
    tokens = np.random.default_rng(0).integers(1000, 30000, (batch, length), np.int64)
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": tokens * 0}


def _task(path: str, shape: tuple[int, int], contest: Contest) -> Task:
    feeds = _feeds(*shape)
    expected = contest.worker(PEER).call(jobs.run_once, PEER.library, path, feeds)
    return Task("model", (path, feeds), expected, absolute_tolerance=1e-4)


def _speed_line(path: str, shape: tuple[int, int], contest: Contest) -> dict[str, str]:
    task = _task(path, shape, contest)
    seconds = best(contest.time([(each, task) for each in (INLOCO, *contest.variants(), PEER)])[task.work])
    line = {"Tokens": "x".join(map(str, shape))}
    line |= {each.name: figure(seconds[each.name] * 1e3, "ms") for each in (INLOCO, PEER)}
    line |= rating(seconds[INLOCO.name], [seconds[PEER.name]], SPEED_TARGET)
    for variant in contest.variants():
        line[variant.name] = figure(seconds[variant.name] * 1e3, "ms")
        line["Cost"] = cost(seconds[variant.name], seconds[INLOCO.name])
    return line


def _cost_line(title: str, own: str, peer: str, multiple: float, limit: float) -> dict[str, str]:
    return {
        "Cost": title,
        INLOCO.name: own,
        PEER.name: peer,
        "Multiple": f"{multiple:.2f}x",
        "Target": f"at most {limit:g}x",
        "Met": verdict(multiple <= limit),
    }


def _start_lines(path: str, contest: Contest) -> Iterator[dict[str, str]]:
    task = _task(path, (1, 128), contest)
    samples = defaultdict(list)
    for contestant in alternating([INLOCO, PEER], min(contest.settings.rounds, 3)):
        # The second process finds the cache that the first one filled.
        environment = contest.environment()
        for cache in START_LIMITS if contestant is INLOCO else [PEER.name]:
            with closing(Worker(environment)) as worker:
                samples[cache].append(worker.call(jobs.start_model, contestant.library, task))
    seconds, peak = (
        {name: float(np.median(figures, axis=0)[column]) for name, figures in samples.items()}
        for column in range(2)
    )
    for cache, limit in START_LIMITS.items():
        own, peer = seconds[cache], seconds[PEER.name]
        title = f"load to first result, {cache} cache"
        yield _cost_line(title, figure(own, "s"), figure(peer, "s"), own / peer, limit)
    if math.isnan(peak[PEER.name]):
        contest.note("Peak memory is left out: it is measured on Linux only.")
        return
    for cache in START_LIMITS:
        own, peer = peak[cache] / 2**20, peak[PEER.name] / 2**20
        title = f"peak memory, {cache} cache"
        yield _cost_line(title, figure(own, "MiB"), figure(peer, "MiB"), own / peer, MEMORY_LIMIT)


def _new_length_lines(path: str, contest: Contest) -> Iterator[dict[str, str]]:
    # Rising lengths are the hard order: each needs more scratch memory than any before it.
    batches = [_feeds(1, 96 + 3 * number) for number in range(min(2 * contest.settings.rounds, 14) + 1)]
    with closing(Worker(contest.environment())) as worker:
        multiple, kernels = worker.call(jobs.run_new_shapes, INLOCO.library, path, INLOCO.options, batches)
    line = _cost_line("a new length, over a repeated run", MISSING, MISSING, multiple, NEW_LENGTH_LIMIT)
    yield line
    yield line | {
        "Cost": f"kernels compiled for {len(batches) - 1} new lengths",
        INLOCO.name: str(kernels),
        "Multiple": MISSING,
        "Target": "0",
        "Met": verdict(kernels == 0),
    }
