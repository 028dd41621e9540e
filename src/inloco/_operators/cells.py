"""Recurrent layers whose weights come gate by gate: an LSTM with projection and norms, and simpler ones.

Sequences are (steps, batch, features), and each weight matrix is (outputs, inputs).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from inloco._base.symbolic import Shape
from inloco._operators import normalisations, reductions
from inloco._operators.arithmetic import clip, sqrt
from inloco._operators.functions import sigmoid
from inloco._operators.joining import concatenate
from inloco._operators.matmuls import matmul
from inloco._operators.scan_loop import repeat
from inloco._operators.validation import check_shape
from inloco._operators.views import reshape
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor

Activation = Callable[[Tensor], Tensor]
_VARIANCE_FLOOR = 1e-8


class Gate(NamedTuple):
    weights: Tensor
    recurrent: Tensor
    bias: Tensor
    peephole: Tensor | None = None
    norm: Tensor | None = None

    def from_input(self, x: Tensor, h: Tensor, cells: Shape) -> Tensor:
        """The part that needs no state, for all steps at once."""
        check_shape("input weights", self.weights, (*cells, x.sizes[-1]))
        check_shape("recurrent weights", self.recurrent, (*cells, h.sizes[-1]))
        for name, vector in (("a bias", self.bias), ("a peephole", self.peephole), ("a norm", self.norm)):
            check_shape(name, vector, cells)
        sums = matmul(x, self.weights.T)
        return sums + self.bias if self.norm is None else sums

    def completed(self, part: Tensor, h: Tensor, c: Tensor) -> Tensor:
        sums = part + matmul(h, self.recurrent.T)
        sums = sums if self.peephole is None else sums + self.peephole * c
        if self.norm is None:
            return sums
        centred = normalisations.centred(sums, [sums.ndim - 1])
        deviation = sqrt(reductions.mean(centred * centred, -1, keepdims=True) + _VARIANCE_FLOOR)
        result: Tensor = centred / deviation * self.norm + self.bias
        return result


def _limited(x: Tensor, limit: float) -> Tensor:
    return clip(x, -limit, limit) if limit > 0 else x


def plain_layer(x: Tensor, h: Tensor, gate: Gate, activation: Activation, way: int = 1) -> list[Tensor]:
    """The outputs of all steps, and the last state."""

    def step(h: Tensor, part: Tensor) -> list[Tensor]:
        return [as_tensor(activation(gate.completed(part, h, h)), h.dtype)] * 2

    return repeat(x.sizes[0], step, [h], [(gate.from_input(x, h, h.sizes[1:]), way)], [way])[::-1]


def projected_lstm(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    gates: tuple[Gate | None, Gate, Gate, Gate],
    projection: tuple[Tensor | None, Tensor | None],
    activation: Activation,
    limits: tuple[float, float],
    way: int = 1,
) -> list[Tensor]:
    """The outputs of all steps, and the last two states.

    The gates are input, forget, cell and output; without the first, it is what the second leaves.
    `limits`, where positive, bound the cell state and the projection.
    """
    (entry, forget, cell, leave), (weights, bias) = gates, projection
    check_shape("the projection", weights, (h.sizes[1], c.sizes[1]))
    check_shape("the projection's bias", bias, h.sizes[1:])

    def step(h: Tensor, c: Tensor, *parts: Tensor) -> list[Tensor]:
        kept = sigmoid(forget.completed(parts[-3], h, c))
        taken = 1 - kept if entry is None else sigmoid(entry.completed(parts[0], h, c))
        new = _limited(kept * c + taken * activation(cell.completed(parts[-2], h, c)), limits[0])
        output = sigmoid(leave.completed(parts[-1], h, new)) * activation(new)
        if weights is not None:
            output = matmul(output, weights.T)
            output = _limited(output if bias is None else output + bias, limits[1])
        output = as_tensor(output, h.dtype)
        return [output, as_tensor(new, c.dtype), output]

    parts = [(each.from_input(x, h, c.sizes[1:]), way) for each in gates if each is not None]
    h, c, outputs = repeat(x.sizes[0], step, [h, c], parts, [way])
    return [outputs, h, c]


def filter_bank_step(x: Tensor, memory: Tensor, features: Tensor, taps: Tensor, rank: int) -> list[Tensor]:
    """One step of an SVDF layer: its sums, and the memory (batch, filters, taps) moved on."""
    check_shape("the time weights", taps, memory.sizes[1:])
    check_shape("the feature weights", features, (memory.sizes[1], x.sizes[1]))
    memory = concatenate([memory[..., 1:], matmul(x, features.T)[..., None]], -1)
    sums = reductions.sum(memory * taps, -1)
    return [reductions.sum(reshape(sums, (x.shape[0], -1, rank)), -1), memory]
