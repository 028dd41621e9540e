"""The published all-MiniLM-L6-v2, which is downloaded on first use."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import inloco as il
from tests.helpers.environment import needs_models
from tests.helpers.onnx_models import compiled, reference, session_for

pytestmark = needs_models


@pytest.fixture(scope="module")
def minilm():
    """The model's path, and real sentences tokenised for it."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "embed_sentences.py"))
    path = example["hf_hub_download"](example["REPOSITORY"], "onnx/model.onnx")
    return path, example["tokenise"](example["SENTENCES"])


def assert_matches(states, path, feeds):
    np.testing.assert_allclose(states, reference(path, feeds)["last_hidden_state"], 0, 1e-4, strict=True)


def test_the_command_matches_onnx_runtime(minilm, tmp_path):
    path, feeds = minilm
    np.savez(tmp_path / "tokens.npz", **feeds)
    command = ["run", path, "--input", tmp_path / "tokens.npz", "--output", tmp_path / "states.npz"]
    subprocess.run([sys.executable, "-m", "inloco", *command], check=True)
    with np.load(tmp_path / "states.npz") as saved:
        assert_matches(saved["last_hidden_state"], path, feeds)


@pytest.mark.parametrize("first", [(1, 1), (3, 9)])
def test_new_sizes_compile_nothing(minilm, first):
    path, tokens = minilm

    def feeds(batch, length):
        return {name: np.tile(each, (3, 12))[:batch, :length].copy() for name, each in tokens.items()}

    program = il.load(path)
    program.run(feeds(*first))
    before = compiled(), il.stats()["traces"]
    for sizes in [(1, 1), (1, 128), (2, 1), (8, 17)]:
        assert_matches(program.run(feeds(*sizes))["last_hidden_state"], path, feeds(*sizes))
    assert (compiled(), il.stats()["traces"]) == before


def first_fault(model, feeds):
    """The first node in graph order to which ONNX Runtime, rewriting nothing, gives a NaN or Inf."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    names = [name for node in model.graph.node for name in node.output]
    for name in names:
        exposed.graph.output.add(name=name)
    session = session_for(exposed, optimises=False)
    values = dict(zip(names, session.run(names, feeds), strict=True))
    return next(
        node for node in model.graph.node if not all(np.isfinite(values[name]).all() for name in node.output)
    )


# The first overflows in the weight's own product; the second only in the norm that follows.
@pytest.mark.parametrize(("largest", "operator"), [(3e38, "MatMul"), (1e25, "Pow")])
def test_an_overflowing_weight_is_traced_to_the_node_that_onnx_runtime_shows(minilm, largest, operator):
    path, feeds = minilm
    model = onnx.load(path)
    (product,) = (node for node in model.graph.node if node.name == "/encoder/layer.3/output/dense/MatMul")
    (weight,) = (each for each in model.graph.initializer if each.name == product.input[1])
    values = numpy_helper.to_array(weight)
    scaled = values / np.abs(values).max() * np.float32(largest)
    assert np.isfinite(scaled).all()
    weight.CopyFrom(numpy_helper.from_array(scaled, weight.name))
    guilty = first_fault(model, feeds)
    assert guilty.op_type == operator
    with pytest.raises(il.NumericsError) as caught:
        il.load(model, check_numerics=True).run(feeds)
    assert caught.value.origin == guilty.name
