"""PyTorch's eager operators, in place wherever they can be."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import constants
from benchmarks.constants import ALPHA, BETA, BIAS, BORDER, HIGHEST, LOWEST, SCALE, SLOPE
from benchmarks.libraries import Forms, Spellings, Task

torch.set_grad_enabled(False)
MEANS = torch.tensor(constants.CHANNEL_MEANS).reshape(3, 1, 1)
SCALES = torch.tensor(constants.CHANNEL_SCALES).reshape(3, 1, 1)
BIAS_TENSOR = torch.tensor(BIAS)


def copy(x: Tensor, out: Tensor) -> Tensor:
    return out.copy_(x)


def chain(x: Tensor, out: Tensor) -> Tensor:
    return functional.leaky_relu_(torch.add(BIAS_TENSOR, x, alpha=SCALE, out=out), SLOPE).clamp_(
        LOWEST, HIGHEST
    )


def softplus(x: Tensor, out: Tensor) -> Tensor:
    return functional.softplus(x, BETA, out=out).mul_(ALPHA * BETA)


def softplus_by_steps(x: Tensor, out: Tensor) -> Tensor:
    return torch.mul(x, BETA, out=out).exp_().log1p_().mul_(ALPHA)


def photo(x: Tensor, out: Tensor) -> Tensor:
    return (
        out.copy_(functional.pad(x.permute(2, 0, 1), [BORDER] * 4, mode="reflect")).sub_(MEANS).mul_(SCALES)
    )


def assign(variable: Tensor, values: Tensor, out: Tensor | None = None) -> Tensor:
    variable[constants.SLICE] = values
    return variable


def all_finite(x: Tensor, out: Tensor | None = None) -> Tensor:
    return x.isfinite().all()


def finite_extremes(x: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.stack(x.aminmax()).isfinite().all()


SPELLINGS: Spellings = {
    "check": [all_finite, finite_extremes],
    "assign": [assign],
    "copy": [copy],
    "chain": [chain],
    "softplus": [softplus, softplus_by_steps],
    "tan": [torch.tan],
    "exp": [torch.exp],
    "log": [torch.log],
    "tanh": [torch.tanh],
    "sin": [torch.sin],
    "photo": [photo],
}


def place(task: Task) -> tuple[list[Tensor], Tensor]:
    """The arguments and a tensor for the result, in memory that PyTorch allocated."""
    return [torch.tensor(each) for each in task.arguments], torch.tensor(task.expected).contiguous().zero_()


def forms(task: Task) -> Forms:
    arguments, out = place(task)
    return {each.__name__: partial(each, *arguments, out=out) for each in SPELLINGS.get(task.work, [])}
