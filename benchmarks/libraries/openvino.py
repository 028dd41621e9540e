"""OpenVINO in float32, tuned for latency, both for any shape and compiled for the one at hand."""

import os
from collections.abc import Callable
from typing import Any

import openvino

from benchmarks.libraries import Feeds, Forms, ModelTask


def _form(core: Any, task: ModelTask, is_static: bool) -> Callable[[], Feeds]:
    model = core.read_model(task.path)
    if is_static:
        model.reshape({name: openvino.PartialShape(list(array.shape)) for name, array in task.feeds.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": int(os.environ["OMP_NUM_THREADS"]),
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    request.infer(task.feeds)
    # The inputs stay where that run put them, and while shapes are the same, so do the outputs.
    outs = {name: request.get_tensor(name).data for name in task.expected}

    def run() -> Feeds:
        request.infer(share_outputs=True)
        return outs

    return run


def forms(task: ModelTask) -> Forms:
    """Some models convert in only one of the two ways."""
    core, found, errors = openvino.Core(), {}, []
    for name, is_static in (("any shape", False), ("one shape", True)):
        try:
            found[name] = _form(core, task, is_static)
        except Exception as error:
            errors.append(error)
    if not found:
        raise RuntimeError(" ".join(str(errors[0]).split())[:300])
    return found
