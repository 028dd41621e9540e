"""Hand-built models: older opsets, dynamic axes, functions, and the corners where references differ."""

import cProfile
import pstats
import subprocess
import sys

import numpy as np
import pytest

import inloco as il
from tests.helpers.onnx_models import assert_matches_reference, compiled, parse, random_feeds, reference

X = "float[N,3,4] x"
# Opset, inputs, the output's type and rank, initializers, and nodes.
GRAPHS = [
    (9, X, "float[?,?,?]", "", "y = Slice<starts=[1,-3], ends=[9,-1], axes=[1,2]>(x)"),
    (9, X, "float[?,?,?]", "", "y = Pad<pads=[0,1,2,1,0,-1], value=1.5>(x)"),
    (9, X, "float[?,?,?]", "", 'y = Pad<pads=[0,1,2,0,2,1], mode="reflect">(x)'),
    (9, X, "float[?,?,?]", "", "y = Clip<min=-1.0>(x)"),
    (9, X, "float[?,?,?]", "", "y = Softmax(x)"),
    (9, X, "float[?,?,?]", "", "y = Hardmax<axis=1>(x)"),
    (9, X, "float[?,?,?]", "", "a = Unsqueeze<axes=[0,4]>(x) y = Squeeze<axes=[4,0]>(a)"),
    (9, X, "float[?,?,?]", "", "a, b = Split<axis=2, split=[1,3]>(x) y = Concat<axis=2>(b, a)"),
    (9, X, "float[?,?]", "", "a = Dropout(x) y = ReduceL2<axes=[1], keepdims=0>(a)"),
    (
        9,
        "float[3,N] a, float[4,3] b, float[4] c",
        "float[?,?]",
        "",
        "y = Gemm<transA=1, transB=1, beta=2.0>(a, b, c)",
    ),
    (11, X, "float[?,?,?]", "", "y = LogSoftmax<axis=-2>(x)"),
    (11, X, "float[?,?,?]", "float high = {2}", 'y = Clip(x, "", high)'),
    (11, X, "float[?,?,?]", "int64[6] p = {1,0,0,0,2,3}", 'y = Pad<mode="edge">(x, p)'),
    (
        11,
        X,
        "float[?,?,?]",
        "int64[1] s = {-1}, int64[1] e = {-99}, int64[1] t = {-2}",
        "y = Slice(x, s, e, s, t)",
    ),
    (11, X, "int64[?,?]", "", "y = ArgMin<axis=-1, keepdims=0>(x)"),
    (11, X, "float[?,?]", "int64 i = {-1}", "y = Gather<axis=1>(x, i)"),
    (11, X, "float[?,?,?]", "int64[1,2,2] i = {3,0,-1,1}", "y = GatherElements<axis=2>(x, i)"),
    (11, "int32[N,5] x", "int32[?,?]", "", "y = ReduceSum<axes=[1]>(x)"),
    (11, "int32[N,5] x", "int32[?,?]", "", "y = ReduceMean<axes=[1]>(x)"),
    (13, "int32[N,5] x", "int32[?,?]", "int32 d = {-3}", "y = Div(x, d)"),
    (13, "int64[N,5] x", "int64[?,?]", "int64 d = {-3}", "y = Mod(x, d)"),
    (13, "int32[N,5] x", "int32[?,?]", "float e = {2}", "y = Pow(x, e)"),
    (13, X, "float[?,?,?,?]", "float[1,1,1,1] e = {3}", "y = Pow(x, e)"),
    (13, X, "float[?,?,?]", "", "y = Softmax<axis=1>(x)"),
    (13, X, "float[?,?,?]", "", "a, b = Split<axis=-1>(x) y = Mean(a, b, a)"),
    (13, X, "float[?,?]", "int64[2] s = {0,-1}", "y = Reshape(x, s)"),
    (13, X, "float[?,?]", "", "y = Flatten<axis=3>(x)"),
    (13, X, "float[?,?,?]", "int64[3] r = {2,1,3}", "y = Tile(x, r)"),
    (13, X, "float[?,?,?]", "", "s = Shape(x) a = ReduceMax<axes=[0]>(x) y = Expand(a, s)"),
    (13, X, "int64[?]", "int64 z = {0}, int64 d = {-5}", "n = Size(x) y = Range(n, z, d)"),
    (18, X, "float[?,?,?]", "int64[2] p = {2,1}, int64[1] a = {-2}", 'y = Pad(x, p, "", a)'),
    (18, "float[N,7] x", "float[?,?]", "", "a, b, y = Split<axis=1, num_outputs=3>(x)"),
    (18, X, "float[?,?,?]", "", "y = ReduceSum<noop_with_empty_axes=1>(x)"),
    (18, f"{X}, float[3,4] s, float[4] b", "float[?,?,?]", "", "y = LayerNormalization<axis=1>(x, s, b)"),
    (18, X, "int32[?,?]", "", "s = Shape<end=-1>(x) y = ConstantOfShape<value=int32[1] {7}>(s)"),
    (18, "float[N,4] x", "float[?,?]", "int64 k = {-1}", "y = Trilu<upper=0>(x, k)"),
]


