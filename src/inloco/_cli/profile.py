"""`inloco profile`."""

import json
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from inloco._base.destinations import check_destination, replacing
from inloco._base.target import current_target
from inloco._base.threads import thread_count
from inloco._cli.devices import device_name, spell_place
from inloco._cli.feeds import Wishes, complete_feeds, describe_inputs, inputs_of, print_inputs, sources_of
from inloco._cli.measuring import repeats
from inloco._cli.terminal import counted, print_table, showing_progress, spell_time
from inloco._compiler.profiling import Piece, keeping_plans, pieces_of
from inloco._compiler.roofline import Roofline
from inloco._load import read_model
from inloco._runtime import timing
from inloco._runtime.timing import Span, Timed
from inloco._schedule.stage import Stage, plain, walk
from inloco._tracing.options import OptionKeywords, Options

# Longer lists of operators and nodes are cut short in the table.
_NAMES_SHOWN = 6

_Stages = tuple[Stage, ...]
_Timing = tuple[Piece, Span]


@dataclass(frozen=True)
class Row:
    """One kernel's part in a run. If it is called several times, the figures are totals."""

    number: int
    kind: str
    nodes: list[dict[str, str]]
    calls: int
    # 0 on a GPU.
    threads: int
    seconds: float
    operations: int
    bytes: int
    # The least times that the processor's peak and its bandwidth allow. 0 on a GPU.
    arithmetic_seconds: float
    memory_seconds: float


@dataclass(frozen=True)
class Profile:
    inputs: list[dict[str, Any]]
    device: str
    threads: int
    runs: int
    # The median of whole runs, with the time between kernels.
    run_seconds: float
    kernels: list[Row]
    # Operations a second by type, and bytes a second by the size of the working set. Empty on a GPU.
    peaks: dict[str, float]
    bandwidths: dict[int, float]


def profile_model(
    model: Path,
    signature: str | None,
    wishes: Wishes,
    options: OptionKeywords,
    runs: int | None,
    trace: Path | None,
) -> Profile:
    @cache
    def pieces(call: Timed) -> list[Piece]:
        return pieces_of(plans[call.artifact], call.sizes, call.array_bytes)

    def timed_pieces() -> list[_Timing]:
        return [(pieces(each.call)[each.piece], each) for each in spans]

    with showing_progress(), timing.recording() as spans, keeping_plans() as plans:
        # Past the cache, which keeps no plans.
        program = read_model(model, None, signature, Options.of(options)).program()
        declared = inputs_of(program, model)
        if trace is not None:
            files = (path for _, path in sources_of(wishes.inputs, declared))
            check_destination(trace, ".json", [model, *files])
        feeds = complete_feeds(wishes, declared)
        # These compile, and settle the memory.
        program.run(feeds.arrays)
        program.run(feeds.arrays)
        walls: list[float] = []
        times: dict[_Stages, list[int]] = defaultdict(list)
        for _ in repeats(runs):
            spans.clear()
            start = time.perf_counter()
            program.run(feeds.arrays)
            walls.append(time.perf_counter() - start)
            spent: Counter[_Stages] = Counter()
            for piece, span in timed_pieces():
                spent[piece.stages] += span.end - span.start
            for stages, nanoseconds in spent.items():
                times[stages].append(nanoseconds)
    calls_of: dict[_Stages, list[_Timing]] = defaultdict(list)
    for piece, span in timed_pieces():
        calls_of[piece.stages].append((piece, span))
    device, threads = device_name(options), thread_count(options.get("threads"))
    roofline = Roofline(current_target(), threads)
    constant_bytes = sum(
        tally.constant_bytes for (piece, _), *_ in calls_of.values() for tally, _ in piece.tallies
    )

    def least_seconds(calls: Sequence[_Timing]) -> tuple[float, float]:
        arithmetic = memory = 0.0
        for tally, turns in (each for piece, _ in calls for each in piece.tallies if device == "cpu"):
            computing, moving = roofline.least_seconds(tally, constant_bytes)
            arithmetic, memory = arithmetic + turns * computing, memory + turns * moving
        return arithmetic, memory

    rows = {
        stages: _row(number, kernels, statistics.median(times[stages]) / 1e9, least_seconds(kernels))
        for number, (stages, kernels) in enumerate(calls_of.items(), 1)
    }
    if trace is not None:
        _write_trace(trace, timed_pieces(), rows)
    return Profile(
        describe_inputs(feeds),
        device,
        threads,
        len(walls),
        statistics.median(walls),
        list(rows.values()),
        {dtype.name: peak for dtype, peak in roofline.peaks.items()},
        dict(sorted(roofline.bandwidths.items())),
    )


