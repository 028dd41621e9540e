"""`inloco bench`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from inloco._base.counters import stats
from inloco._base.dtypes import Array
from inloco._base.threads import thread_count
from inloco._cli import peer
from inloco._cli.devices import device_name, spell_place
from inloco._cli.feeds import Feeds, Wishes, complete_feeds, describe_inputs, inputs_of, print_inputs
from inloco._cli.measuring import Figures, Run, measure
from inloco._cli.terminal import counted, print_table, showing_progress, spell_shape, spell_time
from inloco._dispatch.program import Program
from inloco._load import load
from inloco._tflite.identify import is_tflite
from inloco._tracing.options import OptionKeywords

# Imported beforehand, so that the figures are the model's alone.
_IMPORTED_ON_LOAD = ("llvmlite.binding", "ml_dtypes")


@dataclass(frozen=True)
class Difference:
    """How far one of inloco's outputs is from the peer's."""

    name: str
    shape: tuple[int, ...]
    peer_shape: tuple[int, ...]
    # None if the shapes differ, or the places of NaN and Inf.
    largest: float | None
    # Of the peer's finite values.
    range: float


@dataclass(frozen=True)
class Bench:
    inputs: list[dict[str, Any]]
    device: str
    threads: int
    kernels_compiled: int
    kernels_from_disk: int
    runtimes: dict[str, Figures]
    differences: list[Difference]


def bench_model(
    model: Path,
    signature: str | None,
    wishes: Wishes,
    options: OptionKeywords,
    runs: int | None,
    against: str | None,
) -> Bench:
    if against is not None:
        peer.check_usable(against, is_tflite(model))
    for name in (
        "inloco._tflite.loading" if is_tflite(model) else "inloco._onnx.loading",
        *_IMPORTED_ON_LOAD,
    ):
        import_module(name)
    # So is a GPU's driver started.
    device = device_name(options)
    program: Program
    feeds = Feeds()

    def start() -> Run:
        nonlocal program
        program = load(model, signature=signature, **options)
        return program.run

    def get_feeds() -> Mapping[str, Array]:
        nonlocal feeds
        feeds = complete_feeds(wishes, inputs_of(program, model))
        return feeds.arrays

    before = stats()
    with showing_progress():
        figures, results = measure(start, get_feeds, runs)
    compiled, cached = (stats()[name] - before[name] for name in ("kernels_compiled", "kernels_from_disk"))
    threads = thread_count(options.get("threads"))
    runtimes, differences = {"inloco": figures}, []
    if against is not None:
        native = {
            name: np.asarray(each, each.dtype.newbyteorder("="), "C") for name, each in feeds.arrays.items()
        }
        runtimes[against], expected = peer.measure_peer(against, model, signature, native, threads, runs)
        differences = [
            _difference(name, each, expected[name]) for name, each in results.items() if name in expected
        ]
    return Bench(describe_inputs(feeds), device, threads, compiled, cached, runtimes, differences)


def _difference(name: str, result: Array, expected: Array) -> Difference:
    own, theirs = (np.asarray(each, np.float64).ravel() for each in (result, expected))
    finite, largest = np.isfinite(theirs), None
    with np.errstate(over="ignore"):
        spread = float(np.ptp(theirs[finite])) if finite.any() else 0.0
        if (
            result.shape == expected.shape
            and np.array_equal(own[~finite], theirs[~finite], equal_nan=True)
            and np.isfinite(own[finite]).all()
        ):
            largest = float(np.abs(own[finite] - theirs[finite]).max(initial=0))
    return Difference(name, result.shape, expected.shape, largest, spread)


def print_json(bench: Bench) -> None:
    print(json.dumps(asdict(bench), indent=2))


def print_tables(bench: Bench) -> None:
    print_inputs(bench.inputs)
    *_, against = bench.runtimes
    headings = ["runtime", "load", "first run", *bench.runtimes["inloco"].latency_seconds, "memory", "runs"]
    rows = (
        [
            name,
            *map(spell_time, (each.load_seconds, each.first_run_seconds, *each.latency_seconds.values())),
            "-" if each.peak_bytes is None else f"{each.peak_bytes / 2**20:.0f} MiB",
            f"{each.runs:,}",
        ]
        for name, each in bench.runtimes.items()
    )
    print_table(headings, rows, range(1, len(headings)))
    if bench.differences:
        print()
        print_table(
            ["output", f"difference from {against}"],
            ([each.name, _spell_difference(each)] for each in bench.differences),
        )
    print(
        f"\nOn {spell_place(bench.device, bench.threads)}. "
        f"inloco compiled {counted(bench.kernels_compiled, 'kernel')} "
        f"and read {bench.kernels_from_disk:,} from its cache."
    )
    if len(bench.runtimes) > 1:
        own, theirs = (each.latency_seconds["p50"] for each in bench.runtimes.values())
        place = "" if bench.device == "cpu" else f" on {counted(bench.threads, 'CPU thread')}"
        print(f"At the median, {against}{place} takes {theirs / own:.2f} times as long as inloco.")


def _spell_difference(difference: Difference) -> str:
    if difference.shape != difference.peer_shape:
        return f"shape {spell_shape(difference.shape)} against {spell_shape(difference.peer_shape)}"
    if difference.largest is None:
        return "NaN or Inf in other places"
    if not difference.largest:
        return "none"
    share = f", {difference.largest / difference.range:.1e} of its range" if difference.range else ""
    return f"at most {difference.largest:.2g}{share}"
