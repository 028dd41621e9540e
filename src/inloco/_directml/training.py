"""DirectML's operators for training."""

from functools import partial

from inloco._base.dtypes import FLOAT64, UINT32
from inloco._base.errors import ShapeError
from inloco._directml.moving import window_starts
from inloco._directml.pooling import pooling_windows
from inloco._directml.rows import ALL, FLOATS, NUMBERS, SIGNED_NUMBERS_32, WINDOW, Fields, Row, positional
from inloco._operators import gradients
from inloco._operators.arithmetic import power, sqrt, square
from inloco._operators.normalisations import centred
from inloco._operators.reductions import mean, reduce
from inloco._operators.windows import WindowAxis
from inloco._tracing.operands import as_tensor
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


def _slice(fields: Fields) -> Tensor:
    starts = window_starts(fields, _OUTGOING, _INCOMING)
    return gradients.slice_gradient(
        fields.InputGradientTensor, fields.sizes(_OUTGOING), starts, fields.InputWindowStrides
    )


def _pooled_axes(fields: Fields, *others: str) -> list[int]:
    """Statistics are taken over the axes on which ScaleTensor has size 1. `others` must have its sizes."""
    sizes, full = fields.sizes("ScaleTensor"), fields.sizes("InputTensor")
    if any(size not in (1, whole) for size, whole in zip(sizes, full, strict=True)):
        raise ShapeError(f"each size of ScaleTensor, {sizes}, must be 1 or that of InputTensor, {full}")
    for name in others:
        fields.require_sizes(name, sizes)
    return [axis for axis, size in enumerate(sizes) if size == 1]


def _batch_norm(fields: Fields) -> tuple[Tensor, ...]:
    """The input normalised by its own mean and biased variance, and those two."""
    x, axes = fields.InputTensor, _pooled_axes(fields, "BiasTensor")
    fields.require_sizes("FusedAddTensor", fields.sizes("InputTensor"))
    deviations = centred(x, axes)
    variance = mean(square(deviations), axes, keepdims=True)
    result = deviations * (fields.ScaleTensor / sqrt(variance + fields.Epsilon)) + fields.BiasTensor
    result = result if fields.FusedAddTensor is None else result + fields.FusedAddTensor
    return result, mean(x, axes, keepdims=True), variance


def _batch_norm_gradients(is_training: bool, fields: Fields) -> tuple[Tensor, ...]:
    """With respect to the input, the scale and the bias. In training, the statistics depend on the input."""
    axes = _pooled_axes(fields, "MeanTensor", "VarianceTensor")
    fields.require_sizes(_INCOMING, fields.sizes("InputTensor"))
    x, incoming, variance = fields.InputTensor, fields.InputGradientTensor, fields.VarianceTensor
    deviation = sqrt(variance + fields.Epsilon)
    of_scale = reduce("add", incoming * (x - fields.MeanTensor), axes) / deviation
    of_bias = reduce("add", incoming, axes)
    if is_training:
        deviations = centred(x, axes)
        slope = mean(incoming * deviations, axes, keepdims=True) / (variance + fields.Epsilon)
        incoming = incoming - mean(incoming, axes, keepdims=True) - deviations * slope
    return incoming * (fields.ScaleTensor / deviation), of_scale, of_bias


def _adam(fields: Fields) -> tuple[Tensor, ...]:
    """The new parameters and moments. Epsilon joins the second moment's root before its correction."""
    shape = fields.sizes("InputParametersTensor")
    for name in fields.declared:
        fields.require_sizes(name, [1] * len(shape) if name == "TrainingStepTensor" else shape)
    parameters, gradient = fields.InputParametersTensor, fields.GradientTensor
    first_moment = fields.InputFirstMomentTensor * fields.Beta1 + gradient * (1 - fields.Beta1)
    second_moment = fields.InputSecondMomentTensor * fields.Beta2 + square(gradient) * (1 - fields.Beta2)
    # Early on these differences cancel most of float32's digits.
    step = as_tensor(fields.TrainingStepTensor, FLOAT64)
    first, second = (1 - power(as_tensor(decay, FLOAT64), step) for decay in (fields.Beta1, fields.Beta2))
    pace = as_tensor(fields.LearningRate * sqrt(second) / first, parameters.dtype)
    change = pace * first_moment / (sqrt(second_moment) + fields.Epsilon)
    return parameters - change, first_moment, second_moment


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
