"""ONNX Runtime, both through `run` and with its inputs and output bound beforehand."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.libraries import Feeds, Forms, Task

IMPORTED_ON_LOAD = ()


def open_session(path: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # It reads no variable itself; this is the one that sets the other peers' threads.
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def load(path: str, _: Mapping[str, Any]) -> Callable[[Feeds], np.ndarray]:
    session = open_session(path)
    return lambda feeds: session.run(None, feeds)[0]


def forms(task: Task) -> Forms:
    path, feeds = task.arguments
    session, out = open_session(path), np.empty(task.expected.shape, task.expected.dtype)
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output(session.get_outputs()[0].name, "cpu", 0, out.dtype.type, out.shape, out.ctypes.data)

    def bound() -> np.ndarray:
        session.run_with_iobinding(binding)
        return out

    return {"run": lambda: session.run(None, feeds)[0], "bound": bound}
