"""`torch.compile`, both returning its result and writing it into a given tensor."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.constants import ALPHA, BETA, BIAS, BORDER, HIGHEST, LOWEST, SCALE, SLOPE
from benchmarks.libraries import Forms, Spellings, Task
from benchmarks.libraries.torch import MEANS, SCALES, all_finite, assign, place


def pad(planes: Tensor) -> Tensor:
    return functional.pad(planes, [BORDER] * 4, mode="reflect")


SPELLINGS: Spellings = {
    # Not `x * 0`, which the compiler folds to 0.
    "check": [all_finite, lambda x: (x - x).sum().isfinite()],
    "assign": [assign],
    "chain": [lambda x: functional.leaky_relu(x * SCALE + BIAS, SLOPE).clamp(LOWEST, HIGHEST)],
    "softplus": [lambda x: functional.softplus(x * BETA) * ALPHA],
    "tan": [lambda x: x.tan()],
    "exp": [lambda x: x.exp()],
    "log": [lambda x: x.log()],
    "tanh": [lambda x: x.tanh()],
    "sin": [lambda x: x.sin()],
    "photo": [lambda x: pad((x.permute(2, 0, 1).float() - MEANS) * SCALES).contiguous()],
}


def writing(spelling: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda out, *arguments: out.copy_(spelling(*arguments))


def forms(task: Task) -> Forms:
    # Otherwise a call would first test the guards of earlier rows, and soon reach the limit on recompiling.
    torch.compiler.reset()
    arguments, out = place(task)
    # One compiler thread leaves no pool of processes starting up during the turns.
    compiled = partial(torch.compile, dynamic=False, fullgraph=True, options={"compile_threads": 1})
    result: Forms = {}
    for number, spelling in enumerate(SPELLINGS.get(task.work, [])):
        result[f"returning {number}"] = partial(compiled(spelling), *arguments)
        result[f"writing {number}"] = partial(compiled(writing(spelling)), out, *arguments)
    return result
