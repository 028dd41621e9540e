"""Block-quantised matmuls, through MatMulNBits, against NumPy in float64."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
from onnx import numpy_helper

import inloco as il
from inloco._base.dtypes import FLOAT32, INT32
from inloco._base.target import TARGETS, current_target, with_int8_matmul
from inloco._compiler import profiling
from inloco._graph.block_matmul import BlockFormat, BlockMatmul
from inloco._kernel.builder import Builder
from inloco._llvm.codegen import assembly
from inloco._llvm.render import render
from inloco._schedule.cpu.block_microkernel import BlockMicrokernel, routine
from tests.helpers.buffers import fenced
from tests.helpers.kernels import pretend_target, templates
from tests.helpers.onnx_models import compiled, parse, reference


def packed(codes, bits):
    """Each row's codes, several to a byte."""
    per_byte = 8 // bits
    groups = np.pad(codes, [(0, 0), (0, -codes.shape[1] % per_byte)]).reshape(len(codes), -1, per_byte)
    return np.uint8((groups << np.arange(0, 8, bits)).sum(-1))


@dataclass
class Layer:
    bits: int = 4
    block_size: int = 32
    level: int = 4
    depth: int = 64
    columns: int = 40
    zeros: str | None = None

    def __post_init__(self):
        random, blocks = np.random.default_rng(0), -(-self.depth // self.block_size)
        self.codes = random.integers(2**self.bits, size=(self.columns, blocks * self.block_size))
        # The greatest sums that can arise.
        self.codes[0], self.codes[-1] = 2**self.bits - 1, 0
        self.scales = random.standard_normal((self.columns, blocks), np.float32)
        self.points = np.full(self.scales.shape, 2 ** (self.bits - 1))
        if self.zeros:
            self.points = random.uniform(0, 2**self.bits, self.scales.shape).astype(self.zeros)
        self.groups = np.arange(self.depth) // self.block_size

    def node(self, x="x", y="y", more=""):
        operands = f"{x}, codes, scales" + ", zeros" * bool(self.zeros) + more
        return f"""[{y}] {y} = com.microsoft.MatMulNBits<K={self.depth}, N={self.columns}, bits={self.bits},
            block_size={self.block_size}, accuracy_level={self.level}>({operands})"""

    def model(self, body=None, inputs="", **weights):
        model = parse(f"(float[b,s,{self.depth}] x {inputs}) => (float[b,s,n] y) {{ {body or self.node()} }}")
        codes = packed(self.codes, self.bits).reshape(*self.scales.shape, -1)
        zeros = packed(self.points, self.bits) if self.zeros == "uint8" else self.points
        weights = {"codes": codes, "scales": self.scales, "zeros": zeros} | weights
        model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in weights.items())
        return model

    @property
    def weights(self):
        centred = self.codes[:, : self.depth] - np.float64(self.points[:, self.groups])
        return centred * self.scales[:, self.groups]

    def rows(self, *shape):
        x = np.random.default_rng(1).standard_normal((*shape, self.depth), np.float32)
        x[0, :3] = np.float32([[1], [-1e-30], [0]])[: shape[1]]
        return x

    def assert_product(self, result, x, quantises=None):
        size = min(self.block_size, 256)
        x = np.pad(x, [(0, 0), (0, 0), (0, -self.depth % size)])
        blocks = x.reshape(*x.shape[:2], -1, size)
        if self.level == 4 if quantises is None else quantises:
            peaks = np.maximum(abs(blocks).max(-1, keepdims=True), 1e-35)
            blocks = np.rint(blocks * (127 / peaks)) * np.float64(peaks) / 127
        x = blocks.reshape(x.shape)[..., : self.depth]
        assert np.all(abs(result - x @ self.weights.T) <= 1e-6 * (abs(x) @ abs(self.weights.T)))


@pytest.fixture
def on_processor(pytestconfig):
    if pytestconfig.getoption("--device"):
        pytest.skip("a GPU multiplies by decoded weights")


def assert_right_for_any_rows(layer):
    program, x = il.load(layer.model()), layer.rows(2, 77)
    whole, before = program(fenced(x)), compiled()
    layer.assert_product(whole, x)
    for count in range(1, 8):
        np.testing.assert_array_equal(program(fenced(x[:1, :count])), whole[:1, :count], strict=True)
    assert compiled() == before


