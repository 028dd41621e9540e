"""DirectML's operators for training."""

from functools import partial

from inloco._base.dtypes import UINT32
from inloco._base.errors import ArgumentError, ShapeError
from inloco._directml.pooling import pooling_windows
from inloco._directml.resampling import stretch
from inloco._directml.rows import (
    ALL,
    FLOATS,
    NUMBERS,
    RESAMPLING,
    SIGNED_NUMBERS_32,
    WINDOW,
    Fields,
    Row,
    positional,
)
from inloco._operators import gradients, training
from inloco._operators.windows import WindowAxis
from inloco._tracing.tensor import Tensor

_BOTH = "InputTensor InputGradientTensor"
_INCOMING, _OUTGOING = "InputGradientTensor", "OutputGradientTensor"


def _geometry(fields: Fields) -> list[WindowAxis]:
    return pooling_windows(fields, _OUTGOING, _INCOMING)


def _average_pooling(fields: Fields) -> Tensor:
    return gradients.average_pool_gradient(
        fields.InputGradientTensor, _geometry(fields), fields.IncludePadding
    )


def _max_pooling(fields: Fields) -> Tensor:
    fields.require_sizes("InputTensor", fields.sizes(_OUTGOING))
    return gradients.max_pool_gradient(fields.InputTensor, fields.InputGradientTensor, _geometry(fields))


def _resample(fields: Fields) -> Tensor:
    result: Tensor = fields.InputGradientTensor
    for axis, (old, new) in enumerate(zip(fields.sizes(_OUTGOING), fields.sizes(_INCOMING), strict=True)):
        result = gradients.resize_gradient(result, axis, stretch(fields, axis, old, new))
    return result


