"""DirectML's recurrent layers: ONNX's, with every tensor brought to 4 axes."""

from collections.abc import Callable
from typing import Any

from inloco._base.dtypes import UINT32
from inloco._base.errors import ArgumentError
from inloco._directml.rows import Fields, Row
from inloco._directml.shapes import as_declared, as_shape, last_sizes
from inloco._operators import recurrent
from inloco._tracing.tensor import Tensor

_DIRECTIONS = {"FORWARD": "forward", "BACKWARD": "reverse", "BIDIRECTIONAL": "bidirectional"}
_OUTPUTS = ("OutputSequenceTensor", "OutputSingleTensor", "OutputCellSingleTensor")
_Results = list[Tensor | None]


def _layer(fields: Fields, layer: Callable[..., Any], gates: int, activations: int, **rest: Any) -> _Results:
    steps, batch, features = last_sizes(fields, "InputTensor", 3)
    ways, hidden = 1 + (fields.Direction == "BIDIRECTIONAL"), fields.sizes("RecurrenceTensor")[-1]
    if len(fields.ActivationDescs) != ways * activations:
        raise ArgumentError(
            f"ActivationDescs must have {ways * activations} entries for Direction {fields.Direction}, "
            f"not {len(fields.ActivationDescs)}"
        )
    shapes: dict[str, tuple[str, tuple[int, ...]]] = {
        "InputTensor": ("x", (steps, batch, features)),
        "RecurrenceTensor": ("r", (ways, gates * hidden, hidden)),
        "WeightTensor": ("w", (ways, gates * hidden, features)),
        "BiasTensor": ("b", (ways, 2 * gates * hidden)),
        "HiddenInitTensor": ("initial_h", (ways, batch, hidden)),
        "CellMemInitTensor": ("initial_c", (ways, batch, hidden)),
        "SequenceLengthsTensor": ("sequence_lens", (batch,)),
        "PeepholeTensor": ("p", (ways, 3 * hidden)),
    }
    tensors = {
        keyword: as_shape(fields, name, *shape)
        for name, (keyword, shape) in shapes.items()
        if name in fields.declared
    }
    results = layer(
        **tensors, direction=_DIRECTIONS[fields.Direction], activations=fields.ActivationDescs, **rest
    )
    return [as_declared(fields, name, result) for name, result in zip(_OUTPUTS, results, strict=False)]


def _rnn(fields: Fields) -> _Results:
    return _layer(fields, recurrent.rnn, 1, 1)


def _gru(fields: Fields) -> _Results:
    return _layer(fields, recurrent.gru, 3, 2, linear_before_reset=fields.LinearBeforeReset)


def _lstm(fields: Fields) -> _Results:
    if fields.UseClipThreshold and not fields.ClipThreshold > 0:
        raise ArgumentError(f"ClipThreshold must be above 0 where it is used, not {fields.ClipThreshold}")
    clip = fields.ClipThreshold if fields.UseClipThreshold else None
    return _layer(fields, recurrent.lstm, 4, 3, clip=clip, input_forget=fields.CoupleInputForget)


def _row(function: Callable[[Fields], _Results], inputs: str, states: int, parameters: str = "") -> Row:
    return Row(
        function,
        f"InputTensor WeightTensor RecurrenceTensor BiasTensor? HiddenInitTensor? {inputs}",
        " ".join(f"{name}?" for name in _OUTPUTS[: 1 + states]),
        f"ActivationDescs:activation[] Direction {parameters}",
        own_types={"SequenceLengthsTensor": (UINT32,)},
        ranks=(4,),
        enums={"Direction": " ".join(_DIRECTIONS)},
        operators=(function.__name__.removeprefix("_"),),
    )


ROWS: dict[str, Row] = {
    "RNN": _row(_rnn, "SequenceLengthsTensor?", 1),
    "GRU": _row(_gru, "SequenceLengthsTensor?", 1, "LinearBeforeReset:bool"),
    "LSTM": _row(
        _lstm,
        "CellMemInitTensor? SequenceLengthsTensor? PeepholeTensor?",
        2,
        "ClipThreshold UseClipThreshold:bool CoupleInputForget:bool",
    ),
}
