"""Damaged and outsized models end in a result or in one of our errors, under a cap on memory and time."""

import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import inloco as il
from inloco._base import capacity
from tests.helpers.confined import (
    Child,
    may_draw,
    run_after_other_calls,
    run_check,
    run_inloco,
    run_onnxruntime,
    run_reference,
)
from tests.helpers.environment import seeds
from tests.helpers.onnx_cases import all_nodes
from tests.helpers.onnx_models import assert_matches_reference, parse
from tests.helpers.onnx_mutants import NETWORKS, mutant_of, network

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")

SEEDS = seeds(200)
NARROW_INTEGERS = [onnx.TensorProto.DataType.Value(name) for name in ("INT2", "UINT2", "INT4", "UINT4")]
BIG = 1 << 22
ONES = "<int64[1] s = {100000000}> { a = ConstantOfShape<value=int64[1] {1}>(s) "
# Each has x of shape (1, 1, 2, 2), and makes t.
OUTSIZED = {
    "ConstantOfShape": f"<int64[2] s = {{{BIG},{BIG}}}> {{ t = ConstantOfShape(s)",
    "Expand": f"<int64[4] s = {{{BIG},{BIG},2,2}}> {{ t = Expand(x, s)",
    "Tile": f"<int64[4] s = {{1,1,{BIG},{BIG}}}> {{ t = Tile(x, s)",
    "Range": "<float a = {0}, float b = {1e13}, float c = {1}> { t = Range(a, b, c)",
    "Pad": f"<int64[8] s = {{0,0,0,0,0,0,{BIG},{BIG}}}> {{ t = Pad(x, s)",
    "Resize": f'<float[4] s = {{1,1,{BIG},{BIG}}}> {{ t = Resize<mode="linear">(x, , s)',
    "OneHot": "<int64 n = {4000000000000}, float[2] v = {0,1}> { t = OneHot(x, n, v)",
    "RandomNormal": f"{{ t = RandomNormal<shape=[{BIG},{BIG}]>()",
    "HannWindow": "<int64 n = {4000000000000}> { t = HannWindow(n)",
    "MelWeightMatrix": f"""<int64 n = {{{BIG}}}, float a = {{0}}, float b = {{9}}> {{
        t = MelWeightMatrix(n, n, n, a, b)""",
    "AffineGrid": f"""<float[1,2,3] m = {{1,0,0,0,1,0}}, int64[4] s = {{1,1,{BIG},{BIG}}}> {{
        t = AffineGrid(m, s)""",
    "padded Conv": f"{{ t = Conv<pads=[0,0,{BIG},{BIG}]>(x, x)",
    "dilated Conv": f'{{ t = Conv<dilations=[{BIG},{BIG}], auto_pad="SAME_UPPER">(x, x)',
    "grouped Conv": f"{{ t = Conv<group={BIG}>(x, x)",
    "ConvTranspose": f"{{ t = ConvTranspose<strides=[{BIG},{BIG}]>(x, x)",
    "MaxPool": f'{{ t = MaxPool<kernel_shape=[{BIG},{BIG}], auto_pad="SAME_UPPER">(x)',
    "LRN": f"{{ t = LRN<size={BIG * BIG}>(x)",
    "RoiAlign": f"""<float[1,4] r = {{0,0,1,1}}, int64[1] b = {{0}}> {{
        t = RoiAlign<sampling_ratio={BIG}>(x, r, b)""",
    "broadcast": f"""<int64[2] s = {{{BIG},1}}> {{
        a = ConstantOfShape(s)  b = Transpose(a)  t = Add(a, b)""",
    "product": f"""<int64[2] s = {{{BIG},1}}> {{
        a = ConstantOfShape(s)  b = Transpose(a)  t = MatMul(a, b)""",
    "packed weights": """<int64[2] s = {220000000,2}> {
        w = ConstantOfShape(s)  v = Transpose(w)  t = MatMul(x, v)""",
    "doubling": "{ t0 = Identity(x) "
    + " ".join(f"t{n + 1} = Concat<axis=0>(t{n}, t{n})" for n in range(42))
    + " t = Identity(t42)",
    "shape of a shape": ONES + "t = Reshape(x, a)",
    "many axes": ONES + "t = ReduceSum(x, a)",
    "many scales": "<int64[1] s = {1000000}> { a = ConstantOfShape(s) t = Resize(x, , a)",
    "many parts": f"{{ t = Split<num_outputs={BIG * BIG}>(x)",
    "Col2Im": f"""<int64[3] r = {{1,4,1}}, int64[2] s = {{{BIG},{BIG}}}, int64[2] b = {{2,2}}> {{
        a = Reshape(x, r)  t = Col2Im<strides=[{BIG},{BIG}]>(a, s, b)""",
    "DFT": "<int64 n = {4000000000000}> { t = DFT<axis=2>(x, n)",
    "sorted constant": """<int64[1] s = {1000000000}, int64[1] k = {1}> {
        a = ConstantOfShape(s)  t, i = TopK(a, k)""",
}