@pytest.mark.parametrize(("opset", "inputs", "output", "weights", "nodes"), GRAPHS)
@pytest.mark.sweep
def test_matches_onnx_runtime(opset, inputs, output, weights, nodes):
    model = parse(f"({inputs}) => ({output} y) <{weights}> {{ {nodes} }}", opset)
    program = il.load(model)
    for size in (5, 1):
        assert_matches_reference(model, program, random_feeds(program, N=size))


ATTENTION = """(float[B,T,8] x) => (float[B,T,8] y)
    <int64[2] heads = {2,4}, int64 zero = {0}, int64 one = {1}> {
    shape = Shape(x)
    front = Shape<end=2>(x)
    split = Concat<axis=0>(front, heads)
    parts = Reshape(x, split)
    query = Transpose<perm=[0,2,1,3]>(parts)
    key = Transpose<perm=[0,2,3,1]>(parts)
    length = Gather(shape, one)
    steps = Range(zero, length, one)
    bias = CastLike(steps, x)
    scores = MatMul(query, key)
    biased = Add(scores, bias)
    weights = Softmax(biased)
    mixed = MatMul(weights, query)
    merged = Transpose<perm=[0,2,1,3]>(mixed)
    y = Reshape(merged, shape)
}"""


@pytest.mark.parametrize("first", [(1, 1), (3, 7)])
def test_new_sizes_compile_nothing(first):
    model = parse(ATTENTION)
    program = il.load(model)
    assert program.outputs["y"] == il.TensorDesc(("B", "T", 8), "float32")
    program.run(random_feeds(program, B=first[0], T=first[1]))
    before = compiled(), il.stats()["traces"]
    for batch, length in [(2, 5), (1, 33), (4, 1), (1, 1)]:
        feeds = {"x": random_feeds(program, B=batch, T=length)["x"] / 5}
        assert_matches_reference(model, program, feeds)
    assert (compiled(), il.stats()["traces"]) == before


