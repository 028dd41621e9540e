"""inloco, through a jitted call or a loaded model."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import inloco as il
from benchmarks import constants
from benchmarks.constants import ALPHA, BETA, BIAS, HIGHEST, LOWEST, PADDING, SCALE, SLOPE
from benchmarks.libraries import Feeds, Forms, ModelTask, Spellings, Task, placed

MEANS, SCALES = np.float32(constants.CHANNEL_MEANS), np.float32(constants.CHANNEL_SCALES)


def photo(x: Any) -> Any:
    planes = il.transpose((il.cast(x, "float32") - MEANS) * SCALES, (2, 0, 1))
    return il.pad(planes, PADDING, mode="reflect")


def assign(variable: Any, values: Any) -> Any:
    variable[constants.SLICE] = values
    return variable


SPELLINGS: Spellings = {
    "copy": [lambda x: il.copy(x)],
    "chain": [lambda x: il.clip(il.leaky_relu(x * SCALE + BIAS, SLOPE), LOWEST, HIGHEST)],
    "softplus": [lambda x: il.parametric_softplus(x, ALPHA, BETA)],
    "tan": [lambda x: il.tan(x)],
    "exp": [lambda x: il.exp(x)],
    "log": [lambda x: il.log(x)],
    "tanh": [lambda x: il.tanh(x)],
    "sin": [lambda x: il.sin(x)],
    "photo": [photo],
}


def load(path: str, options: Mapping[str, Any]) -> Callable[[Feeds], Feeds]:
    return il.load(path, **options).run


def _model_forms(task: ModelTask) -> Forms:
    """As for ONNX Runtime: an ordinary call, and one with the buffers bound beforehand."""
    program, outs = il.load(task.path, **task.options), task.buffers()
    binding = program.bind(task.feeds, out=outs)

    def bound() -> Feeds:
        binding.dispatch()
        return outs

    return {"run": lambda: program.run(task.feeds), "bound": bound}


def forms(task: Task | ModelTask) -> Forms:
    if isinstance(task, ModelTask):
        return _model_forms(task)
    out = placed(np.zeros(task.expected.shape, task.expected.dtype))
    arguments = tuple(map(placed, task.arguments))
    if task.work == "check":
        (x,) = arguments
        return {"directly": lambda: il.check_numerics(x, "x") is x}
    if task.work == "assign":
        variable, values = il.Variable(arguments[0]), arguments[1]
        assignment = il.jit(assign, **task.options)
        return {"jitted": lambda: assignment(variable, values)}
    (spelling,) = SPELLINGS[task.work]
    function = il.jit(spelling, **task.options)
    allocating: Forms = {"without": lambda: function(*arguments)} if task.also_allocating else {}
    return {"with out=": lambda: function(*arguments, out=out)} | allocating
