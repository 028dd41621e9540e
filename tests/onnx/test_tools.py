"""The files that ONNX Runtime's optimisers and quantisers write."""

import pickle

import numpy as np
import onnx
import pytest

import inloco as il
from benchmarks.published.matching import reference
from benchmarks.published.tools import EXTENDED, TOOLED_MODELS, TOOLS
from tests.helpers.environment import needs_models
from tests.helpers.microsoft_cases import case_of
from tests.helpers.onnx_models import reference as onnx_runtime
from tests.helpers.tiny_network import tiny_feeds, write_tiny

WRITTEN = {
    "extended": {"FusedConv", "BiasGelu"},
    "transformers": {"BiasGelu", "SkipLayerNormalization"},
    "dynamic": {"ConvInteger", "MatMulInteger"},
    "static": {"QLinearConv", "QLinearAdd", "QLinearMul"},
    "int4": {"MatMulNBits"},
    "int4-level4": {"MatMulNBits"},
}
QUICK = ("minilm-transformers", "lstm-dynamic")


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.name)
@pytest.mark.sweep
def test_a_tiny_network_matches_after_each_tool(tool, tmp_path):
    original, path = write_tiny(tmp_path, tool)
    assert WRITTEN[tool.name] <= {node.op_type for node in onnx.load(path).graph.node}
    program = il.load(path)
    for feeds in (tiny_feeds(), tiny_feeds(3, 10)):
        reference(onnx_runtime, path, feeds, original if tool.quantises else None).check(program.run(feeds))


def test_an_optimised_model_is_pickled_with_its_exemptions(tmp_path):
    _, path = write_tiny(tmp_path, EXTENDED)
    feeds = {"image": np.sign(tiny_feeds()["image"]) * np.float32(3e38)}

    def culprit(*unchecked):
        program = il.load(path, outputs=["planes"], check_numerics=True, unchecked=unchecked)
        try:
            pickle.loads(pickle.dumps(program)).run(feeds)
        except il.NumericsError as error:
            return error.operator

    assert (culprit(), culprit("conv"), culprit("com.microsoft.FusedConv")) == ("conv", None, None)


def test_a_fix_of_an_optimised_model_runs_in_onnx_runtime(tmp_path):
    (model, feeds), fixed = case_of("BiasGelu", 0).build(), tmp_path / "fixed.onnx"
    il.check(model, feeds, dtype="float16", fix=fixed)
    assert onnx.TensorProto.FLOAT16 in {each.data_type for each in onnx.load(fixed).graph.initializer}
    np.testing.assert_allclose(
        onnx_runtime(str(fixed), feeds)["y"], onnx_runtime(model, feeds)["y"], atol=5e-3
    )


@needs_models
@pytest.mark.parametrize(
    "model",
    [
        pytest.param(each, marks=[pytest.mark.slow] * (each.name not in QUICK), id=each.name)
        for each in TOOLED_MODELS
    ],
)
def test_a_published_model_matches_after_each_tool(model):
    path = model.fetch()
    program = il.load(path)
    for sizes in model.timed:
        feeds = model.feeds(*sizes)
        reference(onnx_runtime, path, feeds, model.original and model.original.fetch()).check(
            program.run(feeds)
        )
