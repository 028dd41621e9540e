"""ONNX Runtime in a process of its own, where its memory can be told apart and its threads spin alone."""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from inloco._base.dtypes import Array
from inloco._base.errors import ArgumentError, UnsupportedError
from inloco._cli.measuring import Figures, Run, measure


def check_installed() -> None:
    if find_spec("onnxruntime") is None:
        raise ArgumentError("onnxruntime is not installed; `pip install onnxruntime` adds it")


def measure_peer(
    model: Path, feeds: Mapping[str, Array], threads: int, runs: int | None
) -> tuple[Figures, dict[str, Any]]:
    # -P keeps the working folder, which may hold anything, off the path of imports.
    ended = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((model, threads, runs)) + pickle.dumps(feeds),
        capture_output=True,
    )
    if ended.returncode:
        lines = ended.stderr.decode(errors="replace").strip().splitlines()
        reason = lines[-1] if lines else f"its process ended with status {ended.returncode}"
        raise UnsupportedError(f"onnxruntime could not run the model: {reason}")
    reply: tuple[Figures, dict[str, Any]] = pickle.loads(ended.stdout)
    return reply


def _serve() -> None:
    # Whatever the library prints must stay out of the reply.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    onnxruntime = import_module("onnxruntime")
    model, threads, runs = pickle.load(sys.stdin.buffer)

    def load() -> Run:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_outputs()]
        return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))

    try:
        reply = measure(load, lambda: pickle.load(sys.stdin.buffer), runs)
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
    with replies:
        pickle.dump(reply, replies)


if __name__ == "__main__":
    _serve()
