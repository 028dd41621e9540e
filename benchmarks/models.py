"""Published models beside their format's own runtime and OpenVINO."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks import jobs
from benchmarks.contest import INLOCO, Contest, Contestant, best
from benchmarks.libraries import ModelTask
from benchmarks.published.catalogue import MODELS, TFLITE_MODELS, Model, Sizes
from benchmarks.published.matching import reference
from benchmarks.tables import MISSING, cost, figure, rating, table


@dataclass(frozen=True)
class Family:
    """The models of one format, which have a table and a mean of their own."""

    title: str
    models: Sequence[Model]
    # The runtime that judges results, and to which the targets refer.
    peer: Contestant
    target: float
    mean_target: float
    # What fetching the models and making their inputs needs.
    packages: Sequence[str]


ONNX = Family(
    "ONNX",
    MODELS,
    Contestant("ONNX Runtime", "onnxruntime", "onnxruntime"),
    1.0,
    1.2,
    ("huggingface_hub", "safetensors", "scikit-image", "tokenizers"),
)
TFLITE = Family(
    "TFLite", TFLITE_MODELS, Contestant("LiteRT", "ai-edge-litert", "litert"), 1.1, 1.1, ("scikit-image",)
)
FAMILIES = (ONNX, TFLITE)
ROWS = tuple(model.name for family in FAMILIES for model in family.models)
OPENVINO = Contestant("OpenVINO", "openvino", "openvino")

# Seconds for a run, by contestant.
Times = dict[str, float]


def can_run(family: Family, contest: Contest) -> bool:
    packages = (family.peer.package, *family.packages)
    return all(contest.has(package, f"Every {family.title} model") for package in packages)


def task_for(model: Model, sizes: Sizes, peer: Contestant, contest: Contest) -> ModelTask:
    made = reference(
        lambda path, feeds: contest.worker(peer).call(jobs.run_once, peer.library, path, feeds),
        model.fetch(),
        model.feeds(*sizes),
        model.original and model.original.fetch(),
    )
    return ModelTask(f"{model.title} at {spell(sizes)}", made.path, made.feeds, made.expected, made.check)


def spell(sizes: Sizes) -> str:
    return "x".join(map(str, sizes))


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    for family in FAMILIES:
        models = [model for model in family.models if model.name in rows]
        if models and can_run(family, contest):
            yield from _report(family, models, contest)


def _report(family: Family, models: Sequence[Model], contest: Contest) -> Iterator[str]:
    peer = family.peer
    contestants = [INLOCO, *contest.variants(), peer]
    contestants += [OPENVINO] * contest.has(OPENVINO.package, OPENVINO.name)
    lines, means = [], []
    for model in models:
        found = []
        for sizes in sorted(model.timed):
            task = task_for(model, sizes, peer, contest)
            found.append(best(contest.time([(each, task) for each in contestants])[task.work]))
            lines.append(_line(model.title, spell(sizes), found[-1], peer, family.target, contest))
        means.append(_mean(found))
    if len(models) > 1:
        line = _line("Geometric mean", MISSING, _mean(means), peer, family.mean_target, contest)
        line |= dict.fromkeys((each.name for each in contestants), MISSING)
        shared = [each for each in means if OPENVINO.name in each]
        if shared:
            line["Ratio to OpenVINO"] = _ratio_to_openvino(_mean(shared))
        lines.append(line)
    yield table(f"{family.title} models", lines)
    yield f"The ratio that has a target is to {peer.name}."
    if len(models) > 1:
        yield f"Each model weighs the same in the means. OpenVINO's is over {len(shared)} of {len(models)}."


def _mean(rows: Sequence[Times]) -> Times:
    """For the contestants that are in every row."""
    names = set.intersection(*map(set, rows))
    return {name: geometric_mean(row[name] for row in rows) for name in names}


def _ratio_to_openvino(seconds: Times) -> str:
    return f"{seconds[OPENVINO.name] / seconds[INLOCO.name]:.2f}" if OPENVINO.name in seconds else MISSING


def _line(
    title: str, sizes: str, seconds: Times, peer: Contestant, target: float, contest: Contest
) -> dict[str, str]:
    def cell(name: str) -> str:
        return figure(seconds[name] * 1e3 if name in seconds else None, "ms")

    line = {"Model": title, "Input": sizes} | {
        each.name: cell(each.name) for each in (INLOCO, peer, OPENVINO)
    }
    line |= rating(seconds[INLOCO.name], [seconds[peer.name]] if peer.name in seconds else [], target)
    line["Ratio to OpenVINO"] = _ratio_to_openvino(seconds)
    for variant in contest.variants():
        line |= {variant.name: cell(variant.name), "Cost": cost(seconds[variant.name], seconds[INLOCO.name])}
    return line
