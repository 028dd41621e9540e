"""DirectML's operators that make a tensor."""

from inloco._base.dtypes import FLOAT64, UINT32, UINT64, is_float
from inloco._directml.philox import philox
from inloco._directml.rows import ALL, Fields, Row
from inloco._graph import build
from inloco._operators import logic
from inloco._operators.formulas import diagonals, flat_positions
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor


def _filled(fields: Fields, value: float) -> Tensor:
    return Tensor(build.full(fields.sizes("OutputTensor"), value, fields.OutputTensor.dtype))


def _sequence(fields: Fields) -> Tensor:
    """Floats gather no error, and integers wrap."""
    positions, dtype = flat_positions(fields.sizes("OutputTensor")), fields.OutputTensor.dtype
    wide, start, step = FLOAT64, fields.ValueStart, fields.ValueDelta
    if not is_float(dtype):
        wide, start, step = UINT64, start % 2**64, step % 2**64
    return as_tensor(as_tensor(positions, wide) * step + start, dtype)


def _band(fields: Fields, begin: int, end: int) -> Tensor:
    given, value = fields.values.get("InputTensor"), _filled(fields, fields.Value)
    rest = _filled(fields, 0) if given is None else given
    diagonal = diagonals(fields.sizes("OutputTensor"))
    band = (diagonal >= min(begin, end)) & (diagonal < max(begin, end))
    # Crossed bounds fill what lies outside them.
    return logic.where(band, value, rest) if begin <= end else logic.where(band, rest, value)


def _random(fields: Fields) -> tuple[Tensor, Tensor]:
    fields.require_sizes("InputStateTensor", (*[1] * (fields.InputStateTensor.ndim - 1), 6))
    return philox(fields.InputStateTensor, fields.sizes("OutputTensor"))


ROWS: dict[str, Row] = {
    "FILL_VALUE_CONSTANT": Row(
        lambda fields: _filled(fields, fields.Value),
        "",
        parameters="ValueDataType:type Value:scalar",
        types=ALL,
        operators=("full_like",),
    ),
    "FILL_VALUE_SEQUENCE": Row(
        _sequence, "", parameters="ValueDataType:type ValueStart:scalar ValueDelta:step", types=ALL
    ),
    "DIAGONAL_MATRIX": Row(
        lambda fields: _band(fields, fields.Offset, fields.Offset + 1),
        "",
        parameters="Offset:int Value:element",
        types=ALL,
        ranks=(2, 3, 4),
    ),
    "DIAGONAL_MATRIX1": Row(
        lambda fields: _band(fields, fields.DiagonalFillBegin, fields.DiagonalFillEnd),
        "InputTensor?",
        parameters="ValueDataType:type Value:scalar DiagonalFillBegin:int DiagonalFillEnd:int",
        types=ALL,
        ranks=(2, 3, 4),
        same_sizes=True,
        keeps_bits=True,
    ),
    "RANDOM_GENERATOR": Row(
        _random,
        "InputStateTensor",
        "OutputTensor OutputStateTensor?",
        "Type",
        types=(UINT32,),
        own_ranks=("OutputTensor",),
        enums={"Type": "PHILOX_4X32_10"},
    ),
}
