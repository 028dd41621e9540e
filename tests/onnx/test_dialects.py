"""Files as their writers make them: old opsets, unofficial operators, and habits that runtimes accept."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from tests.helpers.onnx_models import assert_matches_reference, parse, random_feeds, reference


def agrees(model, **given):
    program = il.load(model)
    assert_matches_reference(model, program, random_feeds(program, n=3) | given)


def of_image(nodes, constants=""):
    return f"(float[n, 2, 4, 5] x) => (float[] y) <{constants}> {{ {nodes} }}"


def of_matrix(nodes):
    return f"(float[n, 4] x, float[4, 4] w, float[4] v) => (float[] y) {{ {nodes} }}"


OLD_GRAPHS = [
    of_matrix("y = Gemm<transB = 1, alpha = 0.5>(x, w, v)"),
    of_matrix("y = MatMul(x, w)"),
    of_matrix("y = PRelu(x, v)"),
    of_matrix("a = Neg(x)  b = Max(x, a)  c = Min(x, a)  d = Mean(b, x)  y = Sum(b, c, d)"),
    of_matrix("a = Greater(x, v)  b = Less(x, v)  c = Xor(a, b)  y = Cast<to = 1>(c)"),
    of_matrix("k = Constant<value = float[1] {3}>()  y = Mul(x, k)"),
    of_matrix("s = Abs(v)  y = BatchNormalization(x, v, v, v, s)"),
    """(float[n, 2, 3] x, float[2, 3] a, float[2, 3] b) => (float[] y) {
        s = Abs(a)  y = BatchNormalization<spatial = 0>(x, a, b, b, s) }""",
    of_image("y = Flatten<axis = 2>(x)"),
    of_image("y = MaxPool<kernel_shape = [2, 3], pads = [0, 1, 1, 0]>(x)"),
    of_image("y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)"),
    of_image('y = Upsample<scales = [1.0, 1.0, 2.0, 3.0], mode = "linear">(x)'),
    of_image("y = Affine<alpha = 2.0, beta = -1.0>(x)"),
    of_image("y = Crop<border = [1, 0, 2, 1]>(x)"),
    of_image("y = Crop<border = [1, 2, 0, 0], scale = [2, 3]>(x)"),
    of_image("y = DynamicSlice(x, a, b, c)", "int64[1] a = {1}, int64[1] b = {-1}, int64[1] c = {3}"),
    of_image("y = ImageScaler<scale = 0.25, bias = [1.0, -2.0]>(x)"),
    of_image("y = MeanVarianceNormalization(x)"),
    of_image("y = MeanVarianceNormalization<across_channels = 1>(x)"),
    of_image("y = MeanVarianceNormalization<normalize_variance = 0>(x)"),
    of_image("y = ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)"),
    of_image("y = Scale<scale = 3.0>(x)"),
    of_image("y = ScaledTanh<alpha = 2.0, beta = 0.5>(x)"),
    of_image("y = ThresholdedRelu<alpha = 2.0>(x)"),
]


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize("graph", OLD_GRAPHS)
@pytest.mark.sweep
def test_opsets_7_and_8(graph, opset):
    agrees(parse(graph, opset, ir=4))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Crop<border = [1, 0]>(x)", "cannot have border"),
        ("y = Crop<border = [3, 0, 3, 0]>(x)", "does not fit"),
        ("y = Crop<border = [0, 3, 0, 0], scale = [2, 2]>(x)", "does not fit"),
        ("y = ImageScaler<bias = [1.0, 2.0, 3.0]>(x)", "bias must have shape"),
        ("y = ScaledTanh<alpha = 1.0>(x)", "'beta' is missing"),
        ("y = BatchNormalization<spatial = 0>(x, x, x, x, x)", "statistics must have shape"),
    ],
)
def test_invalid_old_nodes(nodes, message):
    with pytest.raises(il.ModelError, match=message):
        il.load(parse(of_image(nodes).replace("[n,", "[1,"), 8))


def batched_scan(lengths, directions):
    graph = f"""(int64[n] lengths, float[n, 2] start, float[n, t, 2] a, int64[n, t] picks)
        => (float[] last, float[] sums) <float[3] table = {{1, 10, 100}}> {{
        last, sums = Scan<num_scan_inputs = 2, directions = {directions}, body =
            step (float[2] old, float[2] entry, int64 pick) => (float[2] new, float[2] seen) {{
                factor = Gather(table, pick)  term = Mul(entry, factor)
                new = Sub(term, old)  seen = Identity(new)
            }}>({lengths}, start, a, picks) }}"""
    return parse(graph, 8, ir=4)


@pytest.mark.parametrize("directions", [[0, 0], [1, 0]])
@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_scan_of_opset_8(lengths, directions):
    model = batched_scan(lengths, directions)
    program = il.load(model)
    for counts in ([4, 1, 3], [2], [1, 1]):
        feeds = random_feeds(program, n=len(counts), t=max(counts))
        feeds["lengths"], feeds["picks"] = np.int64(counts), feeds["picks"] % 3
        if lengths == "lengths":
            # The body must not see the padding.
            feeds["picks"][np.arange(max(counts)) >= feeds["lengths"][:, None]] = 99
        assert_matches_reference(model, program, feeds)


@pytest.mark.parametrize("length", [-1, 0, 5])
def test_scan_of_opset_8_refuses_a_length_out_of_range(length):
    program = il.load(batched_scan("lengths", [0, 0]))
    feeds = random_feeds(program, n=2, t=4)
    with pytest.raises(il.BoundsError, match="Scan"):
        program.run(feeds | {"lengths": np.int64([2, length]), "picks": feeds["picks"] % 3})


@pytest.mark.parametrize("opset", [7, 14, 17])
@pytest.mark.parametrize(
    "node",
    [
        "y, a, b = LayerNormalization<epsilon = 0.5>(x, v, v)",
        "y, a = SimplifiedLayerNormalization(x, v)  b = Neg(a)",
    ],
)
@pytest.mark.sweep
def test_norms_that_optimisers_write_into_any_opset(node, opset):
    agrees(parse(f"(float[n, 4] x, float[4] v) => (float[] y, float[] a, float[] b) {{ {node} }}", opset))


def test_an_early_layer_norm_gives_the_type_of_its_scale():
    model = parse("(float16[1, 2] x, float[2] v) => (float[] y) { y = LayerNormalization(x, v) }", 14)
    y = il.load(model)(np.float16([[-300, 300]]), np.float32([1e6, 1 / 3]))
    assert_allclose(y, np.float32([[-1e6, 1 / 3]]), rtol=1e-6, strict=True)


KINDS = {"float16": np.float16, "float": np.float32, "double": np.float64}


def hard_rows(dtype, *shape):
    """Plain, constant, far from zero, and too large to square in float16."""
    noise = np.random.default_rng(0).standard_normal(shape)
    return [each.astype(dtype) for each in (noise, np.full(shape, 20.3), 3000 + 4 * noise, 300 * noise)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("opset", [18, 21])
def test_group_norm(opset, kind):
    count = 6 if opset == 21 else 2
    graph = f"""({kind}[n, 6, t] x, {kind}[{count}] s, {kind}[{count}] b) => ({kind}[] y) {{
        y = GroupNormalization<num_groups = 2>(x, s, b) }}"""
    program, scale = il.load(parse(graph, opset)), np.arange(1, count + 1, dtype=KINDS[kind])
    for x in hard_rows(KINDS[kind], 2, 6, 333):
        groups, spread = x.astype(float).reshape(2, 2, -1), scale.repeat(6 // count)[:, None]
        rows = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
        y = program(x, scale, -scale)
        assert y.dtype == x.dtype
        assert_allclose(y, rows.reshape(x.shape) * spread - spread, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("attribute", "axes"), [("", (0, 2, 3)), ("<axes = [1, -1]>", (1, 3))])
def test_mean_variance_norm(attribute, axes, kind):
    graph = f"({kind}[n, 2, 3, t] x) => ({kind}[] y) {{ y = MeanVarianceNormalization{attribute}(x) }}"
    program = il.load(parse(graph, 13))
    for x in hard_rows(KINDS[kind], 2, 2, 3, 333):
        shifted = x.astype(float) - x.flat[0]
        expected = (shifted - shifted.mean(axes, keepdims=True)) / (shifted.std(axes, keepdims=True) + 1e-9)
        assert program(x).dtype == x.dtype
        assert_allclose(program(x), expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("versions", [(11, 13), (13, 11)])
@pytest.mark.parametrize("domains", [("", "ai.onnx"), ("ai.onnx", ""), ("ai.onnx", "ai.onnx")])
def test_the_highest_import_of_the_default_domain_counts(domains, versions, tmp_path):
    # Before opset 13, Softmax also covers the axes that follow its own.
    model = parse("(float[1, 2, 2] x) => (float[1, 2, 2] y) { y = Softmax<axis = 1>(x) }")
    del model.opset_import[:]
    model.opset_import.extend(map(onnx.helper.make_opsetid, domains, versions))
    model.graph.node[0].domain = domains[0]
    feeds = {"x": np.zeros((1, 2, 2), np.float32)}
    assert_array_equal(il.load(model).run(feeds)["y"], 0.5)
    written = il.check(model, feeds, dtype="float16", fix=tmp_path / "mixed.onnx").fix.path
    assert_array_equal(reference(str(written), feeds)["y"], 0.5)


def test_a_function_is_found_under_either_spelling_of_the_default_domain():
    function = '<domain: "ai.onnx", opset_import: ["" : 18]> Twice (a) => (b) { b = Add(a, a) }'
    model = parse("(float[1] x) => (float[1] y) { y = Twice(x) }", functions=function)
    assert il.load(model)(np.float32([4])).tolist() == [8]


# A native loop, an unrolled one, and one that is driven from Python.
ENDINGS = ["Identity(c)", "Less(i, three)", "Less(total, limit)"]


@pytest.mark.parametrize(("condition", "ending"), [*(("go", each) for each in ENDINGS), ('""', ENDINGS[0])])
@pytest.mark.parametrize(("counter", "flag"), [("[1]", ""), ("", "[1]"), ("[1]", "[1]")])
@pytest.mark.sweep
def test_a_body_takes_its_counter_and_condition_in_the_rank_that_it_declares(
    counter, flag, condition, ending
):
    graph = f"""(float x, bool{flag} go, int64 n) => (float[] y, int64[] steps, bool[] flags)
        <int64 most = {{5}}, int64 three = {{3}}, float limit = {{4}}> {{
        y, steps, flags = Loop({"most" if "three" in ending else "n"}, {condition}, x) <body =
            step (int64{counter} i, bool{flag} c, float old)
            => (bool[] d, float total, int64[] j, bool[] e) {{
                total = Add(old, x)  j = Identity(i)  e = Identity(c)  test = {ending}
                shape = Shape(c)  d = Reshape(test, shape) }}> }}"""
    model = parse(graph)
    feeds = {"x": np.array(1, np.float32), "go": np.ones([1] * bool(flag), bool), "n": np.array(5)}
    agrees(model, **feeds)
    records = {each.name: each for each in il.check(model, feeds).outputs}
    assert records["steps"].statistics.maximum == reference(model, feeds)["steps"].max()


@pytest.mark.parametrize("ending", ["Less(i, two)", "Less(sum, limit)"])
@pytest.mark.parametrize(("count", "grows"), [("n", False), ("five", True), ("n", True)])
def test_a_loop_with_only_a_trip_count_ignores_the_condition_of_its_body(count, grows, ending):
    """By ONNX's text. ONNX Runtime stops early. A state that grows is unrolled, or run from Python."""
    model = parse(f"""(float[1] x, int64 n) => (float[] y, float[] sums, bool[] flags)
        <int64 five = {{5}}, int64 two = {{2}}, float limit = {{4}}> {{
        y, sums, flags = Loop({count}, "", x) <body =
            step (int64 i, bool c, float[?] old) => (bool d, float[?] new, float sum, bool e) {{
                new = {"Concat<axis = 0>" if grows else "Add"}(old, x)  sum = ReduceSum<keepdims = 0>(new)
                d = {ending}  e = Identity(c) }}> }}""")
    feeds = {"x": np.ones(1, np.float32), "n": np.array(5)}
    results = il.load(model).run(feeds)
    assert results["y"].tolist() == ([1] * 6 if grows else [6])
    assert (results["sums"].tolist(), results["flags"].tolist()) == ([2, 3, 4, 5, 6], [True] * 5)
    assert il.check(model, feeds, dtype="float16").outputs[1].statistics.maximum == 6


