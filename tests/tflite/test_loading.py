"""Files, signatures, sizes, stored weights and errors."""

import subprocess
import sys

import numpy as np
import pytest

import inloco as il
from tests.helpers.tflite_models import assert_matches, new_graph, schema

random = np.random.default_rng(0)
X = np.float32([1, 2, 4])


def chain():
    graph = new_graph()
    inner = graph.add("LOG", [graph.input(shape=(3,), name="x")], graph.tensor(shape=(3,), name="inner"))
    return graph.gives(graph.add("NEG", [inner], graph.tensor(shape=(3,), name="y")))


def test_a_model_is_told_by_its_contents_and_needs_no_onnx(tmp_path):
    data, path = chain().serialised(), tmp_path / "misnamed.onnx"
    path.write_bytes(data)
    for source in (path, str(path), data, bytearray(data), memoryview(data)):
        np.testing.assert_allclose(il.load(source).run({"x": X})["y"], -np.log(X))
    script = "import sys, inloco; inloco.load(sys.argv[1]); assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_unreadable_files(tmp_path):
    path = tmp_path / "model.tflite"
    with pytest.raises(il.ModelError, match="cannot read"):
        il.load(path)
    path.write_bytes(b"not a model at all")
    with pytest.raises(il.ModelError, match="not a TFLite model"):
        il.load(path)
    with pytest.raises(il.ModelError, match="truncated"):
        il.load(chain().serialised()[:-40])


@pytest.mark.parametrize("field", ["builtinCode", "deprecatedBuiltinCode"])
def test_an_operator_code_may_be_in_either_field(field):
    graph = new_graph()
    graph.gives(graph.add("MUL", [graph.input(shape=(3,)), np.float32([10])], kind="Mul"))
    setattr(graph.model.operatorCodes[0], field, 0)
    assert assert_matches(graph, [X])(X).tolist() == [10, 20, 40]


def test_inner_outputs():
    data = chain().serialised()
    np.testing.assert_allclose(il.load(data, outputs=["inner"]).run({"x": X})["inner"], np.log(X))
    with pytest.raises(il.ArgumentError, match="'absent'"):
        il.load(data, outputs=["absent"])


def test_checked_run_names_the_output_tensor():
    data = chain().serialised()
    with pytest.raises(il.NumericsError) as caught:
        il.load(data, check_numerics=True)(np.float32([1, -1, 2]))
    assert (caught.value.operator, caught.value.origin, caught.value.index) == ("log", "inner", (1,))
    assert np.isnan(il.load(data, check_numerics=True, unchecked=["inner", "NEG"])(-X)).all()


def test_signatures_pick_a_subgraph_and_name_its_tensors():
    graph = chain()
    second = graph.another()
    a, b = second.input(shape=(3,)), second.input(shape=(3,))
    second.gives(difference := second.add("SUB", [a, b], "float32", "Sub"))
    second.sign("subtract", {"less": b, "whole": a}, {"rest": difference})
    data = graph.serialised()
    program = il.load(data, signature="subtract")
    assert list(program.inputs) == ["whole", "less"]
    assert program.run({"whole": 3 * X, "less": X})["rest"].tolist() == [2, 4, 8]
    assert list(il.load(data).inputs) == ["x"]
    with pytest.raises(il.ArgumentError, match="no signature 'add'; the model has 'subtract'"):
        il.load(data, signature="add")


def test_resizable_input_compiles_once():
    graph = new_graph()
    x = graph.input(shape=(1, -1, -1, 3), name="image")
    operands = [x, *(random.standard_normal(shape, np.float32) for shape in ((4, 3, 3, 3), (4,)))]
    y = graph.add("CONV_2D", operands, "float32", "Conv2D", strideH=1, strideW=1)
    height = graph.add(
        "SLICE", [graph.add("SHAPE", [y], "int32", "Shape", outType=2), np.int32([1]), np.int32([1])], "int32"
    )
    graph.gives(
        graph.add(
            "RESHAPE", [y, graph.add("CONCATENATION", [height, np.int32([-1])], "int32", "Concatenation")]
        )
    )
    program = assert_matches(
        graph, *([random.random((1, *size, 3), np.float32)] for size in ((9, 12), (14, 11)))
    )
    assert program.inputs["image"].shape == (1, "image[1]", "image[2]", 3)
    before = il.stats()["kernels_compiled"]
    assert program(np.zeros((1, 17, 13, 3), np.float32)).shape == (17, 52)
    assert il.stats()["kernels_compiled"] == before