@pytest.fixture(scope="module")
def child():
    yield (child := Child())
    child.close()


@pytest.fixture(scope="module")
def peer():
    """The oracles crash and hang on some of these models."""
    yield (peer := Child(seconds=3))
    peer.close()


def has_one_answer(mutant):
    """Runtimes differ over NaN, overflow, lost precision, and whatever ONNX leaves open."""
    if mutant.damaged is not None or may_draw(mutant.contents) or "declaration" in mutant.story[-1]:
        return False
    graph = mutant.model.graph
    tensors = [*mutant.feeds.values(), *map(numpy_helper.to_array, graph.initializer)]
    values = list(tensors)
    for node in all_nodes(graph):
        given = {each.name: each for each in node.attribute}
        values += [np.float32([each.f, *each.floats]) for each in node.attribute]
        is_unsorted = node.op_type == "TopK" and "sorted" in given and not given["sorted"].i
        # Into these types ONNX rounds ties to even, ONNX Runtime away from 0, and the reference truncates.
        if node.op_type == "Cast" and "to" in given and given["to"].i in NARROW_INTEGERS:
            return False
        # ONNX Runtime's 8-bit operators give anything for a depth of 0 or a scale of 0.
        is_8_bit = node.domain == "com.microsoft" and node.op_type.startswith(("QGemm", "QLinear"))
        if is_8_bit and any(not each.size or (each.dtype.kind == "f" and not each.all()) for each in tensors):
            return False
        # ONNX Runtime leaves the dilations out of automatic pads.
        if is_unsorted or (node.op_type.endswith("Pool") and {"auto_pad", "dilations"} <= given.keys()):
            return False
    return all((abs(each) < 1e4).all() for each in values if each.dtype.kind == "f")


def agree(results, outcome):
    for name, result in results.items():
        expected = np.asarray(outcome.detail[name])
        # ONNX Runtime gives the outputs of a Loop that never ran no sizes at all.
        if not result.size and expected.shape == (0,) * result.ndim:
            continue
        # It gives the codes of this type.
        if (result.dtype.name, expected.dtype.name) == ("float8_e4m3fn", "uint8"):
            expected = expected.view(result.dtype)
        if (result.shape, result.dtype) != (expected.shape, expected.dtype):
            return False
        tolerance = 0 if result.dtype.kind in "biu" else 1e-2 if result.itemsize == 2 else 1e-4
        if tolerance:
            result, expected = result.astype(float), expected.astype(float)
            scale = abs(expected[np.isfinite(expected)]).max(initial=1)
            if not np.allclose(result, expected, tolerance, tolerance * scale, equal_nan=True):
                return False
        elif not np.array_equal(result, expected):
            return False
    return True


def verdict_on(mutant, child, peer):
    kind, results = child.run(run_inloco, mutant.contents, mutant.feeds)
    if kind != "results":
        return results if kind == "fault" else "refused"
    if results is None or not has_one_answer(mutant):
        return "ran"
    later = child.run(run_after_other_calls, mutant.contents, mutant.feeds)
    if later.kind != "results" or not agree(results, later):
        return f"we give {results}, and after other calls {later.detail}"
    # ONNX Runtime refuses the newest version of the format, of which these models use nothing.
    mutant.model.ir_version = min(mutant.model.ir_version, 10)
    theirs = peer.run(run_onnxruntime, mutant.contents, mutant.feeds)
    if theirs.kind != "results":
        return "ran"
    if agree(results, theirs):
        return "matched"
    arbiter = peer.run(run_reference, mutant.contents, mutant.feeds)
    if arbiter.kind == "results" and agree(results, arbiter):
        return "ran"
    return f"we give {results}, and ONNX Runtime {theirs.detail}"


def test_mutants_give_the_right_result_or_our_error(child, peer, swept):
    verdicts, faults = Counter(), []
    for seed in swept(SEEDS):
        mutant = mutant_of(seed)
        verdicts[verdict := verdict_on(mutant, child, peer)] += 1
        if verdict not in ("refused", "ran", "matched"):
            faults.append(f"seed {seed}, {mutant.story}: {verdict}")
    assert not faults, "\n\n".join(faults)
    assert min(verdicts["refused"], verdicts["matched"]) >= verdicts.total() // 50 * 8


def test_mutants_are_checked_or_refused(child, tmp_path, swept):
    faults, taken = [], swept(SEEDS)[::5]
    for seed in taken:
        mutant = mutant_of(seed)
        kind, detail = child.run(run_check, mutant.contents, mutant.feeds, tmp_path / f"{seed}.onnx")
        if kind == "fault":
            faults.append(f"seed {seed}, {mutant.story}: {detail}")
    assert not faults, "\n\n".join(faults)
    assert len(list(tmp_path.glob("*.onnx"))) >= len(taken) // 10


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.sweep
def test_the_networks_are_valid_before_they_are_changed(name):
    _, model, feeds = network(name)
    onnx.checker.check_model(model)
    il.load(model).run(feeds)