def _row(number: int, calls: Sequence[_Timing], seconds: float, least_seconds: tuple[float, float]) -> Row:
    stages, is_loop, _ = calls[0][0]
    origins = dict.fromkeys(origin for stage in stages for origin in stage.origins)
    return Row(
        number,
        "loop" if is_loop else "chain" if len(stages) > 1 else _kind(stages[0]),
        [{"name": each.name or each.place, "operator": each.operator} for each in origins],
        len(calls),
        max(span.threads for _, span in calls),
        seconds,
        sum(piece.operations for piece, _ in calls),
        sum(piece.bytes for piece, _ in calls),
        *least_seconds,
    )


def _kind(stage: Stage) -> str:
    terms = walk(plain(stage.stores))
    for each in terms:
        if each.kind == "opaque":
            return str(each.detail.name)
    kinds = {each.kind for each in terms}
    names = {"reduce": "reduction", "lookup": "indexing", "map": "element-wise"}
    return next((name for kind, name in names.items() if kind in kinds), "copy")


def _write_trace(path: Path, timings: Sequence[_Timing], rows: dict[_Stages, Row]) -> None:
    events = [
        {
            "name": _operators(rows[piece.stages]) or "copy",
            "cat": rows[piece.stages].kind,
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "ts": (span.start - timings[0][1].start) / 1e3,
            "dur": (span.end - span.start) / 1e3,
            "args": {
                "kernel": rows[piece.stages].number,
                "nodes": [node["name"] for node in rows[piece.stages].nodes],
                "threads": span.threads,
                "operations": piece.operations,
                "bytes": piece.bytes,
            },
        }
        for piece, span in timings
    ]
    with replacing(path) as temporary, temporary.open("x", encoding="ascii") as file:
        json.dump({"traceEvents": events, "displayTimeUnit": "ns"}, file)


def print_json(profile: Profile) -> None:
    print(json.dumps(asdict(profile), indent=2))


def print_tables(profile: Profile, limit: int, in_order: bool) -> None:
    kernels = profile.kernels
    total = sum(row.seconds for row in kernels)

    def figures(rows: Sequence[Row]) -> list[str]:
        seconds = sum(row.seconds for row in rows)
        amounts = (sum(row.operations for row in rows), sum(row.bytes for row in rows))
        rates = (f"{amount / seconds / 1e9:.1f}" if amount and seconds else "-" for amount in amounts)
        least = sum(max(row.arithmetic_seconds, row.memory_seconds) for row in rows)
        reached = f"{least / seconds:.0%}" if least and seconds else "-"
        return [spell_time(seconds), f"{seconds / total if total else 0:.1%}", *rates, reached]

    print_inputs(profile.inputs)
    listed = (kernels if in_order else sorted(kernels, key=lambda row: -row.seconds))[: limit or None]
    headings = ["time", "share", "GFLOP/s", "GB/s", "of limit"]
    print_table(
        ["kernel", *headings, "limit", "threads", "kind", "operators", "nodes"],
        (
            [
                row.number,
                *figures([row]),
                _limit(row),
                row.threads or "-",
                row.kind + (f" x{row.calls}" if row.calls > 1 else ""),
                _operators(row),
                _nodes(row),
            ]
            for row in listed
        ),
        range(8),
    )
    if len(listed) < len(kernels):
        print(f"and {len(kernels) - len(listed)} more; --rows 0 lists all")
    kinds: dict[str, list[Row]] = defaultdict(list)
    for row in kernels:
        kinds[row.kind].append(row)
    totals = sorted(kinds.items(), key=lambda item: -sum(row.seconds for row in item[1]))
    print()
    print_table(
        ["kind", "kernels", *headings],
        ([kind, len(rows), *figures(rows)] for kind, rows in [*totals, ("all", kernels)]),
        range(1, 7),
    )
    print(
        f"\nMedians of {counted(profile.runs, 'run')} on {spell_place(profile.device, profile.threads)}. "
        f"With the time between kernels, a profiled run takes {spell_time(profile.run_seconds)}."
    )
    if profile.peaks and profile.bandwidths:
        peaks = ", ".join(f"{peak / 1e9:.0f} GFLOP/s in {name}" for name, peak in profile.peaks.items())
        sizes = dict.fromkeys((min(profile.bandwidths), max(profile.bandwidths)))
        rates = ", ".join(
            f"{profile.bandwidths[size] / 1e9:.0f} GB/s within {size >> 10:,} KiB" for size in sizes
        )
        print(f"Measured limits: {peaks}; {rates}.")


def _limit(row: Row) -> str:
    if not row.memory_seconds:
        return "-"
    return "peak" if row.arithmetic_seconds > row.memory_seconds else "memory"


def _operators(row: Row) -> str:
    counts = Counter(node["operator"] for node in row.nodes)
    names = [name if count == 1 else f"{name} x{count}" for name, count in counts.items()]
    return ", ".join(names if len(names) <= _NAMES_SHOWN else [*names[: _NAMES_SHOWN - 1], "...", names[-1]])


def _nodes(row: Row) -> str:
    names = [node["name"] for node in row.nodes]
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} ... {names[-1]}"
