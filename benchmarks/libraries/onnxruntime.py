"""ONNX Runtime, both through `run` and with its inputs and outputs bound beforehand."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import onnxruntime

from benchmarks.libraries import Feeds, Forms, ModelTask


def open_session(path: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # It reads no variable itself; this is the one that sets the other peers' threads.
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _runner(session: onnxruntime.InferenceSession) -> Callable[[Feeds], Feeds]:
    names = [each.name for each in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def load(path: str, _: Mapping[str, Any]) -> Callable[[Feeds], Feeds]:
    return _runner(open_session(path))


def forms(task: ModelTask) -> Forms:
    session, outs = open_session(task.path), task.buffers()
    run, binding = _runner(session), session.io_binding()
    for name, array in task.feeds.items():
        binding.bind_cpu_input(name, array)
    for name, out in outs.items():
        binding.bind_output(name, "cpu", 0, out.dtype.type, out.shape, out.ctypes.data)

    def bound() -> Feeds:
        session.run_with_iobinding(binding)
        return outs

    return {"run": lambda: run(task.feeds), "bound": bound}