def sparse_layout(segments, indices):
    """Of a (4, 6) matrix in blocks of (2, 3)."""

    def level(size=0, *vectors):
        found = schema.DimensionMetadataT()
        found.denseSize, found.format = size, int(bool(vectors))
        if vectors:
            found.arraySegmentsType = found.arrayIndicesType = schema.SparseIndexVector.Uint8Vector
            found.arraySegments, found.arrayIndices = schema.Uint8VectorT(), schema.Uint8VectorT()
            found.arraySegments.values, found.arrayIndices.values = vectors
        return found

    layout = schema.SparsityParametersT()
    layout.traversalOrder, layout.blockMap = [0, 1, 2, 3], [0, 1]
    layout.dimMetadata = [level(2), level(0, segments, indices), level(2), level(3)]
    return layout


def with_sparse_weights(segments, indices):
    graph = new_graph()
    w = graph.tensor(
        "float16", (4, 6), data=np.arange(18, dtype=np.float16), sparsity=sparse_layout(segments, indices)
    )
    w = graph.add("DEQUANTIZE", [graph.add("DENSIFY", [w], "float16")])
    return graph.gives(graph.add("MUL", [graph.input(shape=(6,)), w], "float32", "Mul"))


def test_sparse_float16_weights_become_constants():
    assert assert_matches(with_sparse_weights([0, 1, 3], [1, 0, 1]), [np.tile(X, 2)]).kernel_count == 1


@pytest.mark.parametrize(
    ("segments", "indices"), [([0, 1, 3], [2, 0, 1]), ([0, 4, 3], [1, 0, 1]), ([0, 3], [1, 0, 1])]
)
def test_invalid_sparse_layout(segments, indices):
    with pytest.raises(il.ModelError, match="sparse layout"):
        il.load(with_sparse_weights(segments, indices).serialised())


def test_one_error_names_all_that_is_missing():
    graph = chain()
    y = graph.add("Second", [graph.add("First", graph.table.outputs)])
    data = graph.gives(graph.add("SKIP_GRAM", [y])).serialised()
    with pytest.raises(
        il.UnsupportedError, match=r"custom operator First .*custom operator Second .*SKIP_GRAM"
    ):
        il.load(data)
    assert il.load(data, outputs=["y"])(X).shape == (3,)


@pytest.mark.parametrize(
    ("operator", "operands", "message"),
    [
        ("ADD", lambda graph, x: [x, 99], "refers to tensor 99"),
        ("ADD", lambda graph, x: [x, graph.tensor(shape=(3,), name="ghost")], "'ghost' is read before"),
        ("ADD", lambda graph, x: [x, graph.tensor(shape=(3,), data=X[:2])], "needs 12 bytes"),
        ("ADD", lambda graph, x: [x, graph.tensor(shape=(3,), buffer=7)], "refers to buffer 7"),
        ("ADD", lambda graph, x: [x, None], "left out"),
        ("ADD", lambda graph, x: [x], "do not suit it"),
        ("ADD", lambda graph, x: [x, X[:2]], "ADD at tensor 'y': shapes"),
        ("ADD", lambda graph, x: [x, np.int32([1])], "one type"),
        ("ADD", lambda graph, x: [x, graph.constant(np.int8([1, 2, 3]), scale=[1, 2])], "has 2 scales"),
        ("ADD", lambda graph, x: [x, graph.constant(np.int8([1]), scale=1, zero=300)], "does not fit"),
        ("RESHAPE", lambda graph, x: [x, X], "must be an integer"),
        ("SOFTMAX", lambda graph, x: [x], "beta"),
        ("FILL", lambda graph, x: [np.int32([1 << 30] * 2), X[:1]], "elements"),
    ],
)
def test_invalid_operator(operator, operands, message):
    graph = new_graph()
    graph.gives(graph.add(operator, operands(graph, graph.input(shape=(3,))), graph.tensor(name="y")))
    with pytest.raises(il.ModelError, match=message):
        il.load(graph.serialised())
