"""The command line. It imports little until it has seen that the rest is there."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
KERNEL_ROWS = ("chain", "softplus", "tan", "exp64", "log64", "tanh64", "sin64", "photo", "check")
ROWS = (*KERNEL_ROWS, "minilm")
TESTS = {
    "cli": ("devices",),
    "compiler": ("attention", "checked_runs", "random_graphs"),
    "devices": ("calls", "cuda_libraries", "models", "opencl", "published", "variables"),
    "operators": ("reductions", "sequences", "strided_slice"),
    "schedule": ("gpu", "products"),
    "sparse": ("cases", "kernels"),
}
# The package that brings each module.
NEEDED = {"numpy": "numpy", "llvmlite": "llvmlite", "ml_dtypes": "ml_dtypes", "onnx": "onnx"}
NEEDED_BY_TESTS = {name: name for name in ("pytest", "onnxruntime", "scipy", "typer", "rich")}
NEEDED_BY_BENCHMARK = {"torch": "torch"}
MOST_TEST_PROCESSES = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description="Test inloco on a GPU, and time it beside PyTorch."
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)} (default: all)")
    parser.add_argument("--device", default="cuda", help="with opencl, PyTorch runs on the CPU")
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument("--rounds", type=int, default=7, help="turns of each contestant (default: 7)")
    parser.add_argument(
        "--size",
        type=float,
        action="append",
        help="a factor on the kernels' counts of elements; repeat it for several (default: 1 and 32)",
    )
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()
    arguments.size, arguments.rows = arguments.size or [1, 32], arguments.rows or ROWS
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"no row is named {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    if not all(0 < value < float("inf") for value in (arguments.rounds, *arguments.size)):
        parser.error("--rounds and --size must be above 0")
    if arguments.device == "cpu":
        parser.error("--device must name a GPU; `python -m benchmarks` times the CPU")
    return arguments


def require_everything(device: str, only: str | None) -> None:
    needed = NEEDED | {"tests": NEEDED_BY_TESTS, "benchmark": NEEDED_BY_BENCHMARK}.get(
        only, NEEDED_BY_TESTS | NEEDED_BY_BENCHMARK
    )
    if missing := [package for module, package in needed.items() if find_spec(module) is None]:
        sys.exit(f"Packages are missing: pip install {' '.join(missing)}")
    try:
        import inloco as il
    except ModuleNotFoundError as error:
        sys.exit(f"A package is missing: pip install {error.name}")
    try:
        il.jit(abs, device=device)
    except il.DeviceError as error:
        sys.exit(f"inloco cannot use {device}: {error}")
    if only != "tests" and device.startswith("cuda"):
        import torch

        if not torch.cuda.is_available():
            sys.exit(f"PyTorch {torch.__version__} cannot use CUDA; install a build that can.")


def run_tests(device: str) -> bool:
    files = [f"tests/{folder}/test_{name}.py" for folder, names in TESTS.items() for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--device", device, *files]
    if find_spec("xdist"):
        command += ["-n", "auto", "--maxprocesses", str(MOST_TEST_PROCESSES)]
    return subprocess.run(command, cwd=ROOT).returncode == 0


def run_benchmark(arguments: argparse.Namespace) -> bool:
    from benchmarks.gpu import kernels, minilm
    from benchmarks.gpu.contest import Contest

    contest = Contest(arguments.device, arguments.rounds, arguments.quick)
    print(f"\n{contest.describe()}", flush=True)
    if rows := [name for name in KERNEL_ROWS if name in arguments.rows]:
        for size in arguments.size:
            print(f"\n{kernels.report(rows, size, contest)}", flush=True)
    if "minilm" in arguments.rows:
        print(f"\n{minilm.report(contest)}", flush=True)
    for note in contest.notes:
        print(f"\n{note}")
    return not contest.has_failed


def main() -> None:
    arguments = parse_arguments()
    sys.path.insert(0, str(ROOT / "src"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))
    # JAX would take most of the GPU's memory in each process of the tests.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with tempfile.TemporaryDirectory(prefix="inloco-benchmark-") as folder:
        os.environ["INLOCO_CACHE_DIR"] = folder
        require_everything(arguments.device, arguments.only)
        have_passed = arguments.only == "benchmark" or run_tests(arguments.device)
        is_right = arguments.only == "tests" or run_benchmark(arguments)
    if not (have_passed and is_right):
        sys.exit("inloco failed in the benchmark." if have_passed else "Tests failed.")


if __name__ == "__main__":
    main()
