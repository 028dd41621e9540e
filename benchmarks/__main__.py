"""The command line."""

import argparse
import ast
import compileall
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import inloco
from benchmarks import (
    c_export,
    drop_in,
    everyday,
    first_result,
    generation,
    kernels,
    model_costs,
    models,
    pytorch,
    sparse,
    start_up,
)
from benchmarks.chart import Chart
from benchmarks.contest import Contest, Settings
from benchmarks.tables import table
from inloco._base.target import current_target
from inloco._base.threads import thread_count


class Section(NamedTuple):
    rows: Sequence[str]
    # Measures some of the rows, and gives blocks of Markdown.
    report: Callable[[Sequence[str], Contest], Iterator[str]]
    is_default: bool = True


# In the order that they run. Each is also a group.
SECTIONS = {
    "kernels": Section(kernels.ROWS, kernels.report),
    "sparse": Section(sparse.ROWS, sparse.report),
    "everyday": Section(everyday.ROWS, everyday.report),
    "first-result": Section(first_result.ROWS, first_result.report),
    "models": Section(models.ROWS, models.report),
    **{name: Section(each.rows, models.report, is_default=False) for name, each in models.ON_REQUEST.items()},
    "start-up": Section(start_up.ROWS, start_up.report),
    "new-shapes": Section(model_costs.SHAPE_ROWS, model_costs.report),
    "checked": Section(model_costs.CHECKED_ROWS, model_costs.report),
    "c": Section(c_export.ROWS, c_export.report, is_default=False),
    "drop-in": Section(drop_in.ROWS, drop_in.report, is_default=False),
    "generation": Section(generation.ROWS, generation.report, is_default=False),
    "pytorch": Section(pytorch.ROWS, pytorch.report, is_default=False),
}
# Under `all` these time a checked run too, so the section `checked` would only measure the models twice.
CHECKED_IN_ALL = ("kernels", "sparse", "models")
ROWS = [row for section in SECTIONS.values() for row in section.rows]
GROUPS = {name: section.rows for name, section in SECTIONS.items()} | {
    "tflite": models.TFLITE.rows,
    "all": [row for row in ROWS if row not in model_costs.CHECKED_ROWS],
}
PACKAGES = (
    "inloco",
    "llvmlite",
    "numpy",
    "numexpr",
    "numba",
    "torch",
    "jax",
    "onnxruntime",
    "onnxruntime-genai",
    "ai-edge-litert",
    "openvino",
    "scipy",
    "mkl",
)


def option(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    with suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(value)
    return name, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time inloco beside its peers.")
    names = ", ".join(dict.fromkeys([*ROWS, *GROUPS]))
    on_request = ", ".join(name for name, section in SECTIONS.items() if not section.is_default)
    parser.add_argument(
        "names",
        nargs="*",
        default=[name for name, section in SECTIONS.items() if section.is_default],
        metavar="ROW",
        help=f"{names} (default: everything but {on_request})",
    )
    parser.add_argument("--threads", type=int, default=thread_count(None), help="for every contestant")
    parser.add_argument("--rounds", type=int, help="turns of each contestant (default: 7)")
    parser.add_argument(
        "--size", type=float, default=1, help="a factor on the counts of elements and entries"
    )
    parser.add_argument("--quick", action="store_true", help="a smoke run: one round, no torch.compile")
    parser.add_argument(
        "--option",
        type=option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="also time inloco with this option of jit and load, and show what it costs",
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="SRC", help="another checkout's src folder, to compare starts with"
    )
    parser.add_argument(
        "--chart",
        type=Path,
        metavar="FILE.svg",
        help="draw the main rows, and keep their numbers in FILE.json",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ROWS and name not in GROUPS]:
        parser.error(f"no row is named {', '.join(unknown)}; choose from {names}")
    if arguments.rounds is None:
        arguments.rounds = 1 if arguments.quick else 7
    if not all(value > 0 for value in (arguments.threads, arguments.rounds, arguments.size)):
        parser.error("--threads, --rounds and --size must be above 0")
    if arguments.chart and arguments.chart.suffix != ".svg":
        parser.error("the file of --chart must end in .svg")
    return arguments


def processor() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.machine()


def describe(settings: Settings) -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    return (
        f"{processor()}; inloco's target: {current_target().name}; "
        f"threads: {settings.threads}; rounds: {settings.rounds}.\n{', '.join(versions)}.\n"
        "Figures are medians. A ratio is the fastest peer's time over inloco's."
    )


def caption(settings: Settings) -> str:
    scaled = "" if settings.size == 1 else f"; sizes times {settings.size:g}"
    return (
        f"{processor()} ({current_target().name}), {platform.system()}; "
        f"threads for each contestant: {settings.threads}; rounds: {settings.rounds}{scaled}."
    )


def run_section(name: str, rows: Sequence[str], settings: Settings) -> Contest:
    contest = Contest(settings)
    with contest.attempt(f"The section {name}"), closing(contest):
        for block in SECTIONS[name].report(rows, contest):
            print(f"\n{block}", flush=True)
    for note in contest.notes:
        print(f"\n{note}", flush=True)
    return contest


def run(names: Sequence[str], settings: Settings, chart_path: Path | None) -> list[str]:
    """Prints the tables, and gives what failed."""
    wanted = {row for name in names for row in GROUPS.get(name, [name])}
    checked = replace(settings, options=settings.options or model_costs.CHECKED.options)
    chart, durations, failures = Chart(caption(settings)), {}, []
    for name, section in SECTIONS.items():
        if not (rows := [row for row in section.rows if row in wanted]):
            continue
        start = time.perf_counter()
        contest = run_section(name, rows, checked if "all" in names and name in CHECKED_IN_ALL else settings)
        durations[name] = time.perf_counter() - start
        print(f"\nThe section {name} took {durations[name]:.0f} s.", flush=True)
        failures += contest.failures
        chart.comparisons += contest.comparisons
        # After each section, so that a run which is stopped leaves what it has.
        if chart_path:
            chart.save(chart_path.with_suffix(".json"))
    if len(durations) > 1:
        durations["Together"] = sum(durations.values())
        lines = [{"Section": name, "Minutes": f"{seconds / 60:.1f}"} for name, seconds in durations.items()]
        print(f"\n{table('The time of this run', lines)}", flush=True)
    if chart_path and chart.comparisons:
        chart.draw(chart_path)
    elif chart_path:
        failures.append("There is no chart: none of the measured rows belongs in it.")
    return failures


def main() -> None:
    given = parse_arguments()
    settings = Settings(
        given.threads, given.rounds, given.size, given.quick, dict(given.option), given.baseline
    )
    if given.chart and not find_spec("matplotlib"):
        sys.exit("--chart needs matplotlib, which the extra `benchmark` installs.")
    if given.chart and not given.chart.parent.is_dir():
        sys.exit(f"There is no folder {given.chart.parent} for the chart.")
    # pip does this when it installs a package, the peers included; a checkout may not have it.
    for folder in filter(None, (Path(inloco.__file__).parent, settings.baseline)):
        compileall.compile_dir(folder, quiet=2)
    print(describe(settings), flush=True)
    if failures := run(given.names, settings, given.chart):
        sys.exit("\n".join(["", *failures]))


if __name__ == "__main__":
    main()