LAYERS = [
    Layer(depth=800),
    Layer(bits=8, block_size=512, depth=1100, zeros="uint8"),
    Layer(bits=2, block_size=16, level=0, depth=205, columns=70, zeros="uint8"),
]
MORE_LAYERS = [
    Layer(bits=2, block_size=64, columns=1, depth=192, zeros="uint8"),
    Layer(block_size=16, depth=1, columns=64),
    Layer(bits=8, block_size=16, depth=48),
    Layer(block_size=512, level=1, depth=1100, zeros="float32"),
    Layer(level=0, depth=416, columns=33),
]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.usefixtures("on_processor")
@pytest.mark.sweep
def test_a_row_has_the_same_bits_among_any_number_of_others(layer):
    assert_right_for_any_rows(layer)


@pytest.mark.parametrize(("dtype", "level"), [("bfloat16", 4), ("float16", 0)])
@pytest.mark.usefixtures("on_processor")
def test_scales_that_fit_16_bits_give_the_same_bits(dtype, level):
    layer = Layer(level=level, depth=1024)
    layer.scales = layer.scales.astype(dtype).astype(np.float32)
    x, program = layer.rows(1, 9), il.load(layer.model())
    result = program(x)
    layer.assert_product(result, x)
    copy = pickle.loads(pickle.dumps(program))
    np.testing.assert_array_equal(copy(x[:, :1]), result[:, :1])
    layer.scales[-1] = 0.1
    np.testing.assert_array_equal(il.load(layer.model())(x)[..., :-1], result[..., :-1])


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS + MORE_LAYERS, ids=str)
@pytest.mark.usefixtures("on_processor")
def test_every_instruction_set_multiplies_every_format(layer, target):
    assert_right_for_any_rows(layer)


def summed_in_fours(builder, left, right, total):
    """What VNNI's and NEON's instructions do. Each reads its bytes with the signs that it is built for."""
    signs = "ii" if builder.machine.int8_matmul == "signed" else "ui"
    assert left.dtype.kind + right.dtype.kind == signs
    products = left.convert(INT32) * right.convert(INT32)
    return sum((builder.shuffle([products], range(first, left.lanes, 4)) for first in range(4)), total)


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("name", ["avx512", "neon"])
@pytest.mark.usefixtures("on_processor")
def test_the_tiles_of_other_processors_are_right(monkeypatch, name, layer):
    host, other = current_target(), with_int8_matmul(TARGETS[name]).machine
    machine = replace(
        host.machine,
        vector_bytes=other.vector_bytes,
        registers=32,
        int8_matmul=other.int8_matmul,
        lane_moves=None,
    )
    # Their instructions are spelled out, so these kernels must stay apart from the real ones.
    pretend_target(monkeypatch, replace(host, machine=replace(machine, streaming_bytes=1 << 50)))
    monkeypatch.setattr(Builder, "int8_matmul", summed_in_fours)
    monkeypatch.setattr(Builder, "pinned", lambda _, value: value)
    assert_right_for_any_rows(layer)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (TARGETS["avx512"], "vpmaddubsw"),
        (with_int8_matmul(TARGETS["avx512"]), "vpdpbusd"),
        (with_int8_matmul(TARGETS["avx2"]), "vpdpbusd"),
        (with_int8_matmul(TARGETS["neon"]), "sdot"),
    ],
)
def test_other_processors_get_their_instruction_for_bytes(target, instruction):
    kernel = routine(BlockMicrokernel(target.machine, BlockFormat(4, 32, 4), FLOAT32), False)
    # One for each four steps of a chunk, and each vector of a panel.
    assert assembly(render(kernel), target).count(instruction) == 8 * 128 // target.machine.vector_bytes


def test_the_primitive_means_what_numpy_computes():
    for layer in LAYERS:
        x, node = (
            layer.rows(1, 4),
            BlockMatmul(FLOAT32, (), (), layer.bits, layer.block_size, layer.level == 4),
        )
        zeros = [packed(layer.points, layer.bits).T] if layer.zeros else []
        layer.assert_product(
            node.meaning([x, packed(layer.codes, layer.bits).T, layer.scales.T, *zeros], {}), x
        )


@pytest.mark.parametrize("level", [0, 4])
def test_rows_may_be_broadcast_along_the_depth(level):
    layer = Layer(level=level)
    body = f"shape = Shape(x) rows = Expand(column, shape) {layer.node('rows')}"
    x = layer.rows(2, 3)
    result = il.load(layer.model(body, ", float[b,s,1] column"))(x, fenced(x[..., :1]))
    layer.assert_product(result, np.broadcast_to(x[..., :1], x.shape))