def test_a_loop_with_neither_count_nor_condition_is_ended_by_its_body():
    model = parse("""(float x) => (float y) <float limit = {4}> {
        y = Loop("", "", x) <body = step (int64 i, bool c, float old) => (bool d, float new) {
            new = Add(old, x)  d = Less(new, limit) }> }""")
    feeds = {"x": np.array(1, np.float32)}
    agrees(model, **feeds)
    assert il.check(model, feeds).outputs[0].statistics.maximum == 4


LISTING = [
    """y = If(c) <then_branch = yes (float[2] w = {10, 20}) => (float[2] a) { a = Add(x, w) },
                  else_branch = no () => (float[2] b) { b = Neg(x) }>""",
    """n = Constant<value = int64 {3}>()
       y = Loop(n, c, x) <body = step (int64 i, bool k, float[2] s, float[2] w = {10, 20})
           => (bool d, float[2] t) { d = Identity(k)  t = Add(s, w) }>""",
    """y = Scan(x) <num_scan_inputs = 1, body = step (float s, float w = {10})
        => (float t) { t = Add(s, w) }>""",
]


@pytest.mark.parametrize("nodes", LISTING)
def test_a_subgraph_that_lists_its_initializers_as_inputs(nodes, tmp_path):
    model = parse(f"(bool c, float[2] x) => (float[2] y) {{ {nodes} }}", 9, ir=3)
    feeds = {"c": np.array(True), "x": np.float32([1, 2])}
    agrees(model, **feeds)
    written = il.check(model, feeds, dtype="float16", fix=tmp_path / "mixed.onnx").fix.path
    assert_array_equal(reference(str(written), feeds)["y"], reference(model, feeds)["y"])


