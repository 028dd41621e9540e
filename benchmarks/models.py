"""Published models beside ONNX Runtime and OpenVINO."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from benchmarks import jobs
from benchmarks.contest import INLOCO, Contest, Contestant, best
from benchmarks.libraries import ModelTask
from benchmarks.published.catalogue import MODELS, Model, Sizes
from benchmarks.published.matching import reference
from benchmarks.tables import MISSING, cost, figure, rating, table

ROWS = tuple(model.name for model in MODELS)
PEER = Contestant("ONNX Runtime", "onnxruntime", "onnxruntime")
OPENVINO = Contestant("OpenVINO", "openvino", "openvino")
TARGET, MEAN_TARGET = 1.0, 1.2
_PACKAGES = (PEER.package, "huggingface_hub", "pillow", "safetensors", "scikit-image", "tokenizers")

# Seconds for a run, by contestant.
Times = dict[str, float]


def can_run(contest: Contest) -> bool:
    return all(contest.has(package, "Every model") for package in _PACKAGES)


def task_for(model: Model, sizes: Sizes, contest: Contest) -> ModelTask:
    made = reference(
        lambda path, feeds: contest.worker(PEER).call(jobs.run_once, PEER.library, path, feeds),
        model.fetch(),
        model.feeds(*sizes),
        model.original and model.original.fetch(),
    )
    return ModelTask(f"{model.title} at {spell(sizes)}", made.path, made.feeds, made.expected, made.check)


def spell(sizes: Sizes) -> str:
    return "x".join(map(str, sizes))


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    models = [model for model in MODELS if model.name in rows]
    if not models or not can_run(contest):
        return
    contestants = [INLOCO, *contest.variants(), PEER]
    contestants += [OPENVINO] * contest.has(OPENVINO.package, OPENVINO.name)
    lines, means = [], []
    for model in models:
        found = []
        for sizes in sorted(model.timed):
            task = task_for(model, sizes, contest)
            found.append(best(contest.time([(each, task) for each in contestants])[task.work]))
            lines.append(_line(model.title, spell(sizes), found[-1], TARGET, contest))
        means.append(_mean(found))
    if len(models) > 1:
        line = _line("Geometric mean", MISSING, _mean(means), MEAN_TARGET, contest)
        line |= dict.fromkeys((each.name for each in contestants), MISSING)
        shared = [each for each in means if OPENVINO.name in each]
        if shared:
            line["Ratio to OpenVINO"] = _ratio_to_openvino(_mean(shared))
        lines.append(line)
    yield table("Models", lines)
    yield "The ratio that has a target is to ONNX Runtime."
    if len(models) > 1:
        yield f"Each model weighs the same in the means. OpenVINO's is over {len(shared)} of {len(models)}."


def _mean(rows: Sequence[Times]) -> Times:
    """For the contestants that are in every row."""
    names = set.intersection(*map(set, rows))
    return {name: geometric_mean(row[name] for row in rows) for name in names}


def _ratio_to_openvino(seconds: Times) -> str:
    return f"{seconds[OPENVINO.name] / seconds[INLOCO.name]:.2f}" if OPENVINO.name in seconds else MISSING


def _line(title: str, sizes: str, seconds: Times, target: float, contest: Contest) -> dict[str, str]:
    def cell(name: str) -> str:
        return figure(seconds[name] * 1e3 if name in seconds else None, "ms")

    line = {"Model": title, "Input": sizes} | {
        each.name: cell(each.name) for each in (INLOCO, PEER, OPENVINO)
    }
    line |= rating(seconds[INLOCO.name], [seconds[PEER.name]], target)
    line["Ratio to OpenVINO"] = _ratio_to_openvino(seconds)
    for variant in contest.variants():
        line |= {variant.name: cell(variant.name), "Cost": cost(seconds[variant.name], seconds[INLOCO.name])}
    return line
