"""Calling a DirectML operator whose inputs are described by the arrays themselves."""

import numpy as np
from onnx import helper

from inloco import TensorDesc
from inloco.directml import compile_operator
from tests.helpers.onnx_models import session_for


def compiled(name, **fields):
    """The program and its arguments. Inputs are arrays, or lists of them; the rest is passed on."""
    arrays = {}
    for field, value in fields.items():
        if isinstance(value, np.ndarray):
            arrays[field], fields[field] = value, TensorDesc(value.shape, value.dtype)
        elif isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            arrays |= {f"{field}[{number}]": each for number, each in enumerate(value)}
            fields[field] = [TensorDesc(each.shape, each.dtype) for each in value]
    program = compile_operator(name, **fields)
    return program, [arrays[field] for field in program.inputs]


def call(name, **fields):
    program, arrays = compiled(name, **fields)
    return program(*arrays)


def like(array, dtype=None):
    return TensorDesc(array.shape, dtype or array.dtype)


def floats(*shape):
    return TensorDesc(shape, "float32")


def normal(seed):
    generator = np.random.default_rng(seed)
    return lambda *shape: generator.standard_normal(shape).astype("float32")


def assert_near(actual, expected, tolerance=1e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def differences(function, x, incoming, step=1e-6):
    """The gradient of `sum(function(x) * incoming)`, by central differences in float64."""
    x, result = x.astype("float64"), np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        nudge = np.zeros(x.shape)
        nudge[index] = step
        result[index] = np.sum((function(x + nudge) - function(x - nudge)) * incoming) / (2 * step)
    return result


def windows_of(x, fields, border):
    """(batch, channels, *windows, taps), for the fields of a pooling."""
    rank = x.ndim - 2
    dilations = fields.get("Dilations", [1] * rank)
    pads = [(0, 0), (0, 0), *zip(fields["StartPadding"], fields["EndPadding"], strict=True)]
    spans = [(size - 1) * gap + 1 for size, gap in zip(fields["WindowSize"], dilations, strict=True)]
    padded = np.pad(x, pads, constant_values=border)
    seen = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    seen = seen[(..., *(slice(None, None, each) for each in (*fields["Strides"], *dilations)))]
    return seen.reshape(*seen.shape[: x.ndim], -1)


def average_of_windows(x, fields):
    counts = windows_of(np.ones(x.shape), fields, fields["IncludePadding"]).sum(-1)
    return windows_of(x, fields, 0).sum(-1) / counts


def by_onnx_runtime(operator, arrays, outputs=1, domain="", **attributes):
    """The results of one node. An input that is None is left out."""
    names = ["" if each is None else f"x{number}" for number, each in enumerate(arrays)]
    feeds = {name: each for name, each in zip(names, arrays, strict=True) if name}
    results = [f"y{number}" for number in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
            for name, each in feeds.items()
        ],
        list(map(helper.make_empty_tensor_value_info, results)),
    )
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    return session_for(model).run(None, feeds)