@pytest.mark.parametrize(
    ("opset", "node", "names"),
    [
        (18, "Conv(x, w)", ["auto_pad"]),
        (18, "ConvTranspose(x, w)", ["auto_pad", "output_padding", "output_shape"]),
        (18, "MaxPool<kernel_shape = [2, 2]>(x)", ["auto_pad"]),
        (18, "AveragePool<kernel_shape = [2, 2]>(x)", ["auto_pad", "pads", "strides"]),
        (18, "LpPool<kernel_shape = [2, 2]>(x)", ["auto_pad"]),
        (18, "Transpose(x)", ["perm"]),
        (11, "Squeeze(w)", ["axes"]),
        (11, "ReduceSum(x)", ["axes"]),
    ],
)
def test_an_empty_attribute_is_not_set(opset, node, names, tmp_path):
    graph = f"(float[1, 2, 4, 5] x, float[2, 2, 1, 3] w) => (float[] y) {{ y = {node} }}"
    model, plain = parse(graph, opset), parse(graph, opset)
    (proto,) = model.graph.node
    for name in names:
        proto.attribute.add(
            name=name, type=int(onnx.defs.get_schema(proto.op_type, opset).attributes[name].type)
        )
    program = il.load(model)
    assert_matches_reference(plain, program, feeds := random_feeds(program))
    assert il.check(model, feeds, dtype="float16", fix=tmp_path / "mixed.onnx").fix.path


