"""DirectML's gathers and scatters. A gather clamps an index that is out of range, as DirectML's does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from inloco._base.dtypes import BOOL, INT64, UINT32
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Integer, with_entry
from inloco._directml.rows import ALL, INDICES, NUMBERS, Fields, Row
from inloco._operators import arithmetic, indexing, joining, logic, placing, scans, scattering, views
from inloco._operators.formulas import formula, iota
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor

_COUNTS = "InputDimensionCount:count IndicesDimensionCount:count"


def _clamped(indices: Tensor, size: Tensor | int) -> Tensor:
    """The nearest indices that are in range. Negative ones still count from the end."""
    return arithmetic.clip(indexing.as_positions(indices), -size, size - 1)


def placed_or_dropped(values: Tensor, indices: Tensor, size: Integer) -> Tensor:
    """A vector of zeros, but for `values` at those of their `indices` that are in range."""
    given, end = indexing.as_positions(indices), formula(size)
    places = logic.where((given >= 0) & (given < end), given, end)
    return indexing.range_along(placing.placed(values, places, size + 1), 0, 0, size)


def _gather(fields: Fields) -> Tensor:
    indices = fields.last_axes("IndicesTensor", fields.IndexDimensions, "IndexDimensions")
    indices = _clamped(indices, fields.sizes("InputTensor")[fields.Axis])
    return fields.aligned("OutputTensor", indexing.take(fields.InputTensor, indices, fields.Axis))


def _gather_elements(fields: Fields) -> Tensor:
    sizes, axis = fields.sizes("InputTensor"), fields.Axis
    fields.require_sizes("IndicesTensor", with_entry(sizes, axis, fields.sizes("IndicesTensor")[axis]))
    x: Tensor = fields.InputTensor
    return indexing.take_along_axis(x, _clamped(fields.IndicesTensor, sizes[axis]), axis)


def _tuples(fields: Fields, batches: int = 0) -> tuple[Tensor, Tensor]:
    """The input and the index tuples, without their leading sizes of 1."""
    x = fields.last_axes("InputTensor", fields.InputDimensionCount, "InputDimensionCount")
    indices = fields.last_axes("IndicesTensor", fields.IndicesDimensionCount, "IndicesDimensionCount")
    if batches >= min(x.ndim, indices.ndim) or x.sizes[:batches] != indices.sizes[:batches]:
        raise ShapeError(f"BatchDimensionCount {batches} does not fit shapes {x.sizes} and {indices.sizes}")
    if fields.sizes("IndicesTensor")[-1] > x.ndim - batches:
        raise ShapeError(
            f"the last size of IndicesTensor must be at most {x.ndim - batches}, not {indices.sizes[-1]}"
        )
    return x, indices


def _gather_nd(fields: Fields) -> Tensor:
    batches = fields.values.get("BatchDimensionCount", 0)
    x, indices = _tuples(fields, batches)
    limits = as_tensor(np.array(x.sizes[batches:][: fields.sizes("IndicesTensor")[-1]], np.int64))
    return fields.aligned("OutputTensor", scattering.gather_nd(x, _clamped(indices, limits), batches))


def _scatter_elements(fields: Fields) -> Tensor:
    sizes, given = fields.sizes("InputTensor"), fields.sizes("IndicesTensor")
    if any(size > limit for size, limit in zip(with_entry(given, fields.Axis, 1), sizes, strict=True)):
        raise ShapeError(f"IndicesTensor of shape {given} exceeds InputTensor's {sizes} beside Axis")
    fields.require_sizes("UpdatesTensor", given)
    x: Tensor = fields.InputTensor
    return scattering.scatter_elements(x, fields.IndicesTensor, fields.UpdatesTensor, fields.Axis)


def _scatter_nd(fields: Fields) -> Tensor:
    x, indices = _tuples(fields)
    shape = (*indices.sizes[:-1], *x.sizes[fields.sizes("IndicesTensor")[-1] :])
    fields.aligned("UpdatesTensor", views.broadcast_to(as_tensor(0), shape))
    result = scattering.scatter_nd(x, indices, views.reshape(fields.UpdatesTensor, shape))
    return views.reshape(result, fields.sizes("InputTensor"))


def _one_hot(fields: Fields) -> Tensor:
    shape, values = fields.sizes("OutputTensor"), views.ravel(fields.ValuesTensor)
    fields.require_sizes("IndicesTensor", with_entry(shape, fields.Axis, 1))
    if values.sizes == (1,):
        raise ShapeError("ValuesTensor must have at least two elements: the off value, then the on value")
    is_hot = placing.one_hot(fields.IndicesTensor, shape[fields.Axis], fields.Axis, counts_from_end=True)
    return logic.where(is_hot, values[1], values[0])


def _nonzero(fields: Fields) -> tuple[Tensor, Tensor]:
    x = fields.last_axes(
        "InputTensor", fields.sizes("OutputCoordinatesTensor")[-1], "OutputCoordinatesTensor"
    )
    mask = views.ravel(as_tensor(x, BOOL))
    totals = scans.scan("add", as_tensor(mask, INT64), 0)
    # There is a row for each element: first the coordinates of those that are not 0, then zeros.
    flat = placed_or_dropped(iota(mask.sizes), logic.where(mask, totals - 1, -1), mask.sizes[0])
    count, coordinates = totals[-1], joining.stack(placing.unravel(flat, x.sizes), 1)
    return fields.aligned("OutputCountTensor", count), fields.aligned("OutputCoordinatesTensor", coordinates)


def _indexed(
    function: Callable[[Fields], Tensor], parameters: str, operator: str, inputs: str = "", **rest: Any
) -> Row:
    return Row(
        function,
        inputs or "InputTensor IndicesTensor",
        parameters=parameters,
        types=ALL,
        own_types={"IndicesTensor": INDICES},
        keeps_bits=True,
        operators=tuple(operator.split()),
        **rest,
    )


_UPDATED = "InputTensor IndicesTensor UpdatesTensor"

ROWS: dict[str, Row] = {
    "GATHER": _indexed(_gather, "Axis:axis IndexDimensions:uint", "gather"),
    "GATHER_ELEMENTS": _indexed(_gather_elements, "Axis:axis", "take_along_axis"),
    "GATHER_ND": _indexed(_gather_nd, _COUNTS, "gather_nd"),
    "GATHER_ND1": _indexed(_gather_nd, f"{_COUNTS} BatchDimensionCount:uint", "gather_nd"),
    "SCATTER_ELEMENTS": _indexed(_scatter_elements, "Axis:axis", "scatter_elements", _UPDATED),
    # The example on DirectML's page gives the indices a rank of their own.
    "SCATTER_ND": _indexed(_scatter_nd, _COUNTS, "scatter_nd", _UPDATED, own_ranks=("IndicesTensor",)),
    "ONE_HOT": _indexed(_one_hot, "Axis:axis", "", "IndicesTensor ValuesTensor"),
    "NONZERO_COORDINATES": Row(
        _nonzero,
        outputs="OutputCountTensor OutputCoordinatesTensor",
        types=NUMBERS,
        own_types=dict.fromkeys(("OutputCountTensor", "OutputCoordinatesTensor"), (UINT32,)),
        own_ranks=("OutputCountTensor", "OutputCoordinatesTensor"),
    ),
}
