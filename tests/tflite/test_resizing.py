"""Inputs of other sizes than a TFLite file fixes, against LiteRT after `resize_tensor_input`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import inloco as il
from tests.helpers.onnx_models import compiled
from tests.helpers.tflite_models import Peer, new_graph

random = np.random.default_rng(0)


def values(*shape):
    return random.standard_normal(shape).astype(np.float32)


def classifier(flat_shape):
    graph = new_graph()
    x = graph.input(shape=(1, 6, 6, 3), name="x")
    y = graph.add("CONV_2D", [x, values(4, 3, 3, 3), values(4)], kind="Conv2D", strideH=2, strideW=2)
    y = graph.add("MEAN", [y, np.int32([1, 2])], kind="Reducer", keepDims=True)
    y = graph.add("RESHAPE", [y, np.int32(flat_shape)])
    y = graph.add("FULLY_CONNECTED", [y, values(5, 4), values(5)], kind="FullyConnected")
    return graph.gives(y).serialised()


def bound(program, x, out):
    program.bind(x, out=out).dispatch()
    return out


WAYS = {
    "call": lambda program, x, out: program(x),
    "out": lambda program, x, out: program(x, out=out),
    "bind": bound,
    "pickle": lambda program, x, out: pickle.loads(pickle.dumps(program))(x),
    "jit": lambda program, x, out: il.jit(lambda x: program(x))(x),
    "compile": lambda program, x, out: il.jit(lambda x: program(x)).compile(
        il.TensorDesc(("n", "h", "w", 3), "float32")
    )(x),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sweep
def test_fixed_sizes_change_as_in_litert(way):
    data = classifier([-1, 4])
    program, peer = il.load(data), Peer(data)
    for shape in [(1, 6, 6, 3), (3, 6, 6, 3), (2, 9, 5, 3), (1, 6, 6, 3)]:
        (expected,) = peer(x := values(*shape))
        assert_allclose(WAYS[way](program, x, np.empty_like(expected)), expected, atol=1e-4, strict=True)
    assert program.inputs["x"].shape == (1, 6, 6, 3)


def test_a_further_batch_size_compiles_nothing():
    program = il.load(classifier([-1, 4]))
    program(values(5, 6, 6, 3))
    before = compiled()
    assert program(values(7, 6, 6, 3)).shape == (7, 5)
    assert compiled() == before


def test_sizes_that_the_operators_cannot_take_are_refused():
    program = il.load(data := classifier([1, 4]))
    with pytest.raises(RuntimeError):
        Peer(data)(values(2, 6, 6, 3))
    for call in (program, il.jit(lambda x: program(x))):
        with pytest.raises(
            il.ShapeError, match=r"resize input 'x' from \(1, 6, 6, 3\) to \(2, 6, 6, 3\): RESHAPE"
        ):
            call(values(2, 6, 6, 3))
        with pytest.raises(il.ShapeError, match="CONV_2D"):
            call(values(1, 6, 6, 2))
        with pytest.raises(il.ShapeError, match="must have shape"):
            call(values(6, 6, 3))
    with pytest.raises(il.ShapeError):
        il.load(classifier([-1, 4]))(values(2, 6, 6, 3), out=values(1, 5))


def test_check_takes_resized_inputs():
    data, x = classifier([-1, 4]), values(3, 7, 7, 3)
    (output,) = il.check(data, {"x": x}).outputs
    assert output.statistics.maximum == pytest.approx(Peer(data)(x)[0].max(), abs=1e-4)
