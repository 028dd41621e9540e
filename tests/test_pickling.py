"""Pickles of functions, programs, values and errors: in this process, in another, and as Dask's tokens."""

import copy
import gc
import io
import pickle
import pickletools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import onnx
import pytest
from dask.tokenize import tokenize
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from inloco import TensorDesc, directml
from tests.helpers.layered_models import KINDS, layered
from tests.helpers.onnx_models import parse, reference
from tests.helpers.processes import run_fresh

X = np.float32([[1, -2, 3], [4, 5, -6]])
GAIN = np.float32([1, 2, 3])


def again(value, pickler=pickle):
    return pickle.loads(pickler.dumps(value))


def names_in(data):
    """The modules of ours that a pickle mentions."""
    return {
        text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and text.startswith("inloco")
    }


@il.jit(static="axis", check_numerics=True)
def spread(x, axis=0):
    return il.sum(x * GAIN, axis)


def shifted(x, by):
    return il.log(x + by)


class Layer:
    def __init__(self, gain):
        self.gain = gain
        self.own = il.jit(self.plain)
        self.program = self.own.compile(TensorDesc(("n", 3), "float32"))

    def plain(self, x, bias=1.0):
        return x * self.gain + bias

    @il.jit
    def forward(self, x):
        return x * self.gain


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_what_a_module_defines_is_found_by_name(pickler, protocol):
    for value in (spread, Layer.forward, il.relu, il.selu, il.einsum):
        assert pickle.loads(pickler.dumps(value, protocol)) is value


def test_a_function_keeps_its_options():
    function = again(il.jit(shifted, static="by", check_numerics="nan", threads=1))
    assert_allclose(function(X, 6), np.log(X + 6.0, where=X > -6, out=np.full_like(X, -np.inf)), 1e-6)
    with pytest.raises(il.NumericsError, match=r"log at test_pickling\.py:\d+ made NaN at index \(1, 2\)"):
        function(X, 5)


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_copies_of_an_object_keep_their_own_values(pickler):
    data = pickler.dumps(Layer(2.0))
    first, second = pickle.loads(data), pickle.loads(data)
    second.gain = 3.0
    for layer, gain in ((first, 2), (second, 3)):
        assert_array_equal(layer.own(X), X * gain + 1)
        assert_array_equal(layer.program(X), X * 2 + 1)
        assert_array_equal(again(layer.forward, pickler)(X), X * gain)


def test_a_closure_takes_its_variables_along():
    total = il.Variable(np.zeros(3, np.float32))

    @il.jit
    def add(x):
        total[...] += x
        return total * 1

    add(GAIN)
    for data in map(cloudpickle.dumps, (add, add.compile(GAIN))):
        for function in (pickle.loads(data), pickle.loads(data)):
            assert_array_equal(function(GAIN), GAIN * 2)
            assert_array_equal(function(GAIN), GAIN * 3)
    assert_array_equal(total, GAIN)


def test_a_function_may_call_itself():
    @il.jit(static="count")
    def doubled(x, count=2):
        return doubled(x, count - 1) * 2 if count else x

    assert_array_equal(again(doubled, cloudpickle)(X), X * 4)
    assert_array_equal(again((doubled.__wrapped__, doubled), cloudpickle)[1](X), X * 4)


def test_many_unpicklings_trace_plan_and_compile_once():
    weights = np.arange(9, dtype=np.float32).reshape(3, 3)
    function = il.jit(lambda x: x @ weights + 0.125)
    model, x, _ = layered("product")
    cases = [(function, X), (function.compile(X), X), (spread.compile(X), X), (il.load(model), x)]
    for original, given in cases:
        data, expected = cloudpickle.dumps(original), original(given)
        pickle.loads(data)(given)
        gc.collect()
        before = il.stats()
        with ThreadPoolExecutor(3) as pool:
            for result in pool.map(
                lambda each, given=given: each(given), [pickle.loads(data) for _ in range(3)] * 2
            ):
                assert_array_equal(result, expected)
        assert il.stats() == before


def test_a_pickle_is_the_same_before_and_after_running():
    for value in (il.jit(shifted), il.jit(shifted).compile(X, 1.0)):
        data = pickle.dumps(value)
        value(X, 7.0)
        assert pickle.dumps(value) == data
        assert len(data) < 400


