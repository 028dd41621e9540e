"""Recurrent layers. After its outputs, each gives the new values of the variable tensors that it reads.

Weights come gate by gate, as (outputs, inputs). Inside, sequences are (steps, batch, features).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from inloco._base.errors import ModelError, UnsupportedError
from inloco._base.symbolic import Shape
from inloco._models.arguments import Converter
from inloco._operators import reductions
from inloco._operators.arithmetic import clip, sqrt
from inloco._operators.functions import sigmoid
from inloco._operators.joining import concatenate
from inloco._operators.matmuls import matmul
from inloco._operators.normalisations import centred
from inloco._operators.recurrent import lstm_cell
from inloco._operators.scan_loop import repeat
from inloco._operators.validation import check_shape
from inloco._operators.views import reshape, swapaxes
from inloco._tflite.converters.elementwise import activated
from inloco._tflite.converters.layers import check_rank, check_real
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor

Operands = Sequence[Tensor | None]
_VARIANCE_FLOOR = 1e-8


class _Gate(NamedTuple):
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
        deviations = centred(sums, [sums.ndim - 1])
        spread = sqrt(reductions.mean(deviations * deviations, -1, keepdims=True) + _VARIANCE_FLOOR)
        result: Tensor = deviations / spread * self.norm + self.bias
        return result


def _given(operands: Operands) -> list[Tensor]:
    present = [each for each in operands if each is not None]
    if len(present) < len(operands):
        raise ModelError("an input that it needs is left out")
    return present


def _by_steps(x: Tensor, time_major: bool) -> Tensor:
    check_rank(3, input=x)
    return x if time_major else swapaxes(x, 0, 1)


def _rows(state: Tensor, steps: Tensor) -> Tensor:
    return reshape(state, (steps.shape[1], -1))


def _lstm_layer(
    x: Tensor,
    weights: Operands,
    states: Operands,
    norms: Operands,
    code: int,
    limits: tuple[float, float],
    way: int,
) -> list[Tensor]:
    """`weights` are 4 for the input, 4 recurrent, 3 peepholes, 4 biases and 2 for the projection.

    `limits`, where positive, bound the cell state and the projection.
    """
    check_real(x, *weights, *states, *norms)
    peepholes, (projection, bias) = (*weights[8:10], None, weights[10]), weights[15:]
    derived, activation, gates = "input" if weights[0] is None else "", partial(activated, code=code), {}
    for at, name in enumerate(("input", "forget", "cell", "output")):
        if name != derived:
            own, recurrent, shift = _given([weights[at], weights[4 + at], weights[11 + at]])
            gates[name] = _Gate(own, recurrent, shift, peepholes[at], norms[at] if norms else None)
    stored = _given(states)
    h, c = (_rows(each, x) for each in stored)
    check_shape("the projection", projection, (h.sizes[1], c.sizes[1]))
    check_shape("the projection's bias", bias, h.sizes[1:])

    def step(h: Tensor, c: Tensor, *parts: Tensor) -> list[Tensor]:
        def gate(name: str, memory: Tensor) -> Tensor:
            sums = gates[name].completed(parts[list(gates).index(name)], h, memory)
            return activation(sums) if name == "cell" else sigmoid(sums)

        output, memory = lstm_cell(gate, c, activation, derived, limits[0])
        if projection is not None:
            output = matmul(output, projection.T)
            output = output if bias is None else output + bias
            output = clip(output, -limits[1], limits[1]) if limits[1] > 0 else output
        output = as_tensor(output, h.dtype)
        return [output, as_tensor(memory, c.dtype), output]

    parts = [(each.from_input(x, h, c.sizes[1:]), way) for each in gates.values()]
    h, c, outputs = repeat(x.sizes[0], step, [h, c], parts, [way])
    return [outputs, reshape(h, stored[0].shape), reshape(c, stored[1].shape)]


def _sequence_lstm(
    x: Tensor,
    *rest: Tensor | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    diagonal_recurrent_tensors: bool = False,
) -> list[Tensor]:
    if diagonal_recurrent_tensors:
        raise UnsupportedError("diagonal recurrent weights are not supported")
    if len(rest) not in (19, 23):
        raise ModelError(f"it must have 20 or 24 inputs, not {len(rest) + 1}")
    outputs, *states = _lstm_layer(
        _by_steps(x, time_major),
        rest[:17],
        rest[17:19],
        rest[19:],
        fused_activation_function,
        (cell_clip, proj_clip),
        1,
    )
    return [_by_steps(outputs, time_major), *states]


def _lstm(
    x: Tensor, *rest: Tensor | None, fused_activation_function: int, cell_clip: float, proj_clip: float
) -> list[Tensor]:
    check_rank(2, input=x)
    outputs, *states = _sequence_lstm(
        x[None],
        *rest,
        fused_activation_function=fused_activation_function,
        cell_clip=cell_clip,
        proj_clip=proj_clip,
        time_major=True,
    )
    return [outputs[0], *states]


def _both_ways(
    forward: list[Tensor], backward: list[Tensor], time_major: bool, merges: bool, auxiliary: Operands
) -> list[Tensor]:
    if any(each is not None and 0 not in each.sizes for each in auxiliary):
        raise UnsupportedError("an auxiliary input is not supported")
    outputs = [_by_steps(each[0], time_major) for each in (forward, backward)]
    return [*([concatenate(outputs, -1)] if merges else outputs), *forward[1:], *backward[1:]]


def _bidirectional_lstm(
    x: Tensor,
    *rest: Tensor | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    merge_outputs: bool,
) -> list[Tensor]:
    steps, settings = _by_steps(x, time_major), (fused_activation_function, (cell_clip, proj_clip))
    forward = _lstm_layer(steps, rest[:17], rest[34:36], (), *settings, 1)
    backward = _lstm_layer(steps, rest[17:34], rest[36:38], (), *settings, -1)
    return _both_ways(forward, backward, time_major, merge_outputs, rest[38:])


def _rnn_layer(x: Tensor, operands: Operands, code: int, way: int = 1) -> list[Tensor]:
    check_real(x, *operands)
    weights, recurrent, bias, stored = _given(operands)
    gate, h = _Gate(weights, recurrent, bias), _rows(stored, x)

    def step(h: Tensor, part: Tensor) -> list[Tensor]:
        return [as_tensor(activated(gate.completed(part, h, h), code), h.dtype)] * 2

    last, outputs = repeat(x.sizes[0], step, [h], [(gate.from_input(x, h, h.sizes[1:]), way)], [way])
    return [outputs, reshape(last, stored.shape)]


def _rnn(
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor, h: Tensor, *, fused_activation_function: int
) -> list[Tensor]:
    outputs, last = _rnn_layer(_by_steps(x[None], True), (w, r, bias, h), fused_activation_function)
    return [outputs[0], last]


def _sequence_rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor,
    h: Tensor,
    *,
    fused_activation_function: int,
    time_major: bool,
) -> list[Tensor]:
    outputs, last = _rnn_layer(_by_steps(x, time_major), (w, r, bias, h), fused_activation_function)
    return [_by_steps(outputs, time_major), last]


def _bidirectional_rnn(
    x: Tensor, *rest: Tensor | None, fused_activation_function: int, time_major: bool, merge_outputs: bool
) -> list[Tensor]:
    forward = _rnn_layer(_by_steps(x, time_major), rest[:4], fused_activation_function)
    backward = _rnn_layer(_by_steps(x, time_major), rest[4:8], fused_activation_function, -1)
    return _both_ways(forward, backward, time_major, merge_outputs, rest[8:])


def _svdf(
    x: Tensor, features: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor, *, rank: int
) -> list[Tensor]:
    check_rank(2, input=x, weights=taps)
    check_real(x, features, taps, bias, state)
    memory = reshape(state, (x.shape[0], *taps.shape))
    check_shape("the feature weights", features, (taps.sizes[0], x.sizes[1]))
    memory = concatenate([memory[..., 1:], matmul(x, features.T)[..., None]], -1)
    sums = reductions.sum(reshape(reductions.sum(memory * taps, -1), (x.shape[0], -1, rank)), -1)
    return [sums if bias is None else sums + bias, reshape(memory, state.shape)]


CONVERTERS: dict[str, Converter] = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": _bidirectional_lstm,
    "BIDIRECTIONAL_SEQUENCE_RNN": _bidirectional_rnn,
    "LSTM": _lstm,
    "RNN": _rnn,
    "SVDF": _svdf,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _sequence_lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _sequence_rnn,
}
# The places of the variable tensors among the inputs.
STATES = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": (35, 36, 37, 38),
    "BIDIRECTIONAL_SEQUENCE_RNN": (4, 8),
    "LSTM": (18, 19),
    "RNN": (4,),
    "SVDF": (4,),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (18, 19),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (4,),
}
