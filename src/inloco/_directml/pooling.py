"""DirectML's pooling operators, and FOLD and UNFOLD."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from inloco._base.errors import ArgumentError, ShapeError
from inloco._base.guards import specialise
from inloco._directml.indexing import placed_or_dropped
from inloco._directml.rows import ALL, NUMBERS, UNSIGNED, WINDOW, Fields, Row
from inloco._operators import pooling, unfolding
from inloco._operators.validation import as_count
from inloco._operators.views import reshape
from inloco._operators.windows import WindowAxis, window_axes
from inloco._tracing.tensor import Tensor

_RANKS = (4, 5)
_DILATED = f"{WINDOW} Dilations:count[]"
_FOLDING = "WindowSizes:count[] Strides:count[] Dilations:count[] StartPadding:uint[] EndPadding:uint[]"
_PER_AXIS = (
    "WindowSize",
    "WindowSizes",
    "Strides",
    "Dilations",
    "StartPadding",
    "EndPadding",
    "OutputPadding",
)
_POWER_LIMIT = 1 << 16


def sliding(fields: Fields, rank: int) -> dict[str, Any]:
    """The strides, pads and dilations for `rank` axes of space, as our operators' keywords."""
    for name in _PER_AXIS:
        if name in fields.values:
            fields.require_length(rank, name)
            for entry in fields.values[name]:
                as_count(name, entry, 0)
    pads = [*fields.StartPadding, *fields.EndPadding]
    return {"strides": fields.Strides, "pads": pads, "dilations": fields.values.get("Dilations")}


def geometry(fields: Fields, source: str, name: str, window: Sequence[int]) -> list[WindowAxis]:
    """The windows over the space of the tensor `source`. `name` is the field that gave their sizes."""
    space = fields.sizes(source)[2:]
    keywords = sliding(fields, len(space))
    try:
        return window_axes(space, window, **keywords)
    except ShapeError:
        raise ShapeError(
            f"a window of {tuple(window)} from {name} does not fit the padded space {space} of {source}"
        ) from None


def pooling_windows(
    fields: Fields, source: str = "InputTensor", result: str = "OutputTensor"
) -> list[WindowAxis]:
    """The sizes of `result` say whether an axis ends in a window that overhangs the padding."""
    found = []
    for slide, count in zip(
        geometry(fields, source, "WindowSize", fields.WindowSize), fields.sizes(result)[2:], strict=True
    ):
        is_rounded_up = count == slide.count + 1 and slide.overhang != slide.after
        found.append(replace(slide, count=count) if is_rounded_up else slide)
    fields.require_sizes(result, (*fields.sizes(source)[:2], *(specialise(each.count) for each in found)))
    return found


def average_pool(fields: Fields, x: Tensor) -> Tensor:
    return pooling.averages(x, pooling_windows(fields), fields.IncludePadding)


def _lp_pool(fields: Fields) -> Tensor:
    if fields.P > _POWER_LIMIT:
        raise ArgumentError(f"P must be at most {_POWER_LIMIT}, not {fields.P}")
    return pooling.lp_pool(fields.InputTensor, pooling_windows(fields), fields.P)


def _max_pool(fields: Fields) -> Tensor:
    return pooling.maxima(fields.InputTensor, pooling_windows(fields))


def _max_pool_with_indices(fields: Fields) -> tuple[Tensor, Tensor | None]:
    peaks = _max_pool(fields)
    if fields.OutputIndicesTensor is None:
        return peaks, None
    return peaks, pooling.positions_of_maxima(
        fields.InputTensor, peaks, pooling_windows(fields), is_column_major=False
    )


def _max_unpool(fields: Fields) -> Tensor:
    fields.require_sizes("IndicesTensor", fields.sizes("InputTensor"))
    shape = fields.sizes("OutputTensor")
    return reshape(placed_or_dropped(fields.InputTensor, fields.IndicesTensor, math.prod(shape)), shape)


def _unfold(fields: Fields) -> Tensor:
    found = geometry(fields, "InputTensor", "WindowSizes", fields.WindowSizes)
    return fields.aligned("OutputTensor", unfolding.image_to_columns(fields.InputTensor, found))


def _fold(fields: Fields) -> Tensor:
    found = geometry(fields, "OutputTensor", "WindowSizes", fields.WindowSizes)
    batch, channels = fields.sizes("OutputTensor")[:2]
    shape = (
        batch,
        channels * math.prod(fields.WindowSizes),
        math.prod(specialise(each.count) for each in found),
    )
    fields.require_sizes("InputTensor", (*[1] * (fields.InputTensor.ndim - 3), *shape))
    return unfolding.columns_to_image(fields.last_axes("InputTensor", 3, "FOLD"), found)


ROWS: dict[str, Row] = {
    **{
        name: Row(
            lambda fields: average_pool(fields, fields.InputTensor),
            parameters=f"{window} IncludePadding:bool",
            ranks=_RANKS,
            operators=("average_pool",),
        )
        for name, window in (("AVERAGE_POOLING", WINDOW), ("AVERAGE_POOLING1", _DILATED))
    },
    "LP_POOLING": Row(_lp_pool, parameters=f"{WINDOW} P:count", ranks=_RANKS),
    "LP_POOLING1": Row(_lp_pool, parameters=f"{_DILATED} P:count", ranks=_RANKS),
    "MAX_POOLING": Row(_max_pool, parameters=WINDOW, types=NUMBERS, ranks=_RANKS, operators=("max_pool",)),
    **{
        name: Row(
            _max_pool_with_indices,
            outputs="OutputTensor OutputIndicesTensor?",
            parameters=window,
            types=NUMBERS,
            own_types={"OutputIndicesTensor": UNSIGNED[2:]},
            ranks=_RANKS,
            operators=("max_pool",),
        )
        for name, window in (("MAX_POOLING1", WINDOW), ("MAX_POOLING2", _DILATED))
    },
    "MAX_UNPOOLING": Row(
        _max_unpool,
        "InputTensor IndicesTensor",
        types=ALL,
        own_types={"IndicesTensor": UNSIGNED[2:]},
        ranks=_RANKS,
        keeps_bits=True,
    ),
    "FOLD": Row(_fold, parameters=_FOLDING, types=ALL, ranks=range(3, 9), own_ranks=("InputTensor",)),
    "UNFOLD": Row(
        _unfold,
        parameters=_FOLDING,
        types=ALL,
        ranks=range(3, 9),
        own_ranks=("OutputTensor",),
        keeps_bits=True,
    ),
}