def test_another_process_needs_neither_the_script_nor_the_files(tmp_path):
    model, x, _ = layered("product")
    expected = reference(model, {"v0": x})["v8"]
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    program = il.load(tmp_path / "model.onnx", check_numerics=True)
    program(x)
    for path in list(tmp_path.iterdir()):
        path.write_bytes(b"changed")
    (tmp_path / "model").write_bytes(pickle.dumps((program, x, expected)))
    run_fresh(
        f"""
        import cloudpickle, pickle
        scale = 3

        @il.jit
        def scaled(x):
            return x * scale

        class Halver:
            @il.jit
            def __call__(self, x):
                return scaled(x) / 2

        assert pickle.loads(pickle.dumps(scaled)) is scaled
        with open({str(tmp_path / "script")!r}, "wb") as file:
            cloudpickle.dump((scaled, Halver(), scaled.compile(il.TensorDesc("n", "float32"))), file)
        """
    )
    printed = run_fresh(
        f"""
        import pickle, sys
        os.chdir({str(tmp_path)!r})
        print(*(each(np.float32([2]))[0] for each in pickle.load(open("script", "rb"))))
        program, x, expected = pickle.load(open("model", "rb"))
        np.testing.assert_allclose(program(x), expected, atol=1e-4 * np.ptp(expected))
        try:
            program(x * np.inf)
        except il.NumericsError as error:
            print(error.operator, repr(program).split()[1], "dask" in sys.modules)
        """
    )
    assert printed == ["6.0", "3.0", "6.0", "input", "model.onnx:", "False"]


@pytest.mark.parametrize(("kind", "as_nodes"), [*((kind, False) for kind in KINDS), ("product", True)])
def test_a_model_is_pickled_from_the_weights_that_kernels_hold(kind, as_nodes):
    model, x, arrays = layered(kind, as_nodes)
    original = model.SerializeToString()
    program = il.load(model)
    assert model.SerializeToString() == original
    token, expected = tokenize(il.load(original)), program(x)
    model.Clear()
    data = pickle.dumps(program)
    assert len(data) < 1.01 * sum(each.nbytes for each in arrays)
    assert names_in(data) == {"inloco._pickles"}
    assert_array_equal(pickle.loads(data)(x), expected)
    assert tokenize(program) == tokenize(pickle.loads(data)) == token


def held_by(load):
    load()
    gc.collect()
    tracemalloc.start()
    try:
        program = load()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], program
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("as_nodes", [False, True])
def test_a_model_from_memory_does_not_keep_its_source(as_nodes):
    model, _, arrays = layered("product", as_nodes)
    for load in (lambda: il.load(model), lambda: il.load(model.SerializeToString())):
        assert held_by(load)[0] < 1.2 * sum(each.nbytes for each in arrays)


def test_weights_of_branches_and_chosen_outputs():
    model = parse(
        """(float[N,40] x, bool c) => (float[N,40] y) {
            inner = If(c) <then_branch = t () => (float[N,40] a) { a = MatMul(x, u) },
                           else_branch = e () => (float[N,40] b) { b = MatMul(x, v) }>
            y = MatMul(inner, w)
        }"""
    )
    u, v, w, x = np.random.default_rng(0).integers(-3, 4, (4, 40, 40)).astype("f4")
    # Two that begin alike.
    v[:20] = u[:20]
    for attribute, name, values in zip(model.graph.node[0].attribute, "uv", (u, v), strict=True):
        attribute.g.initializer.append(onnx.helper.make_tensor(name, 1, values.shape, values.ravel()))
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    data = pickle.dumps(il.load(model, outputs=["inner"]))
    assert len(data) < 2.2 * u.nbytes
    program = again(pickle.loads(data))
    assert list(program.outputs) == ["inner"]
    assert_array_equal(program(x, np.array(True)), x @ u)
    assert_array_equal(again(program)(x, np.array(False)), x @ v)


def test_a_tflite_model_keeps_its_weights_once_and_its_state(tmp_path):
    models = pytest.importorskip("tests.helpers.tflite_models")
    graph = models.new_graph()
    models.initialise(graph, GAIN)
    random = np.random.default_rng(0)
    first, last, x = (random.integers(-2, 3, each).astype("f4") for each in ((300, 300), (3, 300), (1, 300)))
    halves = graph.add("DEQUANTIZE", [first.astype("f2")], graph.tensor(shape=first.shape))
    y = graph.input(shape=x.shape)
    for weights in (first, halves, last):
        y = graph.add("FULLY_CONNECTED", [y, weights, None], "float32", "FullyConnected")
    graph.gives(models.accumulate(graph, models.handle(graph), graph.add("RESHAPE", [y, np.int32([3])])))
    (path := tmp_path / "model.tflite").write_bytes(graph.serialised())
    held, program = held_by(lambda: il.load(path))
    assert held < 1.2 * 2 * first.nbytes
    token, step = tokenize(program), (x @ first.T @ first.T @ last.T)[0]
    program(x)
    data, original = pickle.dumps(program), path.read_bytes()
    path.unlink()
    assert original in data and tokenize(program) != token
    for each in (pickle.loads(data), pickle.loads(data), copy.deepcopy(program), program):
        assert_array_equal(each(x), GAIN + step)
        assert_array_equal(each.variables["total"], GAIN + 2 * step)


