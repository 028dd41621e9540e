"""Recurrent layers. After its outputs, each gives the new values of the variable tensors that it reads."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from inloco._base.errors import ModelError, UnsupportedError
from inloco._models.arguments import Converter
from inloco._operators import cells
from inloco._operators.joining import concatenate
from inloco._operators.views import reshape, swapaxes
from inloco._tflite.converters.elementwise import activated
from inloco._tflite.converters.layers import check_rank, check_real
from inloco._tracing.tensor import Tensor

Operands = Sequence[Tensor | None]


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
    """`weights` are 4 for the input, 4 recurrent, 3 peepholes, 4 biases and 2 for the projection."""
    check_real(x, *weights, *states, *norms)
    peepholes = (*weights[8:10], None, weights[10])

    def gate(at: int) -> cells.Gate:
        own, recurrent, bias = _given([weights[at], weights[4 + at], weights[11 + at]])
        return cells.Gate(own, recurrent, bias, peepholes[at], norms[at] if norms else None)

    gates = (None if weights[0] is None else gate(0), gate(1), gate(2), gate(3))
    h, c = _given(states)
    outputs, last_h, last_c = cells.projected_lstm(
        x,
        _rows(h, x),
        _rows(c, x),
        gates,
        (weights[15], weights[16]),
        partial(activated, code=code),
        limits,
        way,
    )
    return [outputs, reshape(last_h, h.shape), reshape(last_c, c.shape)]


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
    weights, recurrent, bias, h = _given(operands)
    gate = cells.Gate(weights, recurrent, bias)
    outputs, last = cells.plain_layer(x, _rows(h, x), gate, partial(activated, code=code), way)
    return [outputs, reshape(last, h.shape)]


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
    sums, memory = cells.filter_bank_step(x, reshape(state, (x.shape[0], *taps.shape)), features, taps, rank)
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
