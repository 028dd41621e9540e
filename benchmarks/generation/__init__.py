"""Text generation beside onnxruntime-genai, and its results beside transformers'."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.chart import GENERATION
from benchmarks.contest import Contest, alternating
from benchmarks.generation import engines
from benchmarks.published.language_models import BUILDER, GPT2, SMOL, built, environment_with, from_optimum
from benchmarks.tables import MISSING, figure, rating, table, verdict
from benchmarks.worker import Worker

OWN, PEER = engines.ENGINES
PROMPT, NEW, LONG, PAGE, GREEDY = 240, 48, 4000, 512, 100
MEMORY_LIMIT, PERPLEXITY_LIMIT = 1.2, 0.01


class Targets(NamedTuple):
    prompt: float
    prompt_without_vnni: float
    # Either will do: a ratio to the peer, or a share of what the bandwidth allows.
    decoding: float
    share: float


TARGETS = {"int4": Targets(3, 2, 2.5, 0.6), "fp32": Targets(1.2, 1.2, 1.5, 0.75)}
ROWS = tuple(f"generation-{each}" for each in (*TARGETS, "long", "perplexity", "greedy"))


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    if not contest.has(PEER, "The group generation"):
        return
    environment = contest.environment()
    for row in rows:
        with contest.attempt(row):
            match row.removeprefix("generation-"):
                case "long":
                    yield _long_context(contest, environment)
                case "perplexity":
                    yield _perplexity(environment)
                case "greedy":
                    yield _greedy(environment)
                case precision:
                    yield from _speed(precision, contest, environment)


@contextmanager
def _started(
    folder: str, environment: Mapping[str, str], names: Sequence[str] = (OWN, PEER)
) -> Iterator[dict[str, Worker]]:
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(environment))) for name in names}
        for name, worker in workers.items():
            worker.call(engines.start, name, folder, [1, 2])
        yield workers


def _speed(precision: str, contest: Contest, environment: Mapping[str, str]) -> Iterator[str]:
    from inloco._base.target import current_target
    from inloco._compiler.roofline import Roofline

    folder, targets, rounds = built(SMOL, precision), TARGETS[precision], contest.settings.rounds
    ids, samples, tokens = engines.prose(folder, PROMPT), defaultdict(list), {}
    with _started(folder, environment) as workers:
        for name in alternating(list(workers), rounds):
            reading, first = workers[name].call(engines.read, ids, NEW)
            decoding, later = workers[name].call(engines.decode, NEW)
            samples[name].append((reading, decoding))
            tokens[name] = [first, *later]
    # Rounding the activations to 8 bits makes each runtime's near ties fall its own way.
    assert tokens[OWN] == tokens[PEER] or precision == "int4", "the tokens differ"
    reading, decoding = (
        {name: median(it[at] for it in each) for name, each in samples.items()} for at in (0, 1)
    )
    contest.chart(GENERATION, f"SmolLM2-135M {precision}, prompt of {PROMPT}", reading)
    contest.chart(GENERATION, f"SmolLM2-135M {precision}, {NEW} new tokens", decoding)
    weights, target = Path(folder, "model.onnx.data").stat().st_size, current_target()
    # One low reading, as when other tenants are busy, would make any decoder seem near the limit.
    rooflines = (Roofline(target, contest.settings.threads) for _ in range(contest.settings.rounds))
    bandwidth = max(each._bandwidth(weights) for each in rooflines)
    share = NEW / decoding[OWN] / (bandwidth / weights)
    wanted = (
        targets.prompt if target.machine.int8_matmul in ("mixed", "signed") else targets.prompt_without_vnni
    )
    lines = [
        _rates(f"prompt of {PROMPT}", PROMPT, reading, wanted) | {"Of the limit": MISSING},
        _rates(f"{NEW} new tokens", NEW, decoding, targets.decoding)
        | {"Target": f"{targets.decoding}, or {targets.share:.0%}", "Of the limit": f"{share:.0%}"}
        | {"Met": verdict(decoding[PEER] >= targets.decoding * decoding[OWN] or share >= targets.share)},
    ]
    limit = f"{weights / 1e6:.0f} MB at {bandwidth / 1e9:.0f} GB/s allow {bandwidth / weights:.0f}"
    yield table(f"SmolLM2-135M in {precision}: tokens a second; {limit}", lines)
    yield _start_up(folder, weights, ids, contest, environment)


def _rates(work: str, count: int, seconds: Mapping[str, float], target: float) -> dict[str, str]:
    rates = {name: f"{count / each:.1f}" for name, each in seconds.items()}
    return {"Work": work} | rates | rating(seconds[OWN], [seconds[PEER]], target)


def _start_up(
    folder: str, weights: int, ids: Sequence[int], contest: Contest, environment: Mapping[str, str]
) -> str:
    samples, peaks = defaultdict(list), {}
    for name in alternating([OWN, PEER], contest.settings.rounds):
        with closing(Worker(environment)) as worker:
            samples[name].append(worker.call(engines.start, name, folder, ids[:8]))
            if name not in peaks:
                worker.call(engines.read, ids, NEW)
                worker.call(engines.decode, NEW)
                peaks[name] = worker.call(engines.peak_memory)
    seconds = {name: median(each) for name, each in samples.items()}
    sizes = json.loads(Path(folder, "genai_config.json").read_text())["model"]["decoder"]
    per_token = (
        2 * 4 * math.prod(sizes[each] for each in ("num_hidden_layers", "num_key_value_heads", "head_size"))
    )
    multiple = peaks[OWN] / (weights + per_token * (PROMPT + NEW))
    lines = [
        {"Measure": "from load to the first token"}
        | {name: figure(each * 1e3, "ms") for name, each in seconds.items()}
        | rating(seconds[OWN], [seconds[PEER]], 1),
        {"Measure": "peak memory, over the weights and the cache"}
        | {name: figure(each / 2**20, "MiB") for name, each in peaks.items()}
        | {"Ratio": f"{multiple:.2f}x", "Target": f"at most {MEMORY_LIMIT}x"}
        | {"Met": verdict(multiple <= MEMORY_LIMIT)},
    ]
    return table("The same in a new process with a warm cache, without the imports", lines)


def _long_context(contest: Contest, environment: Mapping[str, str]) -> str:
    folder, rounds, count = built(SMOL, "int4"), contest.settings.rounds, NEW // 3
    ids, samples = engines.prose(folder, LONG), defaultdict(list)
    with _started(folder, environment) as workers:
        reading = {name: each.call(engines.read, ids, count * rounds)[0] for name, each in workers.items()}
        for name in alternating(list(workers), rounds):
            samples[name].append(workers[name].call(engines.decode, count)[0])
    decoding = {name: median(each) for name, each in samples.items()}
    lines = [_rates(f"prompt of {LONG}", LONG, reading, 1), _rates("decoding after it", count, decoding, 1)]
    return table("SmolLM2-135M in int4 with a long context: tokens a second", lines)


def _perplexity(environment: Mapping[str, str]) -> str:
    ids = engines.prose(folder := built(SMOL, "int4"), PAGE)
    with _started(folder, environment) as workers:
        found = {name: each.call(engines.perplexity, ids) for name, each in workers.items()}
    change = found[OWN] / found[PEER] - 1
    line = {name: f"{each:.3f}" for name, each in found.items()} | {"Difference": f"{change:+.2%}"}
    line |= {"Target": f"within {PERPLEXITY_LIMIT:.0%}", "Met": verdict(abs(change) <= PERPLEXITY_LIMIT)}
    return table(f"SmolLM2-135M in int4: perplexity on {PAGE} tokens of prose", [line])


def _greedy(environment: Mapping[str, str]) -> str:
    exports = [(SMOL, "builder", built(SMOL, "fp32"))]
    exports += [(name, "Optimum", from_optimum(name)) for name in (SMOL, GPT2)]
    expected, lines = {}, []
    with closing(Worker(environment_with(BUILDER))) as judge:
        for name, exporter, folder in exports:
            ids = engines.prose(folder, 40)
            expected[name] = expected.get(name) or judge.call(engines.transformers_tokens, name, ids, GREEDY)
            with _started(folder, environment, [OWN]) as workers:
                _, first = workers[OWN].call(engines.read, ids, GREEDY)
                tokens = [first, *workers[OWN].call(engines.decode, GREEDY - 1)[1]]
            same = sum(one == other for one, other in zip(tokens, expected[name], strict=True))
            lines.append(
                {"Model": name, "Exporter": exporter, "Equal": str(same), "Met": verdict(same == GREEDY)}
            )
    return table(f"{GREEDY} greedy tokens in float32, beside those of transformers", lines)
