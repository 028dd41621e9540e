"""The tables from ONNX's operators to ours.

A converter takes the node's inputs by position, None for one that is left out, and its attributes by
name. An attribute that it does not name is refused. It may also ask for `opset` and `output_count`.
"""

from inloco._onnx.converters import control, elementwise, making, moving, quantised, reducing, vision
from inloco._onnx.converters.arguments import Converter

CONVERTERS: dict[str, Converter] = {
    **elementwise.CONVERTERS,
    **control.CONVERTERS,
    **quantised.CONVERTERS,
    **vision.CONVERTERS,
    **making.CONVERTERS,
    **moving.CONVERTERS,
    **reducing.CONVERTERS,
}

# These run as the function bodies that ONNX gives them, which need only the operators above.
EXPANDED = frozenset(
    {
        "Attention",
        "CenterCropPad",
        "DepthToSpace",
        "GeGLU",
        "GroupNormalization",
        "MeanVarianceNormalization",
        "NegativeLogLikelihoodLoss",
        "RotaryEmbedding",
        "SoftmaxCrossEntropyLoss",
        "SpaceToDepth",
        "SwiGLU",
    }
)