def test_groups_name_the_block_of_each_step():
    layer = Layer(depth=80, zeros="uint8")
    layer.groups = np.random.default_rng(0).permutation(layer.groups)
    program = il.load(layer.model(layer.node(more=", groups"), ", int32[80] groups"))
    x = layer.rows(1, 5)
    layer.assert_product(program(x, np.int32(layer.groups)), x, quantises=False)
    for wrong in (-1, 3):
        with pytest.raises(il.BoundsError, match="MatMulNBits"):
            program(x, np.full(80, wrong, np.int32))


def test_weights_with_an_empty_axis_leave_the_bias():
    layer, bias = Layer(), np.arange(40, dtype=np.float32)
    model = layer.model(layer.node(more=', "", "", bias'), codes=np.zeros((40, 0, 16), np.uint8), bias=bias)
    np.testing.assert_array_equal(il.load(model)(layer.rows(2, 3)), np.tile(bias, (2, 3, 1)), strict=True)
    assert il.load(layer.model())(np.zeros((2, 0, 64), np.float32)).shape == (2, 0, 40)


@pytest.mark.usefixtures("on_processor")
def test_a_gated_layer_quantises_once_and_holds_a_tied_table_once():
    layer = Layer(columns=256, depth=256)
    body = f"""shape = Constant<value_ints=[256, 128]>() table = Reshape(codes, shape)
        rows = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, scales)
        {layer.node(y="gate")} {layer.node(y="up")} weight = Sigmoid(gate) gated = Mul(weight, up)
        y = Add(gated, rows)"""
    model = layer.model(body, ", int64[b,s] ids")
    feeds = {"x": layer.rows(1, 9) / 100, "ids": np.arange(0, 256, 30)[None]}
    with profiling.keeping_plans() as plans:
        result = (program := il.load(model)).run(feeds)["y"]
    np.testing.assert_allclose(result, reference(model, feeds)["y"], rtol=1e-5, atol=1e-4)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(program)).run(feeds)["y"], result)
    assert templates(lambda: il.load(model).run(feeds)) == ["quantised rows", *["block matmul"] * 2]
    (artifact,) = plans
    assert sum(each.nbytes for each in artifact.constants) < 256 * 128 + layer.scales.nbytes + 64


@pytest.mark.parametrize("level", [0, 4])
def test_a_checked_run_blames_whoever_made_the_value(level):
    layer = Layer(level=level)
    model, x = layer.model(), layer.rows(1, 8)
    plain, checked = il.load(model), il.load(model, check_numerics=True)
    np.testing.assert_array_equal(checked(x), plain(x))
    for value in (np.nan, np.inf):
        x[0, 5, 37] = value
        assert np.array_equal(np.isfinite(plain(x)).any(-1), [np.arange(8) != 5])
        with pytest.raises(il.NumericsError, match=r"input 'x'.*\(0, 5, 37\)"):
            checked(x)
    x[0, 5] = 3e38
    with pytest.raises(il.NumericsError, match="MatMulNBits"):
        checked(x)


def test_a_scale_that_is_nan_spoils_its_column_and_is_blamed():
    layer = Layer()
    x = layer.rows(1, 4)
    expected = il.load(layer.model())(x)
    layer.scales[7, 1] = expected[..., 7] = np.nan
    np.testing.assert_allclose(il.load(layer.model())(x), expected, rtol=1e-5, atol=1e-4)
    with pytest.raises(il.NumericsError, match="scales"):
        il.load(layer.model(), check_numerics=True)(x)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bits=4", "bits=3", "'bits' must be one of"),
        ("bits=4", "bits=8", r"B must have shape \(40, 2, 32\)"),
        ("block_size=32", "block_size=24", "power of 2"),
        ("level=4", "level=5", "'accuracy_level' must be one of"),
        ("K=64", "K=63", "must have K = 63"),
        ("N=40", "N=0", "must be positive"),
        ("N=40", "N=40, weight_prepacked=1", "CUDA"),
        ("codes, scales", "codes, x", r"scales must have shape \(40, 2\)"),
        ("scales", 'scales, "", "", scales', r"bias must have shape \(40,\)"),
    ],
)
def test_a_bad_node_is_refused(old, new, message):
    layer = Layer()
    with pytest.raises(il.InlocoError, match=message):
        il.load(layer.model(layer.node().replace(old, new)))(layer.rows(1, 3))
