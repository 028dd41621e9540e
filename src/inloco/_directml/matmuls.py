"""DirectML's matrix product and convolution."""

from inloco._base.errors import ShapeError, UnsupportedError
from inloco._directml.pooling import geometry, sliding
from inloco._directml.rows import CONVOLUTION, Fields, Row
from inloco._operators import convolution, matmuls, views
from inloco._tracing.tensor import Tensor


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _gemm(fields: Fields) -> Tensor:
    *batch, rows, columns = fields.sizes("OutputTensor")
    turns_a, turns_b = fields.TransA == "TRANSPOSE", fields.TransB == "TRANSPOSE"
    depth = fields.sizes("ATensor")[-2 if turns_a else -1]
    fields.require_sizes("ATensor", (*batch, depth, rows) if turns_a else (*batch, rows, depth))
    fields.require_sizes("BTensor", (*batch, columns, depth) if turns_b else (*batch, depth, columns))
    fields.require_sizes("CTensor", (*batch, rows, columns))
    a = views.swapaxes(fields.ATensor, -1, -2) if turns_a else fields.ATensor
    # Weights that a batch shares are packed once, and as one matrix they make the batch more rows.
    b = fields.distinct("BTensor", slice(-2))
    b = views.reshape(b, b.shape[-2:]) if all(size == 1 for size in b.sizes[:-2]) else b
    b = views.swapaxes(b, -1, -2) if turns_b else b
    result = _times(matmuls.matmul(a, b), fields.Alpha)
    return result if fields.CTensor is None else result + _times(fields.CTensor, fields.Beta)


def _output_padding(fields: Fields, axis: int, length: int) -> int:
    """The output's size may imply more than OutputPadding, which ONNX Runtime always sends as 0."""
    stride, dilation, given = fields.Strides[axis], fields.Dilations[axis], fields.OutputPadding[axis]
    reach = (fields.sizes("InputTensor")[2 + axis] - 1) * stride + (length - 1) * dilation + 1
    size = reach - fields.StartPadding[axis] - fields.EndPadding[axis]
    implied = fields.sizes("OutputTensor")[2 + axis] - size
    extra: int = implied if given < implied < max(stride, dilation) else given
    if size + extra < 1:
        raise ShapeError(f"StartPadding[{axis}] and EndPadding[{axis}] crop all of the result")
    return extra


def _convolution(fields: Fields) -> Tensor:
    x: Tensor = fields.InputTensor
    weights, groups = fields.FilterTensor, fields.GroupCount
    (first, second, *window), channels = fields.sizes("FilterTensor"), fields.sizes("InputTensor")[1]
    is_forward, keywords = fields.Direction == "FORWARD", sliding(fields, len(window))
    taken, made = (second * groups, first) if is_forward else (first, second * groups)
    if taken != channels or first % groups:
        raise ShapeError(
            f"FilterTensor of shape {fields.sizes('FilterTensor')} does not fit the {channels} channels "
            f"of InputTensor with GroupCount {groups}"
        )
    fields.require_sizes("BiasTensor", (1, made, *[1] * len(window)))
    bias = None if fields.BiasTensor is None else views.ravel(fields.BiasTensor)
    if fields.Mode == "CONVOLUTION":
        weights = views.flip(weights, list(range(2, x.ndim)))
    if is_forward:
        if any(fields.OutputPadding):
            raise UnsupportedError("OutputPadding other than 0 has a meaning only with Direction BACKWARD")
        geometry(fields, "InputTensor", "FilterTensor", window)
        return convolution.conv(x, weights, bias, group=groups, **keywords)
    extra = [_output_padding(fields, axis, length) for axis, length in enumerate(window)]
    return convolution.conv_transpose(x, weights, bias, group=groups, output_padding=extra, **keywords)


ROWS: dict[str, Row] = {
    "GEMM": Row(
        _gemm,
        "ATensor BTensor CTensor?",
        parameters="TransA TransB Alpha Beta",
        ranks=(2, 3, 4),
        optional=("FusedActivation",),
        also_fuses=("ELEMENT_WISE_CLIP", "ACTIVATION_SOFTMAX", "ACTIVATION_SOFTMAX1"),
        operators=("matmul",),
    ),
    "CONVOLUTION": Row(
        _convolution,
        "InputTensor FilterTensor BiasTensor?",
        parameters=f"Mode Direction {CONVOLUTION} OutputPadding:uint[] GroupCount:count",
        ranks=(3, 4, 5),
        enums={"Direction": "FORWARD BACKWARD"},
        optional=("FusedActivation",),
        also_fuses=("ELEMENT_WISE_CLIP",),
        operators=("conv", "conv_transpose"),
    ),
}
