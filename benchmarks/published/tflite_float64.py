"""A float64 run, in NumPy, of the few operators that a model needs for judging rounding errors."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit

_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {getattr(schema.TensorType, name.upper()): name for name in ("float16", "float32", "int32")}
_BOUNDS = {0: (-np.inf, np.inf), 1: (0, np.inf), 3: (0, 6)}


def _windows(x, window, options, border=0.0):
    """(batch, rows, columns, channels, *window)"""
    strides, widths = (options.strideH, options.strideW), []
    for size, length, stride in zip(x.shape[1:3], window, strides, strict=True):
        surplus = max(-size % stride + length - stride, 0) * (options.padding == schema.Padding.SAME)
        widths.append((surplus // 2, surplus - surplus // 2))
    padded = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=border)
    return sliding_window_view(padded, window, (1, 2))[:, :: strides[0], :: strides[1]]


def _resize(options, x, sizes):
    assert not options.alignCorners
    half = options.halfPixelCenters / 2
    for axis, new in enumerate(sizes, 1):
        old = x.shape[axis]
        places = np.clip((np.arange(new) + half) * old / new - half, 0, old - 1)
        weights = np.maximum(1 - np.abs(places[:, None] - np.arange(old)), 0)
        x = np.moveaxis(np.tensordot(weights, x, (1, axis)), 0, axis)
    return x


def _transposed(_, x, w, b):
    """MediaPipe's custom operator, for windows as long as their strides."""
    blocks = np.einsum("nhwc,oijc->nhiwjo", x, w)
    return blocks.reshape(len(x), x.shape[1] * w.shape[1], -1, len(w)) + b


_OPERATORS = {
    "ADD": lambda _, a, b: a + b,
    "AVERAGE_POOL_2D": lambda options, x: np.nanmean(
        _windows(x, (options.filterHeight, options.filterWidth), options, np.nan), (4, 5)
    ),
    "CONV_2D": lambda options, x, w, b: (
        np.tensordot(_windows(x, w.shape[1:3], options), w, ((4, 5, 3), (1, 2, 3))) + b
    ),
    "CUSTOM": _transposed,
    "DEPTHWISE_CONV_2D": lambda options, x, w, b: (
        np.einsum("nhwcij,ijc->nhwc", _windows(x, w.shape[1:3], options), w[0]) + b
    ),
    "DEQUANTIZE": lambda _, x: x,
    "HARD_SWISH": lambda _, x: x * np.clip(x + 3, 0, 6) / 6,
    "LOGISTIC": lambda _, x: expit(x),
    "MAX_POOL_2D": lambda options, x: _windows(
        x, (options.filterHeight, options.filterWidth), options, -np.inf
    ).max((4, 5)),
    "MEAN": lambda options, x, axes: x.mean(tuple(axes), keepdims=options.keepDims),
    "MUL": lambda _, a, b: a * b,
    "PAD": lambda _, x, widths: np.pad(x, widths),
    "RELU": lambda _, x: np.maximum(x, 0),
    "RESHAPE": lambda _, x, shape: x.reshape(shape),
    "RESIZE_BILINEAR": _resize,
}


def in_float64(data, x):
    model = schema.ModelT.InitFromPackedBuf(data)
    (graph,) = model.subgraphs
    values = {graph.inputs[0]: x.astype(np.float64)}
    for index, tensor in enumerate(graph.tensors):
        if (contents := model.buffers[tensor.buffer].data) is not None:
            array = contents.view(_TYPES[tensor.type]).reshape(tensor.shape)
            values[index] = array.astype(np.float64) if array.dtype.kind == "f" else array
    for operator in graph.operators:
        code, options = model.operatorCodes[operator.opcodeIndex], operator.builtinOptions
        function = _OPERATORS[_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]]
        result = function(options, *(values[each] for each in operator.inputs))
        values[operator.outputs[0]] = np.clip(
            result, *_BOUNDS[getattr(options, "fusedActivationFunction", 0)]
        )
    return [values[each] for each in graph.outputs]