def test_empty_attributes_that_are_meant():
    model = parse("(float[1] x) => (float y) { s = Constant<value_ints: ints = []>()  y = Reshape(x, s) }")
    assert il.load(model)(np.float32([2])).shape == ()
    graph = of_image('y = Resize<nearest_mode = "">(x, "", s)', "float[4] s = {1, 1, 2, 2}")
    with pytest.raises(il.ModelError, match="nearest_mode"):
        il.load(parse(graph))


@pytest.mark.parametrize("node", ["Squeeze(x, none)", "Squeeze(x, twice)", "Slice(x, zero, one, none, none)"])
def test_lists_of_axes_that_are_empty_or_repeat(node):
    graph = f"""(float[1, 3, 1] x, int64[0] none) => (float[] y)
        <int64[2] twice = {{2, -1}}, int64[1] zero = {{0}}, int64[1] one = {{1}}> {{ y = {node} }}"""
    shapes = {"Squeeze(x, none)": (3,), "Squeeze(x, twice)": (1, 3)}
    x = np.float32([[[1], [2], [3]]])
    assert_array_equal(
        il.load(parse(graph))(x, np.int64([])), x.reshape(shapes.get(node, x.shape)), strict=True
    )


@pytest.mark.parametrize(("kind", "dtype"), [*KINDS.items(), ("bfloat16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize("bounds", ["", ", b", ', "", b'])
def test_a_bound_that_clip_lacks_is_the_largest_number(bounds, kind, dtype):
    program = il.load(parse(f"({kind}[4] x, {kind} b) => ({kind}[4] y) {{ y = Clip(x{bounds}) }}"))
    largest = float(ml_dtypes.finfo(dtype).max)
    low, high = 1 if bounds == ", b" else -largest, 1 if '"' in bounds else largest
    y = program(np.array([-np.inf, 1, np.inf, np.nan], dtype), np.array(1, dtype))
    assert y.dtype == dtype
    assert_array_equal(y.astype(float), [low, 1, high, np.nan])


@pytest.mark.parametrize("entries", [{"length": 0}, {}, {"length": 8, "checksum": "0" * 40}])
def test_external_data_has_the_size_of_its_tensor(entries, tmp_path):
    model = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }")
    weights = model.graph.initializer.add(name="w", dims=[2], data_type=1, data_location=1)
    for key, value in {"location": "weights.bin", "offset": 4, **entries}.items():
        weights.external_data.add(key=key, value=str(value))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    np.float32([0, 10, 20, 30]).tofile(tmp_path / "weights.bin")
    assert il.load(tmp_path / "model.onnx")(np.float32([1, 2])).tolist() == [11, 22]
    np.float32([0, 10]).tofile(tmp_path / "weights.bin")
    with pytest.raises(il.ModelError, match="needs 8 bytes at offset 4"):
        il.load(tmp_path / "model.onnx")


def test_an_attribute_with_two_underscores_is_a_note():
    agrees(parse(of_image("y = Neg<__source = 1>(x)")))


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool", "LpPool"])
def test_auto_pad_overrules_the_pads_of_a_pool(operator):
    attributes = 'kernel_shape = [2, 3], auto_pad = "SAME_UPPER", pads = [1, 0, 0, 0]'
    agrees(parse(of_image(f"y = {operator}<{attributes}>(x)")))


@pytest.mark.parametrize("source", ["constant", "computed", "input"])
@pytest.mark.parametrize(
    "attributes",
    [
        "group = 1",
        "group = 2, strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 2]",
        "dilations = [2, 1]",
    ],
)
@pytest.mark.sweep
def test_an_infinite_weight_of_conv_transpose_reaches_only_its_own_positions(attributes, source):
    w = np.random.default_rng(0).standard_normal((2, 3, 3, 4)).astype(np.float32)
    w[0, 0, 0, 0], w[1, 2, 2, 1] = np.inf, np.nan
    operand, declared = "v" if source == "computed" else "w", ", float[2, 3, 3, 4] w" * (source == "input")
    model = parse(f"""(float[n, 2, 4, 5] x{declared}) => (float[] y) {{
        v = Neg(w)  y = ConvTranspose<{attributes}>(x, {operand}) }}""")
    if source != "input":
        model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    agrees(model, **{"w": w} if source == "input" else {})
