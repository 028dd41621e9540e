"""Published models beside their format's own runtime and OpenVINO."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from benchmarks import jobs
from benchmarks.chart import LOAD
from benchmarks.contest import INLOCO, Contest, Contestant, best
from benchmarks.libraries import ModelTask
from benchmarks.published.catalogue import (
    EXPORTS,
    MEDIAPIPE_MODELS,
    MODELS,
    RESNET,
    TFLITE_MODELS,
    Model,
    Sizes,
)
from benchmarks.published.matching import reference
from benchmarks.published.tools import TOOLED_MODELS
from benchmarks.tables import cost, figure, rating, table


@dataclass(frozen=True)
class Family:
    """Models of one format, which have a table of their own."""

    title: str
    models: Sequence[Model]
    # The runtime that judges results.
    peer: Contestant
    # For the ratio to the faster of that and OpenVINO.
    target: float
    # What fetching the models and making their inputs needs.
    packages: Sequence[str]

    @property
    def rows(self) -> list[str]:
        return [model.name for model in self.models]


ONNX = Family(
    "ONNX",
    MODELS,
    Contestant("ONNX Runtime", "onnxruntime", "onnxruntime"),
    1.25,
    ("huggingface_hub", "safetensors", "scikit-image", "tokenizers"),
)
TFLITE = Family(
    "TFLite", TFLITE_MODELS, Contestant("LiteRT", "ai-edge-litert", "litert"), 1.25, ("scikit-image",)
)
FAMILIES = (ONNX, TFLITE)
ROWS = (*ONNX.rows, *TFLITE.rows)
OWN_TARGETS, MEAN_TARGET = {RESNET.name: 1.5}, 1.7
# These run only when named, alone or as a group.
ON_REQUEST = {
    "mediapipe": replace(TFLITE, title="MediaPipe's other", models=MEDIAPIPE_MODELS, target=1),
    "exports": Family("Exported", EXPORTS, ONNX.peer, 1, ("onnxscript", "scikit-image", "timm")),
    "tools": Family(
        "Optimised and quantised", TOOLED_MODELS, ONNX.peer, 1, (*ONNX.packages, "onnx-ir", "sympy")
    ),
}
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
    ratios: dict[str, float] = {}
    for family in (*FAMILIES, *ON_REQUEST.values()):
        models = [model for model in family.models if model.name in rows]
        if models and can_run(family, contest):
            lines, times = [], {}
            for model in models:
                with contest.attempt(model.name):
                    timed = {
                        sizes: _time(model, sizes, family.peer, contest) for sizes in sorted(model.timed)
                    }
                    lines += [_line(family, model, *each, contest) for each in timed.items()]
                    title = model.title + f" at {spell(model.timed[0])}" * (len(timed) > 1)
                    times[title] = timed[model.timed[0]]
                    ratios[model.name] = geometric_mean(
                        min(_peers(seconds, family)) / seconds[INLOCO.name] for seconds in timed.values()
                    )
            _chart(family, times, contest)
            yield table(f"{family.title} models", lines)
    if ratios.keys() >= set(ROWS):
        mean = geometric_mean(ratios[name] for name in ROWS)
        line = {"Models": str(len(ROWS))} | rating(1, [mean], MEAN_TARGET)
        yield table("Geometric mean, in which each model weighs the same", [line])


def _chart(family: Family, times: Mapping[str, Times], contest: Contest) -> None:
    """The main models each have a line, and the other families their mean."""
    if family in FAMILIES:
        for title, seconds in times.items():
            contest.chart(LOAD, title, seconds)
    else:
        contest.chart(LOAD, f"{family.title} models", *times.values())


def _time(model: Model, sizes: Sizes, peer: Contestant, contest: Contest) -> Times:
    contestants = [INLOCO, *contest.variants(), peer]
    contestants += [OPENVINO] * contest.has(OPENVINO.package, OPENVINO.name)
    task = task_for(model, sizes, peer, contest)
    return best(contest.time([(each, task) for each in contestants])[task.work])


def _peers(seconds: Times, family: Family) -> list[float]:
    return [seconds[each.name] for each in (family.peer, OPENVINO) if each.name in seconds]


def _line(family: Family, model: Model, sizes: Sizes, seconds: Times, contest: Contest) -> dict[str, str]:
    def cell(name: str) -> str:
        return figure(seconds[name] * 1e3 if name in seconds else None, "ms")

    line = {"Model": model.title, "Input": spell(sizes)}
    line |= {each.name: cell(each.name) for each in (INLOCO, family.peer, OPENVINO)}
    line |= rating(seconds[INLOCO.name], _peers(seconds, family), OWN_TARGETS.get(model.name, family.target))
    for variant in contest.variants():
        line |= {variant.name: cell(variant.name), "Cost": cost(seconds[variant.name], seconds[INLOCO.name])}
    return line