def _slice(fields: Fields) -> Tensor:
    shape, names = fields.sizes(_OUTGOING), ("InputWindowOffsets", "InputWindowSizes", "InputWindowStrides")
    fields.require_length(len(shape), *names)
    starts = []
    for axis, (offset, span, stride) in enumerate(zip(*(fields.values[name] for name in names), strict=True)):
        if stride == 0:
            raise ArgumentError(f"InputWindowStrides[{axis}] cannot be 0")
        if offset + span > shape[axis]:
            raise ShapeError(
                f"InputWindowOffsets and InputWindowSizes reach {offset + span} along axis {axis}, "
                f"and {_OUTGOING} has shape {shape}"
            )
        if fields.sizes(_INCOMING)[axis] > (most := 1 + (span - 1) // abs(stride)):
            raise ShapeError(
                f"{_INCOMING} has shape {fields.sizes(_INCOMING)}, "
                f"and the window holds {most} along axis {axis}"
            )
        starts.append(offset if stride > 0 else offset + span - 1)
    return gradients.slice_gradient(fields.InputGradientTensor, shape, starts, fields.InputWindowStrides)


def _check_statistics(fields: Fields, *others: str) -> None:
    """ScaleTensor must broadcast to InputTensor, and `others` have its sizes."""
    sizes, full = fields.sizes("ScaleTensor"), fields.sizes("InputTensor")
    if any(size not in (1, whole) for size, whole in zip(sizes, full, strict=True)):
        raise ShapeError(f"each size of ScaleTensor, {sizes}, must be 1 or that of InputTensor, {full}")
    for name in others:
        fields.require_sizes(name, sizes)


def _batch_norm(fields: Fields) -> tuple[Tensor, ...]:
    _check_statistics(fields, "BiasTensor")
    fields.require_sizes("FusedAddTensor", fields.sizes("InputTensor"))
    result, *statistics = training.batch_norm_training(
        fields.InputTensor, fields.ScaleTensor, fields.BiasTensor, fields.Epsilon
    )
    return result if fields.FusedAddTensor is None else result + fields.FusedAddTensor, *statistics


def _batch_norm_gradients(is_training: bool, fields: Fields) -> tuple[Tensor, ...]:
    _check_statistics(fields, "MeanTensor", "VarianceTensor")
    fields.require_sizes(_INCOMING, fields.sizes("InputTensor"))
    return training.batch_norm_gradients(
        fields.InputTensor,
        fields.InputGradientTensor,
        fields.MeanTensor,
        fields.VarianceTensor,
        fields.ScaleTensor,
        fields.Epsilon,
        is_training,
    )


def _adam(fields: Fields) -> tuple[Tensor, ...]:
    shape = fields.sizes("InputParametersTensor")
    for name in fields.declared:
        fields.require_sizes(name, [1] * len(shape) if name == "TrainingStepTensor" else shape)
    return training.adam_step(
        *(each for name, each in fields.values.items() if not name.startswith("Output"))
    )


_clip = positional(gradients.clip_gradient)
_MOMENTS = ("ParametersTensor", "FirstMomentTensor", "SecondMomentTensor")

ROWS: dict[str, Row] = {
    "ACTIVATION_RELU_GRAD": Row(
        positional(gradients.relu_gradient), _BOTH, _OUTGOING, types=SIGNED_NUMBERS_32, same_sizes=True
    ),
    "ELEMENT_WISE_CLIP_GRAD": Row(
        _clip, _BOTH, _OUTGOING, "Min:element Max:element", NUMBERS, same_sizes=True
    ),
    "ELEMENT_WISE_CLIP_GRAD1": Row(
        _clip, _BOTH, _OUTGOING, "MinMaxDataType:type Min:scalar Max:scalar", NUMBERS, same_sizes=True
    ),
    "AVERAGE_POOLING_GRAD": Row(
        _average_pooling, _INCOMING, _OUTGOING, f"{WINDOW} IncludePadding:bool", ranks=(4, 5)
    ),
    "MAX_POOLING_GRAD": Row(_max_pooling, _BOTH, _OUTGOING, f"{WINDOW} Dilations:count[]", ranks=(4, 5)),
    "RESAMPLE_GRAD": Row(
        _resample, _INCOMING, _OUTGOING, f"InterpolationMode {RESAMPLING}", ranks=range(1, 5)
    ),
    "RESAMPLE_GRAD1": Row(
        _resample,
        _INCOMING,
        _OUTGOING,
        f"InterpolationMode RoundingDirection {RESAMPLING}",
        ranks=range(1, 5),
    ),
    "SLICE_GRAD": Row(
        _slice,
        _INCOMING,
        _OUTGOING,
        "InputWindowOffsets:uint[] InputWindowSizes:count[] InputWindowStrides:int[]",
        ALL,
        keeps_bits=True,
    ),
    "LOCAL_RESPONSE_NORMALIZATION_GRAD": Row(
        positional(gradients.local_response_norm_gradient),
        _BOTH,
        _OUTGOING,
        "CrossChannel:bool LocalSize:count Alpha Beta Bias",
        ranks=(4,),
        same_sizes=True,
    ),
    "BATCH_NORMALIZATION_TRAINING": Row(
        _batch_norm,
        "InputTensor ScaleTensor BiasTensor FusedAddTensor?",
        "OutputTensor OutputMeanTensor OutputVarianceTensor",
        "Epsilon",
        optional=("FusedActivation",),
    ),
    **{
        name: Row(
            partial(_batch_norm_gradients, "TRAINING" in name),
            f"{_BOTH} MeanTensor VarianceTensor ScaleTensor",
            f"{_OUTGOING} OutputScaleGradientTensor OutputBiasGradientTensor",
            "Epsilon",
        )
        for name in ("BATCH_NORMALIZATION_GRAD", "BATCH_NORMALIZATION_TRAINING_GRAD")
    },
    "ADAM_OPTIMIZER": Row(
        _adam,
        " ".join([*(f"Input{name}" for name in _MOMENTS), "GradientTensor", "TrainingStepTensor"]),
        " ".join(f"Output{name}" for name in _MOMENTS),
        "LearningRate Beta1 Beta2 Epsilon",
        own_types={"TrainingStepTensor": (UINT32, *FLOATS)},
    ),
}