def test_open_sizes_may_be_unnamed_negative_or_carelessly_named():
    model = parse("(float[?,5] a, float[N,N] b) => (float[?,?] y) { y = Concat<axis=0>(a, b) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = -1
    a, b = np.ones((2, 3), np.float32), np.zeros((4, 3), np.float32)
    program = il.load(model)
    np.testing.assert_array_equal(program(a, b), np.concatenate([a, b]))
    np.testing.assert_array_equal(program(a[:0], b), b)
    with pytest.raises(il.ShapeError, match="Concat at node 'y'"):
        program(a, b[:, :2])


def test_a_shape_may_come_from_an_input():
    model = parse("(float[12] x, int64[2] s) => (float[?,?] y) { r = Reshape(x, s) y = Neg(r) }")
    x = np.arange(12, dtype=np.float32)
    for shape in [(3, 4), (6, -1), (3, 4)]:
        np.testing.assert_array_equal(il.load(model)(x, np.array(shape)), -x.reshape(shape))
        np.testing.assert_array_equal(il.load(model, outputs=["r"])(x, np.array(shape)), x.reshape(shape))


def run(signature, nodes, x, opset=18):
    return il.load(parse(f"{signature} {{ {nodes} }}", opset))(x).tolist()


def test_backward_slice_clamps_its_start_to_the_first_element():
    signature = "(int64[8] x) => (int64[?] y) <int64[1] far = {-100}, int64[1] back = {-1}>"
    assert run(signature, "y = Slice(x, far, far, back, back)", np.arange(8)) == [0]


def test_clip_with_crossed_bounds_gives_the_maximum():
    x = np.float32([0, 5])
    assert run("(float[2] x) => (float[2] y) <float a = {3}, float b = {1}>", "y = Clip(x, a, b)", x) == [
        1,
        1,
    ]
    assert run("(float[2] x) => (float[2] y)", "y = Clip<min=3.0, max=1.0>(x)", x, 9) == [1, 1]


@pytest.mark.parametrize(
    ("x", "pads", "mode", "expected"),
    [
        ([1, 2, 3], "5,0", "reflect", [2, 1, 2, 3, 2, 1, 2, 3]),
        ([1, 2, 3], "5,0", "wrap", [2, 3, 1, 2, 3, 1, 2, 3]),
        ([7], "2,2", "reflect", [7] * 5),
        ([1, 2, 3, 4], "-2,2", "reflect", [3, 4, 3, 4]),
    ],
)
def test_pads_that_are_wide_or_negative(x, pads, mode, expected):
    signature = f"(float[N] x) => (float[?] y) <int64[2] p = {{{pads}}}>"
    assert run(signature, f'y = Pad<mode="{mode}">(x, p)', np.float32(x), 19) == expected


def test_integer_division_never_traps():
    signature, low = "(int32[4] x) => (int32[4] y) <int32[4] d = {2,-2,-1,0}>", -(2**31)
    x = np.int32([-7, 7, low, 5])
    assert run(signature, "y = Div(x, d)", x) == [-3, -3, low, 0]
    assert run(signature, "y = Mod(x, d)", x) == [1, -1, 0, 0]
    assert run(signature, "y = Mod<fmod=1>(x, d)", x) == [-1, 1, 0, 0]
    assert run("(int64[1] x) => (int64[1] y) <int64 d = {2}>", "y = Mod(x, d)", np.array([2**53 + 1])) == [1]


def test_a_pair_of_casts_still_rounds():
    nodes = "h = Cast<to=10>(x) y = Cast<to=1>(h)"
    assert run("(float[3] x) => (float[3] y)", nodes, np.float32([2049, 70000, 1e-8])) == [2048, np.inf, 0]


def test_an_index_out_of_range_names_the_node():
    program = il.load(parse("(float[3] x, int64[2] i) => (float[2] y) { [lookup] y = Gather(x, i) }"))
    with pytest.raises(il.BoundsError, match="Gather at node 'lookup'"):
        program(np.zeros(3, np.float32), np.array([0, 3]))


CHAIN = "(float[N] x) => (float[N] y) <float w = {2}> { a = Mul(x, w) b = Relu(a) y = local.Unknown(b) }"


def test_outputs_selects_any_tensors_and_ignores_other_nodes():
    program = il.load(parse(CHAIN), outputs=["b", "x", "a", "w"])
    results = program.run({"x": np.float32([-1, 3])})
    assert [(name, each.tolist()) for name, each in results.items()] == [
        ("b", [0, 6]),
        ("x", [-1, 3]),
        ("a", [-2, 6]),
        ("w", 2),
    ]


@pytest.mark.parametrize("outputs", [["absent"], [], "a", [1], 3])
def test_bad_outputs_are_refused(outputs):
    with pytest.raises(il.ArgumentError, match="outputs="):
        il.load(parse(CHAIN), outputs=outputs)


def test_options_are_checked():
    with pytest.raises(il.ArgumentError, match="threads"):
        il.load(parse(ATTENTION), threads=0)
    with pytest.raises(il.DeviceError, match="abacus"):
        il.load(parse(ATTENTION), device="abacus")


def test_nodes_may_come_in_any_order_and_initializers_may_be_listed_as_inputs():
    model = parse("(float[2] x, float w) => (float[2] y) <float w = {2}> { y = Add(a, x) a = Mul(x, w) }")
    program = il.load(model)
    assert list(program.inputs) == ["x"]
    assert program(np.float32([1, 2])).tolist() == [3, 6]


def test_every_kind_of_source(tmp_path):
    model, path = parse("(float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "model.bin"
    path.write_bytes(model.SerializeToString())
    for source in (model, path, str(path), path.read_bytes()):
        assert il.load(source)(np.float32([1, -2])).tolist() == [-1, 2]


def test_the_program_does_not_depend_on_the_proto():
    model = parse("(float[2] x) => (float[2] y) <float[2] w = {1,2}> { y = Add(x, w) }")
    program = il.load(model)
    model.graph.initializer[0].float_data[0] = 100
    model.Clear()
    assert program(np.float32([1, 1])).tolist() == [2, 3]


def test_local_functions_are_expanded():
    functions = """
        <domain: "local", opset_import: ["" : 18]>
        Leak <slope: float = 0.5> (v) => (r) { r = LeakyRelu<alpha: float = @slope>(v) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Twice <slope> (v) => (r) { a = local.Leak<slope: float = @slope>(v) r = local.Leak(a) }
    """
    graph = "(float[N] x) => (float[N] y) { a = local.Twice<slope=0.25>(x) y = local.Twice<slope=2.0>(a) }"
    assert il.load(parse(graph, 18, functions))(np.float32([-8, 3])).tolist() == [-1, 3]


def test_a_model_can_be_called_inside_jit():
    model = parse("(float[N] x) => (float[N] y) { y = Relu(x) }")
    program, x = il.load(model), np.float32([-1, 2])
    np.testing.assert_array_equal(
        il.jit(lambda x: program(x + 1) * 2)(x), reference(model, {"x": x + 1})["y"] * 2
    )


def test_importing_inloco_leaves_heavy_packages_alone():
    code = "import sys, inloco; print([name for name in ('onnx', 'typer', 'rich') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_long_chain_loads_with_work_in_proportion():
    def calls(length):
        steps = ("Add", "Tanh", "MatMul", "Transpose", "Softmax")
        lines = [
            f"v{number + 1} = {steps[number % 5]}(v{number}{', w' * (number % 5 in (0, 2))})"
            for number in range(length)
        ]
        model = parse(
            f"(float[2,2] v0) => (float[2,2] v{length}) <float[2,2] w = {{1,2,3,4}}> {{ {' '.join(lines)} }}"
        )
        with cProfile.Profile() as profile:
            il.load(model)(np.ones((2, 2), np.float32))
        return pstats.Stats(profile).total_calls

    # The first load compiles the kernels.
    calls(20)
    assert calls(1000) < 11 * calls(100)
