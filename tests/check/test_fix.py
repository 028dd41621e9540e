"""The mixed-precision fix, judged by ONNX's checker, its evaluator and ONNX Runtime."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import inloco as il
from inloco._onnx import saving
from tests.helpers.check_models import BRANCH, LOOP, NORM, floats, rows
from tests.helpers.check_oracles import assert_is_fix_of, error_of, evaluated
from tests.helpers.onnx_models import parse, reference


@pytest.fixture
def out(tmp_path):
    return tmp_path / "fixed.onnx"


def fix(model, feeds, out, dtype="float16", run=reference, **options):
    result = il.check(model, feeds, dtype=dtype, fix=out, **options)
    assert result.fix.failure is None and result.fix.error <= result.tolerance
    first = feeds if isinstance(feeds, dict) else feeds[0]
    return result.fix, assert_is_fix_of(model, out, first, result.tolerance, run)


def kept(fix):
    return [each.name for each in fix.kept]


def operators(graph):
    return [node.op_type for node in graph.node]


def with_weights(text, opset=18, **weights):
    model = parse(text, opset)
    model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in weights.items())
    return model


def layers():
    weights = np.random.default_rng(0).normal(0, 0.2, (32, 32)).astype(np.float32)
    text = "(float[n, 32] x) => (float[n, 32] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }"
    return with_weights(text, w=weights), {"x": weights[:5] + 1}


def test_a_norm_keeps_only_what_is_out_of_range(out):
    model = parse(NORM, 13)
    model.doc_string, model.producer_name = "A norm", "a test"
    model.metadata_props.add(key="labels", value="a, b")
    before = model.SerializeToString()
    found, fixed = fix(model, rows(300), out)
    assert kept(found) == ["square", "mean", "shift", "root"] and "its result reaches" in found.kept[0].reason
    assert operators(fixed.graph).count("Cast") == found.casts == 3
    assert (fixed.doc_string, fixed.producer_name) == ("A norm", "a test")
    assert fixed.metadata_props == model.metadata_props and model.SerializeToString() == before
    assert_is_fix_of(model, out, rows(900, 7, 1), run=evaluated)
    assert il.check(out, rows(300)).faults == ()


def test_an_epsilon_that_is_needed_is_kept(out):
    feeds = rows(3)
    feeds["x"][1] = 0
    assert kept(fix(parse(NORM, 13), [rows(2), feeds], out, run=evaluated)[0]) == ["shift", "root"]
    assert_is_fix_of(parse(NORM, 13), out, feeds, run=evaluated)


def test_the_search_finds_the_few_nodes_that_accuracy_needs(out):
    chain = " ".join(f"t{n + 1} = {'Neg' if n % 2 else 'Tanh'}(t{n})" for n in range(12))
    model = parse(f"""(float[n] x) => (float[n] t12) <float k = {{300}}> {{
        a = Abs(x) up = Add(a, k) copy = Relu(up) t0 = Sub(copy, k) {chain} }}""")
    found, _ = fix(model, {"x": np.linspace(0, 1, 99, dtype=np.float32)}, out, run=evaluated)
    assert kept(found) == ["up", "copy", "t0"] and found.casts == 4
    assert {each.reason for each in found.kept} == {"the tolerance needs it"}


def test_a_mask_is_clamped_and_reported(out):
    model = parse("""(float[2, 3] x, float[2, 3] hidden) => (float[2, 3] y) <float mask = {-3e38}> {
        bias = Mul(hidden, mask) scores = Add(x, bias) y = Softmax(scores) }""")
    feeds = {"x": floats([1, 2, -90], [0, 1, 2]), "hidden": floats([0, 0, 1], [0, 1, 0])}
    found, _ = fix(model, feeds, out, run=evaluated)
    assert not found.kept and [(each.name, each.after) for each in found.clamped] == [("mask", -32768)]


def test_a_huge_constant_that_is_no_mask_stays_and_may_be_shared(out):
    model = parse("""(float[2] x) => (float[2] y, float[2] z, float[2] w) <float huge = {1e9}> {
        w = Constant<value = float[2] {1e-3, 2e-3}>()
        a = Mul(w, huge) b = Mul(a, x) y = Log(b) z = Add(x, w) }""")
    found, fixed = fix(model, {"x": floats(1, 2)}, out, run=evaluated)
    assert (kept(found), found.clamped) == (["a", "b", "y"], ())
    assert operators(fixed.graph).count("Constant") == 2


def test_types_follow_each_operator_at_the_opset(out):
    model = parse("""(float[1, 1, 4] x, int64[8] i) => (float[1, 1, 8] y, int64[3] size)
        <float[3] scales = {1, 1, 2}, float start = {0}, float end = {8}, float step = {1}> {
        big = Resize(x, , scales)
        ramp = Range(start, end, step)
        real = Cast<to = 1>(i)
        again = Cast<to = 1>(real)
        size = Shape(big)
        fill = ConstantOfShape(size)
        y = Sum(big, ramp, again, fill)
    }""")
    found, fixed = fix(model, {"x": floats([[1, 2, 3, 4]]), "i": np.arange(8)}, out)
    assert [(each.name, each.reason) for each in found.kept] == [
        ("ramp", "it cannot take float16 in this opset")
    ]
    assert {each.data_type for each in fixed.graph.initializer} == {TensorProto.FLOAT}
    assert found.casts == 3 and operators(fixed.graph).count("Cast") == 4


def test_bfloat16_leaves_out_what_the_opset_lacks(out):
    text = (
        "(float[1, 1, 4] x) => (float[1, 1, 4] y) <float[1, 1, 1] w = {3}> { c = Conv(x, w) y = Add(c, x) }"
    )
    feeds = {"x": floats([[1, 2, 3, 4]])}
    found, _ = fix(parse(text, 18), feeds, out, "bfloat16", evaluated)
    assert (kept(found), found.narrow_share) == (["c"], 0)
    out.unlink()
    refused = il.check(parse(text, 11), feeds, dtype="bfloat16", fix=out).fix
    assert refused.path is None and "opset" in refused.failure and not out.exists()


@pytest.mark.parametrize(("steps", "wide"), [(3, []), (5, ["loop", "grow", "row"])])
def test_loops(out, steps, wide):
    feeds = {"x": floats(1, 2, 3, 7), "n": np.array(steps)}
    found, _ = fix(parse(LOOP), feeds, out)
    assert kept(found) == wide
    assert_is_fix_of(parse(LOOP), out, feeds | {"n": np.array(2)})


def test_a_branch_that_did_not_run_stays_as_it_was(out):
    feeds = {"x": floats(1, 2, 3, 4), "which": np.array(True)}
    found, _ = fix(parse(BRANCH), feeds, out)
    assert [(each.name, each.reason) for each in found.kept] == [("b", "it did not run on these inputs")]
    assert_is_fix_of(parse(BRANCH), out, {"x": floats(1e4, 2e4, 3e4, 4e4), "which": np.array(False)})


def test_each_call_of_a_function_gets_precisions_of_its_own(out):
    model = parse(
        "(float[2] x, float[2] z) => (float[2] y) { a = local.size(x) b = local.size(z) y = Add(a, b) }",
        functions='<domain: "local", opset_import: ["" : 18]> size (v) => (r) { s = Mul(v, v) r = Sqrt(s) }',
    )
    found, _ = fix(model, {"x": floats(1, 2), "z": floats(300, 400)}, out)
    assert kept(found) == ["b::s", "b::r"]


def test_an_initializer_that_a_caller_may_replace_stays_an_input(out):
    model = parse("(float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Mul(x, w) }")
    fix(model, {"x": floats(3, 4)}, out)
    assert_is_fix_of(model, out, {"x": floats(3, 4), "w": floats(5, 6)})


def test_a_tolerance_that_cannot_be_met_writes_nothing(out):
    out.write_bytes(b"precious")
    model = parse("(float[9] x) => (float[9] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    found = il.check(model, {"x": np.ones(9, np.float32)}, dtype="float16", fix=out).fix
    assert found.path is None and "cannot be met" in found.failure and "random" in found.failure
    assert out.read_bytes() == b"precious" and list(out.parent.iterdir()) == [out]


def test_external_data_is_read_and_the_source_is_never_overwritten(out, tmp_path):
    (model, feeds), source = layers(), tmp_path / "source.onnx"
    onnx.save(layers()[0], source, save_as_external_data=True, location="weights.onnx")
    os.link(source, tmp_path / "hard.onnx")
    (tmp_path / "soft.onnx").symlink_to(source)
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    for path in before:
        with pytest.raises(il.ArgumentError, match="it is the model"):
            il.check(source, feeds, dtype="float16", fix=path)
    found = il.check(source, iter([feeds]), dtype="float16", fix=out).fix
    assert found.narrow_share == 1 and len(assert_is_fix_of(model, out, feeds).graph.initializer) == 1
    assert found.error == pytest.approx(
        error_of(il.load(out)(feeds["x"]), reference(model, feeds)["y"]), 0.01
    )
    assert before == {each: each.read_bytes() for each in tmp_path.iterdir() if each != out}


def test_weights_too_large_for_one_file_go_beside_it_and_a_failure_leaves_nothing(out, monkeypatch):
    monkeypatch.setattr(saving, "_INLINE_BYTES", 0)
    model, feeds = layers()
    fix(model, feeds, out)
    before = {each: each.read_bytes() for each in out.parent.iterdir()}
    assert sorted(each.suffix for each in before) == [".data", ".onnx"]

    def full(self, model):
        self.path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saving.Draft, "write", full)
    with pytest.raises(il.ArgumentError, match="No space"):
        il.check(model, feeds, dtype="float16", fix=out)
    assert before == {each: each.read_bytes() for each in out.parent.iterdir()}
