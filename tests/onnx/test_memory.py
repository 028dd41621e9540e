"""A model's weights are in memory once: while it is read, and after kernels have them in panels."""

import gc
import io
import os
import threading
import tracemalloc
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf.message import DecodeError
from onnx import AttributeProto, helper, numpy_helper

import inloco as il
from inloco._compiler import weights
from inloco._graph.weight import Weight
from inloco._onnx import wire
from inloco._onnx.converters import EXPANDED
from inloco._onnx.structure import subgraphs, with_nested
from tests.helpers.layered_models import KINDS, layered
from tests.helpers.onnx_models import parse


@pytest.mark.parametrize(("kind", "as_nodes"), [*((kind, False) for kind in KINDS), ("product", True)])
@pytest.mark.sweep
def test_weights_are_held_once(kind, as_nodes, tmp_path):
    model, x, arrays = layered(kind, as_nodes)
    path, size = tmp_path / "model.onnx", sum(each.nbytes for each in arrays)
    onnx.save(model, path)
    # Leaves compiling, and what it caches, out of the count.
    il.load(model)(x)
    gc.collect()
    tracemalloc.start()
    try:
        program = il.load(path)
        loading = tracemalloc.get_traced_memory()[1]
        result = program(x)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert loading < 1.2 * size
    assert held < 1.5 * size
    assert peak < 1.9 * size
    session = onnxruntime.InferenceSession(path)
    (expected,) = session.run(None, {"v0": x})
    assert np.abs(result - expected).max() <= (0.05 if kind == "bytes" else 1e-4) * np.ptp(expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_released_weights_come_back_to_the_bit(kind):
    model, x, arrays = layered(kind)
    with mock.patch.object(Weight, "release", autospec=True, side_effect=Weight.release) as release:
        il.load(model)(x)
    restored = [call.args[0].values() for call in release.call_args_list]
    assert [(each.shape, each.tobytes()) for each in restored] == [
        (each.shape, each.tobytes()) for each in arrays
    ]


@pytest.mark.parametrize("check_numerics", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_a_new_plan_restores_no_weight(kind, check_numerics):
    model, x, _ = layered(kind)
    program = il.load(model, check_numerics=check_numerics)
    expected, plans = program(x), il.stats()["plans"]
    with mock.patch.object(weights, "unpack", side_effect=AssertionError):
        result = program(x, out=np.zeros_like(expected, order="F"))
    assert il.stats()["plans"] > plans
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.ptp(expected))


def test_a_released_weight_serves_its_other_readers_across_a_cut():
    model = parse(
        """(float[N,64] x) => (float[M,64] y) {
            a = MatMul(x, u) b = MatMul(a, w) found = NonZero(b) zero = Constant<value_int=1>()
            rows = Gather(found, zero) c = Gather(u, rows) d = Gather(w, rows) y = Sub(c, d)
        }"""
    )
    u, w, x = np.random.default_rng(0).integers(-3, 4, (3, 64, 64)).astype("f4")
    model.graph.initializer.extend([numpy_helper.from_array(u, "u"), numpy_helper.from_array(w, "w")])
    program = il.load(model)
    for given in (x[:2], x.T[:3], x[:1]):
        np.testing.assert_array_equal(program(given), (u - w)[np.nonzero(given @ u @ w)[1]])


def nested():
    """Large tensors in every place that can hold one."""
    tensors = [numpy_helper.from_array(np.full(4100, at, "f4"), f"w{at}") for at in range(4)]
    constants = [helper.make_node("Constant", [], [each.name], value=each) for each in tensors]
    branch = helper.make_graph([constants[1]], "branch", [], [], [tensors[2]])
    graph = helper.make_graph(
        [helper.make_node("If", ["c"], ["y"], then_branch=branch)], "", [], [], tensors[:1]
    )
    return helper.make_model(graph, functions=[helper.make_function("own", "F", [], [], constants[3:], [])])


def parsed(message, contents):
    """With the contents back in their places; None if protobuf refuses it."""
    try:
        model = onnx.ModelProto.FromString(message)
    except DecodeError:
        return None
    nodes = list(with_nested([*model.graph.node, *(node for each in model.functions for node in each.node)]))
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    attributes = [each for node in nodes for each in node.attribute]
    graphs += [each.g for each in attributes]
    nodes += [node for graph in graphs for node in graph.node]
    tensors = [each.t for node in nodes for each in node.attribute]
    for tensor in (*tensors, *(each for graph in graphs for each in graph.initializer)):
        if tensor.raw_data in contents:
            tensor.raw_data = contents[tensor.raw_data].tobytes()
    return model


def test_protobuf_sees_no_large_tensor():
    message, contents = wire.split(io.BytesIO(nested().SerializeToString()))
    assert len(message) < 500
    assert len(contents) == 4
    assert parsed(message, contents) == nested()


def test_damage_has_the_effect_that_protobuf_gives_it(is_thorough):
    whole = nested().SerializeToString()
    starts = [at for at in range(len(whole)) if whole[at : at + 4] != whole[at + 4 : at + 8]]
    random = np.random.default_rng(0)
    for at in starts[:: 1 if is_thorough else 5]:
        changed = (whole[:at] + bytes([byte]) + whole[at + 1 :] for byte in random.integers(0, 256, 6))
        for data in (whole[:at], *changed):
            assert parsed(*wire.split(io.BytesIO(data))) == parsed(data, {})


def test_a_large_tensor_must_match_its_declared_size():
    model, _, _ = layered("product")
    model.graph.initializer[0].raw_data += b"1234"
    with pytest.raises(il.ModelError, match=r"initializer 'w0'.*does not match"):
        il.load(model.SerializeToString())


def test_no_operator_that_runs_as_its_definition_has_a_tensor_attribute():
    # Its body is read without the file, so a large one would not be found. SequenceMap runs as a Loop.
    kinds, defined = {AttributeProto.TENSOR, AttributeProto.GRAPH}, EXPANDED - {"SequenceMap"}
    for schema in onnx.defs.get_all_schemas_with_history():
        assert schema.name not in defined or kinds.isdisjoint(int(a.type) for a in schema.attributes.values())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_model_can_come_through_a_pipe(tmp_path):
    model, x, _ = layered("product")
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_bytes, args=[model.SerializeToString()], daemon=True).start()
    np.testing.assert_array_equal(il.load(path)(x), il.load(model)(x))
