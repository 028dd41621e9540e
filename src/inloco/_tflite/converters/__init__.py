"""The table from TFLite's operators to ours.

A converter gets the operator's inputs by position, with None for one that is left out, and as keywords the
options that it names. It may also ask for `dtype` and `quantization` (of its first output), `quantizations`
(of its inputs) and `output_count`. A fused activation that it does not name is applied to its result.
"""

from inloco._models.arguments import Converter
from inloco._tflite.converters import (
    detection,
    elementwise,
    indexing,
    layers,
    making,
    moving,
    recurrent,
    reducing,
    signal,
)

CONVERTERS: dict[str, Converter] = {
    **detection.CONVERTERS,
    **elementwise.CONVERTERS,
    **indexing.CONVERTERS,
    **layers.CONVERTERS,
    **making.CONVERTERS,
    **moving.CONVERTERS,
    **recurrent.CONVERTERS,
    **reducing.CONVERTERS,
    **signal.CONVERTERS,
}
CUSTOM = frozenset({*detection.CUSTOM, *layers.CUSTOM})
BIASES = layers.BIASES
STATES = recurrent.STATES
MOVING = indexing.MOVING.union(moving.CONVERTERS)
# These get a quantised tensor's stored integers. All others get real numbers, and give them.
ON_STORED = MOVING.union(making.CONVERTERS, elementwise.ON_STORED, layers.ON_STORED, reducing.ON_STORED)
# These get stored integers if their result is an integer without a scale.
ON_STORED_IF_UNSCALED = frozenset({"BATCH_MATMUL", "EMBEDDING_LOOKUP"})
# These take floats or indices first, and can apply quantised weights to them.
HYBRID = frozenset({*STATES, "CONV_2D", "DEPTHWISE_CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED"})
ON_COMPLEX = MOVING.union(signal.CONVERTERS, {"RANK", "SHAPE"})
# Attention's scores pass through these and are never stored.
SCORING = frozenset({*elementwise.CONVERTERS, "BATCH_MATMUL", "RESHAPE", "SOFTMAX", "TRANSPOSE"})
# For checked runs, where our name is not TFLite's in lower case.
OUR_NAMES = {
    "AVERAGE_POOL_2D": "average_pool",
    "BATCH_MATMUL": "matmul",
    "CONCATENATION": "concatenate",
    "CONV_2D": "conv",
    "CONV_3D": "conv",
    "CONV_3D_TRANSPOSE": "conv_transpose",
    "Convolution2DTransposeBias": "conv_transpose",
    "DEPTHWISE_CONV_2D": "conv",
    "DIV": "divide",
    "FULLY_CONNECTED": "matmul",
    "LOGISTIC": "sigmoid",
    "MAX_POOL_2D": "max_pool",
    "MUL": "multiply",
    "POW": "power",
    "REDUCE_PROD": "prod",
    "RESIZE_BILINEAR": "resize",
    "SUB": "subtract",
    "TRANSPOSE_CONV": "conv_transpose",
}
