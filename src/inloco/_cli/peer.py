"""Another runtime in a process of its own, where its memory can be told apart and its threads spin alone."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from inloco._base.dtypes import Array
from inloco._base.errors import ArgumentError, UnsupportedError
from inloco._cli.measuring import Figures, Run, measure


@dataclass(frozen=True)
class _Runtime:
    package: str
    module: str
    reads_tflite: bool
    # Takes the module, the model, its signature and the number of threads.
    load: Callable[[ModuleType, Path, str | None, int], Run]


def _load_onnxruntime(library: ModuleType, model: Path, _: str | None, threads: int) -> Run:
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = library.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def _load_litert(library: ModuleType, model: Path, signature: str | None, threads: int) -> Run:
    """With XNNPACK, its default."""
    interpreter = library.Interpreter(str(model), num_threads=threads)
    interpreter.allocate_tensors()
    if signature is not None:
        runner = interpreter.get_signature_runner(signature)
        return lambda feeds: runner(**feeds)
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    shapes = [tuple(each["shape"]) for each in inputs]

    def run(feeds: Mapping[str, Array]) -> dict[str, Any]:
        if (wanted := [feeds[each["name"]].shape for each in inputs]) != shapes:
            for each, shape in zip(inputs, wanted, strict=True):
                interpreter.resize_tensor_input(each["index"], shape)
            interpreter.allocate_tensors()
            shapes[:] = wanted
        for each in inputs:
            interpreter.set_tensor(each["index"], feeds[each["name"]])
        interpreter.invoke()
        return {each["name"]: interpreter.get_tensor(each["index"]) for each in outputs}

    return run


_RUNTIMES = {
    "onnxruntime": _Runtime("onnxruntime", "onnxruntime", False, _load_onnxruntime),
    "litert": _Runtime("ai-edge-litert", "ai_edge_litert.interpreter", True, _load_litert),
}


def check_usable(name: str, is_tflite: bool) -> None:
    runtime = _RUNTIMES[name]
    if runtime.reads_tflite != is_tflite:
        kind, other = ("a", "litert") if is_tflite else ("not a", "onnxruntime")
        raise ArgumentError(f"the model is {kind} TFLite file, so it is timed --against {other}")
    if find_spec(runtime.module.partition(".")[0]) is None:
        raise ArgumentError(f"{name} is not installed; `pip install {runtime.package}` adds it")


def measure_peer(
    name: str, model: Path, signature: str | None, feeds: Mapping[str, Array], threads: int, runs: int | None
) -> tuple[Figures, dict[str, Any]]:
    # -P keeps the working folder, which may hold anything, off the path of imports.
    ended = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((name, model, signature, threads, runs)) + pickle.dumps(feeds),
        capture_output=True,
    )
    if ended.returncode:
        lines = ended.stderr.decode(errors="replace").strip().splitlines()
        reason = lines[-1] if lines else f"its process ended with status {ended.returncode}"
        raise UnsupportedError(f"{name} could not run the model: {reason}")
    reply: tuple[Figures, dict[str, Any]] = pickle.loads(ended.stdout)
    return reply


def _serve() -> None:
    # Whatever the library prints must stay out of the reply.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    name, model, signature, threads, runs = pickle.load(sys.stdin.buffer)
    runtime = _RUNTIMES[name]
    load = partial(runtime.load, import_module(runtime.module), model, signature, threads)
    try:
        reply = measure(load, lambda: pickle.load(sys.stdin.buffer), runs)
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
    with replies:
        pickle.dump(reply, replies)


if __name__ == "__main__":
    _serve()
