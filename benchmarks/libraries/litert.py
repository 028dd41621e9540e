"""LiteRT with XNNPACK, its default delegate, as an interpreter and as a compiled model."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.options import CpuOptions, Options

from benchmarks.libraries import Feeds, Forms, ModelTask


def _threads() -> int:
    # It reads no variable itself; this is the one that sets the other peers' threads.
    return int(os.environ["OMP_NUM_THREADS"])


def _open(path: str) -> Interpreter:
    interpreter = Interpreter(path, num_threads=_threads())
    interpreter.allocate_tensors()
    return interpreter


def _indices(details: list[dict[str, Any]]) -> dict[str, int]:
    return {each["name"]: each["index"] for each in details}


def _runner(interpreter: Interpreter) -> Callable[[Feeds], Feeds]:
    inputs, outputs = _indices(interpreter.get_input_details()), _indices(interpreter.get_output_details())

    def run(feeds: Feeds) -> Feeds:
        for name, array in feeds.items():
            interpreter.set_tensor(inputs[name], array)
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    return run


def load(path: str, _: Mapping[str, Any]) -> Callable[[Feeds], Feeds]:
    return _runner(_open(path))


def _compiled(task: ModelTask) -> Callable[[], Feeds]:
    model = CompiledModel.from_file(task.path, options=Options(cpu_options=CpuOptions(_threads())))
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    for buffer, array in zip(inputs, task.feeds.values(), strict=True):
        buffer.write(array)
    model.run_by_index(0, inputs, outputs)
    # Its buffers can be read only by copying, which is left out of the time.
    outs = {
        name: buffer.read(like.size, like.dtype.type).reshape(like.shape)
        for (name, like), buffer in zip(task.expected.items(), outputs, strict=True)
    }

    def run() -> Feeds:
        model.run_by_index(0, inputs, outputs)
        return outs

    return run


def forms(task: ModelTask) -> Forms:
    interpreter = _open(task.path)
    if not any(each["op_name"] == "DELEGATE" for each in interpreter._get_ops_details()):
        raise RuntimeError("XNNPACK took no part of the model")
    run = _runner(interpreter)
    run(task.feeds)
    # The inputs stay where that run put them. `invoke` refuses to run while there are views of the
    # outputs, for fear that they move, but with fixed shapes they do not.
    outs = {
        name: interpreter.tensor(index)()
        for name, index in _indices(interpreter.get_output_details()).items()
    }
    invoke = interpreter._interpreter.Invoke

    def bound() -> Feeds:
        invoke()
        return outs

    copying = _runner(_open(task.path))
    return {"run": lambda: copying(task.feeds), "bound": bound, "compiled": _compiled(task)}
