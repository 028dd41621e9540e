"""DirectML's resampling and image operators."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from inloco._base import capacity
from inloco._base.dtypes import FLOAT32, INT8, INT64, UINT8, Array
from inloco._base.errors import ArgumentError, ShapeError, UnsupportedError
from inloco._directml.rows import FLOATS, Fields, Row
from inloco._graph import build, nodes
from inloco._operators import resizing
from inloco._operators.indexing import gather_along
from inloco._operators.scattering import scatter
from inloco._operators.views import expand_dims
from inloco._tracing.operands import as_tensor, constant
from inloco._tracing.tensor import Tensor

_LEAST_SCALE = 2.0**-24
# A wider filter must be mostly input, or a tiny tensor could spend hours on its repeated edge.
_REACH_LIMIT = 1 << 12
# The most that working out one tap holds at once.
_WORKING_BYTES = 32
_ROUNDINGS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: np.floor(x + 0.5),
    "INCREASING": np.ceil,
    "DECREASING": np.floor,
}
# Without these fields, pixels lie at their centres.
_OFFSETS = {"InputPixelOffsets": 0.5, "OutputPixelOffsets": -0.5}
_SCALES = "Scales:float[] InputPixelOffsets:float[] OutputPixelOffsets:float[]"


def _taps(fields: Fields, axis: int, old: int, new: int) -> tuple[Tensor, Tensor | None] | None:
    """The input positions of each result and, if it blends them, their weights; None for an axis that stays.

    They are tables of shape (taps, new), by `output = (input + input offset) * scale + output offset`.
    """
    given, rank = fields.values, len(next(iter(fields.declared.values())).shape)
    fields.require_length(rank, *(name for name in ("Scales", *_OFFSETS) if name in given))
    scale = fields.Scales[axis]
    if not _LEAST_SCALE <= scale < math.inf:
        raise ArgumentError(f"Scales[{axis}] must be finite and at least 2**-24, not {scale}")
    offsets = {name: given[name][axis] if name in given else centre for name, centre in _OFFSETS.items()}
    for name, offset in offsets.items():
        if not math.isfinite(offset):
            raise ArgumentError(f"{name}[{axis}] must be finite, not {offset}")
    input_offset, output_offset = offsets.values()
    if old == new and scale == 1 and input_offset == -output_offset:
        return None
    ratio, sharpness = resizing.simplest_ratio(scale), Fraction(1)
    if fields.InterpolationMode == "LINEAR" and given.get("Antialiased") and 1 / scale > 2:
        if 1 / scale > max(_REACH_LIMIT, 2 * old):
            raise UnsupportedError(f"Scales[{axis}] of {scale} makes a filter far wider than the size, {old}")
        # The filter widens to cover all that shrinks into one element.
        sharpness = ratio
    reach = math.ceil(1 / sharpness)
    capacity.require(_WORKING_BYTES * 2 * reach * new, f"a filter that gives {new} elements")
    source = (np.arange(new)[None] - output_offset) * float(ratio.denominator) / float(ratio.numerator)
    # Beyond this every tap is at the edge; and far out, neighbours would not differ in float64.
    source = (source - input_offset).clip(-reach, old + reach)
    if fields.InterpolationMode == "LINEAR":
        places = np.floor(source) + np.arange(1 - reach, 1 + reach)[:, None]
        shares = np.maximum(1 - abs(places - source) * float(sharpness), 0)
        weights = constant((shares if reach == 1 else shares / shares.sum(0)).astype(FLOAT32))
    else:
        places, weights = _ROUNDINGS[given.get("RoundingDirection")](source), None
    return constant(places.clip(0, old - 1).astype(INT64)), weights


def _resample(fields: Fields) -> Tensor:
    x, old, new = fields.InputTensor, fields.sizes("InputTensor"), fields.sizes("OutputTensor")
    tables = [_taps(fields, axis, old[axis], new[axis]) for axis in range(x.ndim)]
    if fields.InterpolationMode == "LINEAR":
        x = as_tensor(x, FLOAT32)
    for axis in reversed(range(x.ndim)):
        if (taps := tables[axis]) is None:
            continue
        places, weights = taps
        if weights is None:
            x = gather_along(x, {axis: places[0]}, axis)
        else:
            x = resizing.blend(x, axis, places, weights, is_wide=places.shape[0] > 2)
    return resizing.rounded_to(x, fields.OutputTensor.dtype)


def _resample_gradient(fields: Fields) -> Tensor:
    """The transpose of `_resample`."""
    result: Tensor = fields.InputGradientTensor
    old, new = fields.sizes("OutputGradientTensor"), fields.sizes("InputGradientTensor")
    for axis in range(result.ndim):
        if (taps := _taps(fields, axis, old[axis], new[axis])) is None:
            continue
        # The taps get an axis of their own, before the resized one.
        (places, weights), terms, index = taps, expand_dims(result, axis), nodes.axes(result.ndim + 1)
        shape, along = (*old[:axis], *places.sizes, *new[axis + 1 :]), index[axis : axis + 2]
        if weights is not None:
            terms = resizing.weighted(terms, Tensor(build.view(weights.node, shape, along)))
        zeros = Tensor(build.full((*old[: axis + 1], *new[axis + 1 :]), 0, terms.dtype))
        targets = build.view(places.node, shape, along)
        result = scatter(zeros, [*index[:axis], targets, *index[axis + 2 :]], terms, "add")
    return result


def _upsample(fields: Fields) -> Tensor:
    (*leading, height, width), (across, down) = fields.sizes("InputTensor"), fields.ScaleSize
    space = (height * down, width * across)
    fields.require_sizes("OutputTensor", (*leading, *space))
    mode = "linear" if fields.InterpolationMode == "LINEAR" else "nearest"
    x: Tensor = fields.InputTensor
    return resizing.resize(x, sizes=space, axes=(-2, -1), mode=mode)


def _scale_values(fields: Fields) -> Tensor:
    channels = fields.sizes("InputTensor")[1]
    if len(fields.Bias) != channels:
        raise ShapeError(f"Bias must have an entry for each of {channels} channels, not {fields.Bias}")
    scaled: Tensor = fields.InputTensor * fields.Scale
    return scaled + as_tensor(np.array(fields.Bias, np.float32).reshape(-1, 1, 1))


ROWS: dict[str, Row] = {
    **{
        name: Row(
            _resample,
            parameters=f"InterpolationMode {parameters}",
            types=(*FLOATS, INT8, UINT8),
            ranks=range(1, 5),
            operators=("resize",),
        )
        for name, parameters in (
            ("RESAMPLE", "Scales:float[]"),
            ("RESAMPLE1", _SCALES),
            ("RESAMPLE2", f"RoundingDirection {_SCALES}"),
            ("RESAMPLE3", f"RoundingDirection {_SCALES} Antialiased:bool"),
        )
    },
    **{
        name: Row(
            _resample_gradient, "InputGradientTensor", "OutputGradientTensor", parameters, ranks=range(1, 5)
        )
        for name, parameters in (
            ("RESAMPLE_GRAD", f"InterpolationMode {_SCALES}"),
            ("RESAMPLE_GRAD1", f"InterpolationMode RoundingDirection {_SCALES}"),
        )
    },
    "UPSAMPLE_2D": Row(
        _upsample, parameters="ScaleSize:size InterpolationMode", ranks=(4, 5), operators=("resize",)
    ),
    "VALUE_SCALE_2D": Row(
        _scale_values, parameters="Scale Bias:float[]", ranks=(4,), same_sizes=True, operators=("linear",)
    ),
}
