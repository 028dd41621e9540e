"""DirectML's operators that move elements: padding, slices, joins, tiles and casts."""

from inloco._directml.rows import ALL, Fields, Row
from inloco._operators import padding
from inloco._tracing.tensor import Tensor

_PADDING_MODES = {"REFLECTION": "reflect"}


def _pad(fields: Fields) -> Tensor:
    fields.require_length(fields.InputTensor.ndim, "StartPadding", "EndPadding")
    amounts = list(zip(fields.StartPadding, fields.EndPadding, strict=True))
    sizes = fields.sizes("InputTensor")
    fields.require_sizes(
        "OutputTensor", [size + sum(pair) for size, pair in zip(sizes, amounts, strict=True)]
    )
    mode = _PADDING_MODES.get(fields.PaddingMode, fields.PaddingMode.lower())
    return padding.pad(fields.InputTensor, amounts, mode, fields.PaddingValue)


ROWS: dict[str, Row] = {
    name: Row(
        _pad,
        parameters=f"PaddingMode {value} StartPadding:uint[] EndPadding:uint[]",
        types=ALL,
        keeps_bits=True,
        operators=("pad",),
    )
    for name, value in (
        ("PADDING", "PaddingValue:element"),
        ("PADDING1", "PaddingValueDataType:type PaddingValue:scalar"),
    )
}
