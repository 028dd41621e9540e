"""Models with the types of 8 bits and fewer: their rounding, and weights that stay packed."""

import gc
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import inloco as il
from inloco._compiler import narrow
from tests.helpers.environment import seeds
from tests.helpers.microsoft_cases.case import Case, Weight
from tests.helpers.narrow_types import (
    FLOATS,
    INTEGERS,
    assert_same_bits,
    edges_of,
    every_code,
    has_packed_matmul,
)
from tests.helpers.onnx_models import parse, reference

SEEDS = seeds(2, 4)
random = np.random.default_rng(0)


def code_of(name):
    return helper.np_dtype_to_tensor_dtype(np.dtype(name))


def model_of(text, **weights):
    model = parse(text, 25, ir=11)
    model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in weights.items())
    return model


def there_and_back(cast):
    return model_of(f"(float[n] x) => (float[n] y) {{ q = {cast}(x) y = Cast<to=1>(q) }}")


def codes(name, *shape):
    values = np.arange(256).astype(name) if name.endswith("int8") else every_code(name)
    return random.choice(values[np.isfinite(values.astype("float32"))], shape)


@pytest.mark.parametrize(("name", "saturate"), [*((name, 1) for name in FLOATS[1:]), ("float8_e4m3fn", 0)])
def test_casts_to_floats_match_onnx_runtime(name, saturate):
    model, x = there_and_back(f"Cast<to={code_of(name)}, saturate={saturate}>"), edges_of(name)
    expected = (numpy_helper.saturate_cast(x, np.dtype(name)) if saturate else x.astype(name)).astype(
        "float32"
    )
    np.testing.assert_array_equal(il.load(model)(x), expected)
    # Without saturation, ONNX Runtime departs from ONNX's table just past the greatest value.
    is_usual = np.isfinite(expected) | (abs(x) >= 2**16)
    np.testing.assert_array_equal(expected[is_usual], reference(model, {"x": x})["y"][is_usual])


@pytest.mark.parametrize(("mode", "saturate"), [("up", 1), ("down", 0), ("nearest", 0)])
def test_casts_to_powers_of_two(mode, saturate):
    x = abs(edges_of("float8_e8m0fnu"))
    inside = np.clip(x, 2.0**-127, 2.0**127)
    expected = numpy_helper.to_float8e8m0(inside, False, mode).astype("float32")
    result = il.load(there_and_back(f'Cast<to=24, saturate={saturate}, round_mode="{mode}">'))(x)
    np.testing.assert_array_equal(result, np.where((x == inside) | bool(saturate), expected, np.nan))


@pytest.mark.parametrize("name", ["int4", "uint2"])
def test_casts_to_integers_round_to_even_and_wrap(name):
    x = np.arange(-20, 20, 0.25, "float32")
    result = il.load(there_and_back(f"Cast<to={code_of(name)}>"))(x)
    np.testing.assert_array_equal(result, np.rint(x).astype(int).astype(name).astype("float32"))


@pytest.mark.parametrize("name", ["int4", "uint2", "float8_e4m3fn"])
def test_quantisation_matches_onnx_runtime(name):
    forms = {"": (), "<axis=0>": (5,), "<axis=1, block_size=4>": (5, 3)}
    weights, lines = {}, ""
    for at, (form, shape) in enumerate(forms.items()):
        weights[f"s{at}"] = np.asarray(2.0 ** random.integers(-2, 1, shape), "float32")
        weights[f"z{at}"] = np.asarray(codes(name, *shape)) if name in INTEGERS else np.zeros(shape, name)
        lines += f"q{at} = QuantizeLinear{form}(x, s{at}, z{at}) "
        lines += f"y{at} = DequantizeLinear{form}(q{at}, s{at}, z{at}) "
    model = model_of(
        f"(float[5, n] x) => (float[5, n] y0, float[5, n] y1, float[5, n] y2) {{ {lines} }}", **weights
    )
    x = np.float32(random.integers(-24, 24, (5, 11)) / 8)
    x[:, :2] = -1000, 1e5
    expected = reference(model, {"x": x})
    for key, result in il.load(model).run({"x": x}).items():
        np.testing.assert_array_equal(result, expected[key], strict=True)


def test_onnx_runtimes_own_quantisation_takes_four_bits():
    model = model_of(
        """(float[n] x) => (float[n] y) {
            q = com.microsoft.QuantizeLinear(x, s, z)  y = com.microsoft.DequantizeLinear(q, s, z)
        }""",
        s=np.float32(0.5),
        z=np.array(-3, "int4"),
    )
    x = np.arange(-6, 6, 0.25, "float32")
    np.testing.assert_array_equal(il.load(model)(x), reference(model, {"x": x})["y"])