@pytest.mark.parametrize("name", OUTSIZED)
@pytest.mark.parametrize("reader", ["Relu", "ReduceSum"])
def test_an_outsized_tensor_is_refused_whether_or_not_it_is_stored(child, name, reader):
    model = parse(f"(float[1,1,2,2] x) => (y) {OUTSIZED[name]} y = {reader}(t) }}", 20)
    kind, detail = child.run(run_inloco, model.SerializeToString(), {"x": np.ones((1, 1, 2, 2), "f")})
    assert kind == "refusal", detail
    assert "does not support" not in detail


@pytest.mark.parametrize("shape", [(1 << 40,), (1 << 31, 1 << 33), (0, 1 << 62, 1 << 62), (-1, -1)])
def test_an_outsized_initializer_is_refused(child, shape):
    model = parse("() => (y) <float w = {1}> { y = Neg(w) }")
    model.graph.initializer[0].dims.extend(shape)
    kind, detail = child.run(run_inloco, model.SerializeToString(), {})
    assert kind == "refusal", detail


def doubling(leaf, depth=30):
    """Each function calls the one before it twice."""
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = [f"{header} F0(a) => (b) {{ {leaf} }}"] + [
        f"{header} F{n + 1}(a) => (b) {{ t = local.F{n}(a)  b = local.F{n}(t) }}" for n in range(depth)
    ]
    return parse(f"(float[2] x) => (y) {{ y = local.F{depth}(x) }}", functions="".join(functions))


def heavy():
    model = doubling("b = Constant<value=float {0}>()", 15)
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.zeros(100_000, "f")))
    return model


def long_names():
    model = doubling("b = Neg(a)", 15)
    model.graph.node[0].name = "n" * 400_000
    return model


@pytest.mark.parametrize(
    "make", [lambda: doubling("b = Neg(a)"), lambda: doubling("b = local.F2(a)", 2), heavy, long_names]
)
def test_functions_cannot_grow_without_bound(child, make):
    kind, detail = child.run(run_inloco, make().SerializeToString(), {"x": np.ones(2, "f")})
    assert kind == "refusal", detail
    assert "calls itself, or expands too far" in detail


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        # Each array fits, and together they do not.
        ("a = Expand(x, s)  y = CumSum(a, one)  z = Neg(y)", "results and intermediate values"),
        (
            """y, z = Loop(, , x) <body = g (int64 i, bool c, float[1] a) => (d, b, u) {
                d = Cast<to=9>(a)  b = Neg(a)  u = Expand(a, s) }>""",
            "scan output after 1 iterations",
        ),
    ],
)
def test_a_run_cannot_ask_for_more_than_the_process_can_have(monkeypatch, graph, message):
    monkeypatch.setattr(capacity, "capacity", lambda: 6_000_000)
    model = parse(f"(float[1] x) => (y, z) <int64[2] s = {{1000,1000}}, int64 one = {{1}}> {{ {graph} }}")
    for output, rank in zip(model.graph.output, (2, 2) if "CumSum" in graph else (1, 3), strict=True):
        output.type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None] * rank))
    with pytest.raises(il.ShapeError, match=f"not enough memory for .*{message}"):
        il.load(model)(np.ones(1, "f"))


@pytest.mark.parametrize(
    ("group", "file"), [("0::/a/b", "a/memory.max"), ("5:memory:/a", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts_without_the_hosts_swap(tmp_path, group, file):
    for name, text in {
        "proc/self/cgroup": group,
        "proc/meminfo": "SwapTotal: 1 kB",
        "sys/fs/cgroup/a/b/memory.max": "max",
        f"sys/fs/cgroup/{file}": "5000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(capacity._limits(tmp_path)) == 5000


@pytest.mark.parametrize(
    "node",
    [
        "ReduceSum<keepdims=2>(x)",
        "HannWindow<periodic=5>(n)",
        'SoftmaxCrossEntropyLoss<reduction="add">(x, n)',
    ],
)
def test_an_attribute_has_one_of_the_values_that_onnx_defines(node):
    with pytest.raises(il.ModelError, match=r"node 'y'.*must be one of"):
        il.load(parse(f"(float[2] x, int64 n) => (float[?] y) {{ y = {node} }}"))


@pytest.mark.parametrize("operator", ["ThresholdedRelu", "Shrink"])
def test_onnx_gives_zero_for_a_nan_that_meets_no_threshold(operator):
    model = parse(f"(float[4] x) => (float[4] y) {{ y = {operator}(x) }}")
    assert_matches_reference(model, il.load(model), {"x": np.float32([np.nan, -2, 0.25, np.inf])})


@pytest.mark.filterwarnings("error")
def test_a_nan_among_bfloat16_weights_is_reported_without_a_warning():
    model = parse("(bfloat16[2] x) => (bfloat16[2] y) <bfloat16[2] w = {0, 32704}> { y = Add(x, w) }")
    with pytest.raises(il.NumericsError, match="constant 'w' holds NaN"):
        il.load(model, check_numerics=True)(np.ones(2, "bfloat16"))
