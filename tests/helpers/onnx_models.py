"""Small models for the ONNX tests."""

from contextlib import contextmanager

import numpy as np
import onnx.parser
import onnxruntime

import inloco as il


def parse(graph, opset=18, functions="", ir=10):
    """A model from ONNX's text form, starting at the graph's signature."""
    header = f'<ir_version: {ir}, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>'
    return onnx.parser.parse_model(f"{header} test {graph} {functions}")


def random_feeds(program, **sizes):
    generator = np.random.default_rng(0)
    return {
        name: (generator.standard_normal([sizes.get(size, size) for size in each.shape]) * 5).astype(
            each.dtype
        )
        for name, each in program.inputs.items()
    }


def session_for(model, optimises=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def reference(model, feeds):
    session = session_for(model)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_matches_reference(model, program, feeds):
    results, expected = program.run(feeds), reference(model, feeds)
    assert list(results) == list(expected)
    for name, result in results.items():
        np.testing.assert_allclose(result, expected[name], rtol=1e-5, atol=1e-5, strict=True, err_msg=name)


def compiled():
    return il.stats().get("kernels_compiled", 0) + il.stats().get("kernels_from_disk", 0)


@contextmanager
def building_nothing():
    before = il.stats()
    yield
    assert il.stats() == before