@pytest.mark.parametrize("name", ["uint2", "float4_e2m1fn"])
def test_weights_are_read_from_every_place_in_a_file(name, tmp_path):
    large, inner, small = codes(name, 67, 67), codes(name, 4099), codes(name, 3)
    model = model_of(
        "() => (y, z, s, t) { y = Transpose(w) z = Constant<value_int=0>() s = Identity(v) t = Identity(u) }",
        w=large,
        v=small,
    )
    model.graph.node[1].attribute[0].CopyFrom(helper.make_attribute("value", numpy_helper.from_array(inner)))
    model.graph.initializer.append(helper.make_tensor("u", code_of(name), [3], small))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    program = pickle.loads(pickle.dumps(il.load(tmp_path / "m.onnx")))
    for result, expected in zip(program(), (large.T, inner, small, small), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize(("name", "spelling"), [("int4", "int4"), ("float8_e8m0fnu", "float8e8m0")])
def test_branches_loops_and_pads_move_them(name, spelling):
    w, x = codes(name, 64, 80), codes(name, 64, 80)
    model = model_of(
        f"""({spelling}[64, 80] x, float c) => (y, z, s, p) <int64 k = {{2}}, int64[4] pads = {{1,0,0,1}}> {{
            b = IsNaN(c)
            y = If(b) <then_branch = one () => (q) {{ q = Identity(x) }},
                       else_branch = two () => (r) {{ r = Identity(w) }}>
            z, s = Loop(k, , w) <body = step (int64 i, bool on, {spelling}[64, 80] u) => (on, v, t) {{
                v = Identity(x)  t = Transpose(u)
            }}>
            p = Pad(w, pads)
        }}""",
        w=w,
    )
    padded = np.pad(w.view("uint8"), [(1, 0), (0, 1)]).view(name)
    results = il.load(model, check_numerics=True)(x, 1.0)
    for result, expected in zip(results, (w, x, np.stack([w.T, x.T]), padded), strict=True):
        assert_same_bits(result, expected)
    assert_same_bits(il.zeros_like(x), np.zeros_like(x))


def test_a_weight_of_the_wrong_length_is_refused():
    model = model_of("() => (y) { y = Identity(w) }", w=codes("int4", 6))
    model.graph.initializer[0].dims[0] = 7
    with pytest.raises(il.ModelError, match="does not match its declared type int4"):
        il.load(model)


def table(name):
    data, scales = codes(name, 1024, 1024), np.float32(random.random((1024, 8)))
    text = """(int64[n] x) => (y) { t = DequantizeLinear<block_size=128>(w, s) y = Gather(t, x) }"""
    real = data.astype("float32") * scales.repeat(128, 1)
    return model_of(text, w=data, s=scales), np.array([3, -1]), real[[3, -1]]


def block_table(name):
    data, scales = codes("uint4", 1024, 1024), np.float32(random.random((1024, 8)))
    real = (data.astype("float32") - 8 * (name == "uint8")) * scales.repeat(128, 1)
    if name == "uint8":
        data = np.frombuffer(numpy_helper.from_array(data).raw_data, "uint8").reshape(1024, 512)
    model, feeds = Case("GatherBlockQuantized", [Weight(data), np.array([3, -1]), Weight(scales)]).build()
    return model, feeds["x1"], real[[3, -1]]


def product(name):
    data, scales = codes(name, 1024, 1024), np.float32(random.random((8, 1024)))
    text = "(float[n, 1024] x) => (y) { t = DequantizeLinear<axis=0, block_size=128>(w, s) y = MatMul(x, t) }"
    x = np.float32(random.random((2, 1024)))
    return model_of(text, w=data, s=scales), x, x @ (data.astype("float64") * scales.repeat(128, 0))


@pytest.mark.parametrize(
    ("make", "name", "bits"),
    [
        (table, "int4", 4),
        (table, "float8_e4m3fn", 8),
        (block_table, "uint8", 4),
        (block_table, "uint4", 4),
        (product, "int4", 4),
        (product, "int8", 8),
    ],
)
@pytest.mark.sweep
def test_weights_stay_packed(make, name, bits, tmp_path, monkeypatch):
    (model, x, expected), size = make(name), 2**20 * bits // 8
    onnx.save(model, path := tmp_path / "model.onnx")
    # Leaves compiling, and what it caches, out of the count.
    il.load(model, device="cpu")(x)
    monkeypatch.setenv("INLOCO_CACHE_DIR", str(tmp_path / "cache"))
    gc.collect()
    tracemalloc.start()
    try:
        program = il.load(path, device="cpu")
        result = program(x)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(result, expected, atol=1e-5 * abs(expected).max())
    stored = sum(each.stat().st_size for each in (tmp_path / "cache").rglob("*.constants"))
    assert held < 1.6 * size
    # The cache has the file's weights, and a matmul's panels.
    assert size <= stored < (2.4 if make is product else 1.3) * size


@pytest.mark.parametrize("seed", SEEDS)
def test_dequantised_weights_reach_the_packed_matmul(seed):
    rng = np.random.default_rng(seed)
    name, real = ["int4", "uint4", "int2", "uint8"][seed % 4], rng.choice(["float32", "float16"])
    depth, columns, is_turned = int(rng.integers(65, 200)), int(rng.integers(64, 100)), int(rng.integers(2))
    block_size = int(rng.choice([16, 48, 128, 24, 0]))
    shape = (-(-depth // block_size), columns) if block_size else (columns,)
    weights = {"w": codes(name, depth, columns), "s": rng.random(shape).astype(real)}
    weights |= {"z": codes(name, *shape)} if rng.integers(2) else {}
    w, s, *z = (np.float64(each.astype("float32")) for each in weights.values())
    s, z = (each.repeat(block_size, 0)[:depth] if block_size else each for each in (s, z[0] if z else 0 * s))
    axis = int(is_turned == bool(block_size))
    model = model_of(
        f"""({real.removesuffix("32")}[n, {depth}] x) => (y) {{
            t = DequantizeLinear<axis={axis}, block_size={block_size}>({", ".join(weights)})
            y = {"Gemm<transB=1>" if is_turned else "MatMul"}(x, t)
        }}""",
        **{key: np.array(each.T if is_turned else each, order="C") for key, each in weights.items()},
    )
    x, program = rng.standard_normal((3, depth)).astype(real), il.load(model, device="cpu")
    expected = x @ ((w - z) * s)
    is_packed = block_size != 24 and (
        name != "uint8" or (block_size and block_size < depth and real == "float32")
    )
    assert has_packed_matmul(lambda: program(x)) == bool(is_packed)
    # Its weights now come back from the panels.
    for each in (program, pickle.loads(pickle.dumps(program)), il.load(model)):
        np.testing.assert_allclose(
            each(x), expected, atol=(2e-3 if real == "float16" else 1e-5) * abs(expected).max()
        )


@pytest.mark.parametrize(("operator", "shape"), [("Conv", (1, 64, 1)), ("MatMul", (64, 1, 64))])
def test_convolutions_and_stacks_of_matrices_decode_nothing_in_a_run(operator, shape):
    w, x = codes("int4", 64, 64, 1), np.float32(random.integers(-9, 9, shape))
    text = f"(float{list(shape)} x) => (y) {{ t = DequantizeLinear(w, s) y = {operator}(x, t) }}"
    program = il.load(model_of(text, w=w, s=np.float32(0.5)))
    with mock.patch.object(narrow, "unpacked", side_effect=AssertionError):
        result = program(x)
    np.testing.assert_array_equal(
        result.ravel(), (x.reshape(-1, 64) * w[..., 0].astype("float32")).sum(1) / 2
    )


def test_a_checked_run_blames_the_node():
    overflowing = parse(
        '(float[2] x) => (y) { ["culprit"] q = Cast<to=19, saturate=0>(x) y = Cast<to=1>(q) }', 21
    )
    with pytest.raises(il.NumericsError, match=r"Cast at node 'culprit' made \+Inf at index \(1,\)"):
        il.load(overflowing, check_numerics=True)(np.float32([1, 1e6]))
    operands = [Weight(np.zeros((2, 8), "uint8")), np.array([1]), Weight(np.float32([[1], [1e38]]))]
    model, feeds = Case("GatherBlockQuantized", operands).build()
    with pytest.raises(il.NumericsError, match="GatherBlockQuantized at node 'culprit' made -Inf"):
        il.load(model, check_numerics=True).run(feeds)


def test_check_measures_and_fixes_them(tmp_path):
    model = model_of(
        """(float[n, 64] x) => (float[n, 64] y, float8e4m3fn[n, 64] f, int4[n, 64] q) {
            t = DequantizeLinear(w, s) y = MatMul(x, t) f = Cast<to=17, saturate=0>(y) q = Cast<to=22>(y)
        }""",
        w=codes("int4", 64, 64),
        s=np.float32(0.5),
    )
    x = np.eye(2, 64, dtype="float32") * 2
    result = il.check(model, {"x": x}, dtype="float16", fix=tmp_path / "fixed.onnx")
    assert result.fix.failure is None and result.fix.error == 0
    assert [each.tensor for each in il.check(model, {"x": x * 100}).faults] == ["f"]


def test_what_cannot_take_them_says_so():
    fields = {"a": np.ones((2, 2), "float8_e4m3fn"), "z": np.zeros((), "float8_e4m3fn"), "s": np.float32(1)}
    for call, error, text in [
        ("Add(a, a)", il.ModelError, "cannot be float8_e4m3fn"),
        ("QLinearMatMul(a, s, z, a, s, z, s, z)", il.UnsupportedError, "8-bit floats"),
        ("RandomUniformLike<dtype=17>(s)", il.UnsupportedError, "float8_e4m3fn is not supported here"),
        ("BitCast<to=22>(a)", il.InlocoError, "differ in width"),
    ]:
        model = model_of(f"() => (y) {{ y = {call} }}", **fields)
        model.opset_import[0].version = 26
        with pytest.raises(error, match=text):
            il.load(model)()