def test_directml_programs():
    tensor = TensorDesc(X.shape, "float32")
    fields = {"Alpha": 0.5}
    operator = directml.compile_operator(
        "ELEMENT_WISE_ADD1",
        ATensor=tensor,
        BTensor=TensorDesc(X.shape, "float32", (0, 1)),
        OutputTensor=tensor,
        FusedActivation=("ACTIVATION_LEAKY_RELU", fields),
        check_numerics=True,
    )
    fields["Alpha"] = 0
    assert names_in(pickle.dumps(operator)) == {"inloco._pickles"}
    assert_array_equal(again(operator)(X, GAIN), np.maximum(X + GAIN, (X + GAIN) / 2))
    with pytest.raises(il.NumericsError, match=r"ELEMENT_WISE_ADD1 at test_pickling\.py"):
        again(operator)(X * 5e37, GAIN * 1e38)
    add = ("ELEMENT_WISE_ADD", {"ATensor": tensor, "BTensor": tensor, "OutputTensor": tensor})
    bias = X[::-1].copy()
    graph = directml.compile_graph(
        Nodes={"bias": bias, "raw": X.tobytes(), "one": add, "two": add},
        InputEdges=[(0, "one", 0, "x")],
        IntermediateEdges=[("bias", 0, "one", 1), ("one", 0, "two", 0), ("raw", 0, "two", 1)],
        OutputEdges=[("two", 0, 0, "y")],
    )
    bias[...] = 0
    assert_array_equal(again(graph).run({"x": X})["y"], 2 * X + X[::-1])


def test_values():
    description = TensorDesc(("n", 3), "bfloat16", quantization=il.Quantization((0.5, 2.0), (1, 2), 0))
    matrix = il.sparse.CSRMatrix.from_dense(X)
    for value in (description, TensorDesc(3, "int8", 2), il.Variable(X)[1], matrix):
        assert names_in(pickle.dumps(value)) == {"inloco._pickles"}
        assert repr(again(value)) == repr(value)
    assert_array_equal(again(matrix).to_dense(), X)
    variable = again(il.Variable(X))
    variable += 1
    assert_array_equal(variable, X + 1)


def test_a_stored_pickle_is_read_and_a_later_format_refused():
    stored = b"cinloco._pickles\nrestore\n(I1\nVTensorDesc\n(Vn\nI3\ntVfloat32\nNNtR."
    assert pickle.loads(stored) == TensorDesc(("n", 3), "float32")
    with pytest.raises(il.UnsupportedError, match="format 2, which needs a newer inloco"):
        pickle.load(io.BytesIO(stored.replace(b"I1", b"I2")))


def test_errors_keep_their_class_text_and_attributes():
    errors = [getattr(il, name)("text") for name in il.__all__ if name.endswith("Error")]
    for fail in (
        lambda: spread(X * np.float32(5e37)),
        lambda: il.relu(X, out=GAIN),
        lambda: spread(X, out=X),
    ):
        with pytest.raises(il.InlocoError) as caught:
            fail()
        errors.append(caught.value)
    for error in errors:
        copied = again(error)
        assert type(copied).__module__ == "inloco"
        assert isinstance(error, type(copied)) and type(copied).__name__ in il.__all__
        assert (str(copied), vars(copied)) == (str(error), vars(error))


def test_tokens_differ_where_results_could(monkeypatch):
    def scaling(scale, **options):
        return il.jit(lambda x: x * scale, **options)

    def functions():
        scalings = [scaling(each) for each in (1, 1.0, 0.0, -0.0, GAIN, GAIN + 1, il.Variable(GAIN))]
        programs = [scaling(2).compile(each) for each in (X, GAIN)]
        return [*scalings, *programs, scaling(1, check_numerics=True), spread, Layer(1).own, Layer(2).own]

    tokens = [tokenize(each, ensure_deterministic=True) for each in functions()]
    assert len(set(tokens)) == len(tokens)
    assert [tokenize(each) for each in functions()] == tokens
    assert [tokenize(again(each, cloudpickle)) for each in functions()] == tokens
    monkeypatch.setitem(globals(), "GAIN", GAIN * 2)
    assert tokenize(spread) not in tokens
