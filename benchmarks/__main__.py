"""The command line."""

import argparse
import ast
import platform
import re
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from benchmarks import (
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
from benchmarks.cases import CASES
from benchmarks.contest import Contest, Settings
from inloco._base.target import current_target
from inloco._base.threads import thread_count

SECTIONS = (
    kernels,
    sparse,
    everyday,
    first_result,
    models,
    start_up,
    model_costs,
    drop_in,
    generation,
    pytorch,
)
ROWS = [
    *(case.name for case in CASES),
    *sparse.ROWS,
    *everyday.ROWS,
    *first_result.ROWS,
    *models.ROWS,
    *start_up.ROWS,
    *model_costs.ROWS,
]
GROUPS = {
    "everyday": everyday.ROWS,
    "models": models.ROWS,
    "tflite": [model.name for model in models.TFLITE.models],
    "start-up": start_up.ROWS,
    "new-shapes": model_costs.SHAPE_ROWS,
    "checked": model_costs.CHECKED_ROWS,
    "drop-in": drop_in.ROWS,
    "generation": generation.ROWS,
    "pytorch": pytorch.ROWS,
} | {name: [model.name for model in family.models] for name, family in models.ON_REQUEST.items()}
ALL_ROWS = list(dict.fromkeys([*ROWS, *(row for rows in GROUPS.values() for row in rows)]))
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


def parse_arguments() -> tuple[list[str], Settings]:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time inloco beside its peers.")
    names = ", ".join([*ALL_ROWS, *GROUPS])
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help=f"{names} (default: all but drop-in, generation, pytorch, {', '.join(models.ON_REQUEST)})",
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
    arguments = parser.parse_args()
    rows = [row for name in arguments.rows for row in GROUPS.get(name, [name])]
    if unknown := [name for name in rows if name not in ALL_ROWS]:
        parser.error(f"no row is named {', '.join(unknown)}; choose from {names}")
    rounds = (1 if arguments.quick else 7) if arguments.rounds is None else arguments.rounds
    if not all(value > 0 for value in (arguments.threads, rounds, arguments.size)):
        parser.error("--threads, --rounds and --size must be above 0")
    settings = Settings(
        arguments.threads, rounds, arguments.size, arguments.quick, dict(arguments.option), arguments.baseline
    )
    return rows or ROWS, settings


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


def main() -> None:
    rows, settings = parse_arguments()
    print(describe(settings), flush=True)
    for section in SECTIONS:
        with closing(Contest(settings)) as contest:
            for block in section.report(rows, contest):
                print(f"\n{block}", flush=True)
            for note in contest.notes:
                print(f"\n{note}", flush=True)


if __name__ == "__main__":
    main()
