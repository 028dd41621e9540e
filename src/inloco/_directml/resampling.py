"""DirectML's resampling and image operators."""

import math

import numpy as np

from inloco._base.dtypes import INT8, UINT8
from inloco._base.errors import ArgumentError, ShapeError, UnsupportedError
from inloco._directml.rows import FLOATS, RESAMPLING, Fields, Row
from inloco._operators import resizing
from inloco._operators.offset_resizing import AxisScale
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor

_LEAST_SCALE = 2.0**-24
# A wider filter must be mostly input, or a tiny tensor could spend hours on its repeated edge.
_REACH_LIMIT = 1 << 12
_ROUNDINGS = {None: "nearest", "INCREASING": "ceil", "DECREASING": "floor"}
# Without these fields, pixels lie at their centres.
_OFFSETS = {"InputPixelOffsets": 0.5, "OutputPixelOffsets": -0.5}


def stretch(fields: Fields, axis: int, old: int, new: int) -> AxisScale:
    given, rank = fields.values, len(next(iter(fields.declared.values())).shape)
    fields.require_length(rank, *(name for name in ("Scales", *_OFFSETS) if name in given))
    scale = fields.Scales[axis]
    if not _LEAST_SCALE <= scale < math.inf:
        raise ArgumentError(f"Scales[{axis}] must be finite and at least 2**-24, not {scale}")
    offsets = {name: given[name][axis] if name in given else centre for name, centre in _OFFSETS.items()}
    for name, offset in offsets.items():
        if not math.isfinite(offset):
            raise ArgumentError(f"{name}[{axis}] must be finite, not {offset}")
    mode = "linear" if fields.InterpolationMode == "LINEAR" else _ROUNDINGS[given.get("RoundingDirection")]
    if mode == "linear" and given.get("Antialiased") and 1 / scale > 2:
        if 1 / scale > max(_REACH_LIMIT, 2 * old):
            raise UnsupportedError(f"Scales[{axis}] of {scale} makes a filter far wider than the size, {old}")
        mode = "antialiased"
    return AxisScale(old, new, scale, offsets["InputPixelOffsets"], offsets["OutputPixelOffsets"], mode)


def _resample(fields: Fields) -> Tensor:
    x, sizes = fields.InputTensor, zip(fields.sizes("InputTensor"), fields.sizes("OutputTensor"), strict=True)
    axis_scales = [stretch(fields, axis, *pair) for axis, pair in enumerate(sizes)]
    if fields.InterpolationMode == "LINEAR":
        x = as_tensor(x, resizing.interpolated_type(x.dtype))
    for axis in reversed(range(x.ndim)):
        x = axis_scales[axis].apply(x, axis)
    return resizing.rounded_to(x, fields.OutputTensor.dtype)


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
            ("RESAMPLE1", RESAMPLING),
            ("RESAMPLE2", f"RoundingDirection {RESAMPLING}"),
            ("RESAMPLE3", f"RoundingDirection {RESAMPLING} Antialiased:bool"),
        )
    },
    "UPSAMPLE_2D": Row(
        _upsample, parameters="ScaleSize:size InterpolationMode", ranks=(4, 5), operators=("resize",)
    ),
    "VALUE_SCALE_2D": Row(
        _scale_values, parameters="Scale Bias:float[]", ranks=(4,), same_sizes=True, operators=("linear",)
    ),
}
