"""Chains of kernels that run band by band. Here every chain is taken, and cut as finely as it can be."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import onnx
import pytest

import inloco as il
from inloco._base.target import runnable_targets
from inloco._compiler import bands
from inloco._compiler.rows import ROW_COUNT
from inloco._dispatch.dispatcher import Dispatcher
from tests.helpers.buffers import fenced, fenced_bytes
from tests.helpers.environment import seeds
from tests.helpers.onnx_models import assert_matches_reference, parse, reference

pytestmark = pytest.mark.cpu_only

SEEDS = seeds(8)


def spoilt_arena(_, size):
    """Full of NaN. The last task's band ends at its fence."""
    arena = fenced_bytes(size)
    arena.fill(0xFF)
    return arena


@pytest.fixture
def fine_bands(monkeypatch):
    monkeypatch.setattr(bands.Chain, "saving", lambda chain: len(chain.links) ** 2)
    monkeypatch.setattr(bands.Chain, "_lowest", lambda _: 1)
    monkeypatch.setattr(bands, "_BAND_BYTES", 1)
    monkeypatch.setattr(Dispatcher, "_take_arena", spoilt_arena)


def random_model(random, sizes):
    weights, channels, lines = {}, random.choice([3, 8, 20]), []
    declared = f"float[{sizes[0]}, {channels}, {sizes[1]}, {sizes[2]}] v0"

    def weight(*shape):
        values = np.random.default_rng(len(weights)).normal(0, 1 / np.sqrt(np.prod(shape[1:])), shape)
        weights[name := f"w{len(weights)}"] = values.astype(np.float32)
        return name

    count = random.randint(2, 5)
    for number in range(count):
        x, y, outputs = f"v{number}", f"u{number}", random.choice([4, 16, 24])
        size, stride, gap = random.choice([1, 2, 3, 5]), random.choice([1, 1, 2, 3]), random.choice([1, 1, 2])
        reach = (size - 1) * gap
        above = random.randint(0, reach + 1)
        pads = [above, reach, max(reach - above, 0) + random.choice([0, 0, 4]), 0]
        window = f"strides=[{stride}, 1], dilations=[{gap}, {gap}], pads={pads}"
        match random.choice(
            ["dense", "dense", "depthwise", "depthwise", "residual", "transposed", "winograd"]
        ):
            case "dense":
                lines.append(f"{y} = Conv<{window}>({x}, {weight(outputs, channels, size, size)})")
                channels = outputs
            case "depthwise":
                lines.append(
                    f"{y} = Conv<{window}, group={channels}>({x}, {weight(channels, 1, size, size)})"
                )
            case "residual":
                lines.append(
                    f"a{y} = Conv<pads=[1, 1, 1, 1], group={channels}>({x}, {weight(channels, 1, 3, 3)})"
                )
                lines.append(f"b{y} = Conv(a{y}, {weight(channels, channels, 1, 1)}) {y} = Add(b{y}, {x})")
            case "winograd":
                lines.append(f"a{y} = Conv({x}, {weight(32, channels, 1, 1)})")
                pads = [random.randint(0, 1), 1, 2, 1]
                lines.append(f"{y} = Conv<pads={pads}>(a{y}, {weight(32, 32, 3, 3)})")
                channels = 32
            case "transposed":
                lines.append(f"{y} = ConvTranspose<strides=[2, 2]>({x}, {weight(channels, outputs, 2, 2)})")
                channels = outputs
        lines.append(f"v{number + 1} = {random.choice(['Relu', 'Identity', 'LeakyRelu'])}({y})")
    model = parse(f"({declared}) => (float[?, ?, ?, ?] v{count}) {{ {' '.join(lines)} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    return model


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_random_chains_match_and_keep_their_bits(seed, use_target, monkeypatch, fine_bands):
    random, targets = Random(seed), runnable_targets()
    use_target(targets[seed % len(targets)])
    sizes = random.choice([1, 1, 3]), random.randint(1, 30), random.randint(2, 9)
    model = random_model(random, [random.choice(pair) for pair in zip(sizes, "NHW", strict=True)])
    programs = [il.load(model, threads=threads, check_numerics=seed % 3 == 0) for threads in (1, 3, 64)]
    shape = (sizes[0], programs[0].inputs["v0"].shape[1], *sizes[1:])
    x = fenced(np.random.default_rng(seed).standard_normal(shape, np.float32))
    results = [each(x) for each in programs]
    (expected,) = reference(model, {"v0": x}).values()
    np.testing.assert_allclose(results[0], expected, atol=1e-5 * np.abs(expected).max(), strict=True)
    monkeypatch.setattr(bands, "_LONGEST_CHAIN", 0)
    whole = il.load(model)(x)
    for each in results:
        np.testing.assert_array_equal(each, whole)


def blur(x):
    across = np.exp(x[:, :-1] + x[:, 1:])
    return across[:-4] + across[1:-3] * across[2:-2]


@pytest.mark.parametrize("rows", [9, 10, 1001])
def test_threads_share_the_bands_of_a_stencil(rows, fine_bands):
    x = np.random.default_rng(0).standard_normal((rows, 900), np.float32)
    program = il.jit(blur, threads=3).compile(x)
    assert program.explain().startswith("2 kernels, 1 scratch buffer\nband by band: kernels 1 to 2\n")
    np.testing.assert_allclose(program(x), blur(x), rtol=1e-5)
    # Each thread has two rows at most, and their halo.
    assert program.bind(x, out=program(x)).scratch_bytes <= 3 * 6 * x[0].nbytes


def test_a_size_may_have_the_name_of_one_of_the_compilers(fine_bands):
    x = np.random.default_rng(0).standard_normal((30, 900), np.float32)
    program = il.jit(lambda x: blur(x[::-1])).compile(il.TensorDesc((ROW_COUNT.name, 900), "float32"))
    assert "band by band" in program.explain()
    np.testing.assert_allclose(program(x), blur(x[::-1]), rtol=1e-5)


@pytest.mark.parametrize("row", [500, 999, 1000])
def test_a_fault_is_found_in_rows_that_nothing_reads_and_the_first_is_named(row, fine_bands):
    x = np.zeros((1001, 900), np.float32)
    # The product overflows in the first band, and the earlier `exp` only further down.
    x[2:4, 5], x[row, 8], x[-1, 20] = 80, 100, 100
    with pytest.raises(il.NumericsError) as caught:
        il.jit(blur, check_numerics=True, threads=3)(x)
    assert (caught.value.operator, caught.value.index) == ("exp", (row, 7))


def test_a_result_may_overwrite_the_input(fine_bands):
    def smoothed(x):
        return il.conv(il.conv(x, w, pads=[1] * 4, group=16), w, pads=[1] * 4, group=16)

    w = np.random.default_rng(0).standard_normal((16, 1, 3, 3), np.float32)
    x = np.random.default_rng(1).standard_normal((1, 40, 9, 16), np.float32).transpose(0, 3, 1, 2)
    function = il.jit(smoothed)
    assert "band by band" in function.compile(x).explain()
    expected = function(x)
    np.testing.assert_array_equal(function(x, out=x), expected)


def test_a_variable_may_be_read_and_written_by_neighbouring_kernels(fine_bands):
    def advance(state):
        state[2:-2, 1:] = blur(state) / 100

    expected = np.random.default_rng(0).random((200, 900), np.float32)
    state, function = il.Variable(expected.copy()), il.jit(advance, threads=3)
    for _ in range(2):
        function(state)
        advance(expected)
    np.testing.assert_allclose(np.asarray(state), expected, rtol=1e-5)


def test_calls_from_several_threads_keep_their_bands_apart(monkeypatch):
    monkeypatch.setattr(bands, "_CACHED_BYTES", 1)
    inputs = [
        np.random.default_rng(rows).standard_normal((rows, 900), np.float32) for rows in range(300, 304)
    ]
    program = il.jit(blur, threads=3).compile(il.TensorDesc(("n", 900), "float32"))
    assert "band by band" in program.explain()
    expected = list(map(program, inputs))
    with ThreadPoolExecutor(4) as pool:
        for result, each in zip(pool.map(program, inputs * 10), expected * 10, strict=True):
            np.testing.assert_array_equal(result, each)


def test_a_wide_hidden_layer_takes_no_memory_of_its_size():
    def block(x):
        return il.relu(x @ up) @ down

    up, down = (np.random.default_rng(0).standard_normal(each, np.float32) for each in ((8, 256), (256, 8)))
    x = np.random.default_rng(1).standard_normal((20_000, 8), np.float32)
    program = il.jit(block, threads=2).compile(x)
    np.testing.assert_allclose(program(x), np.maximum(x @ up, 0) @ down, atol=1e-3)
    assert program.bind(x, out=np.empty_like(x)).scratch_bytes < len(x) * 256 * 4 / 10


STENCIL = """e = Exp(z) a = Slice(e, zero, before_last, zero) b = Slice(e, one, end, zero) y = Add(a, b)"""
NUMBERS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] before_last = {-1}, int64[1] end = {999},
    bool go = {1}, float half = {0.5}>"""


@pytest.mark.parametrize(
    "source",
    [
        """z = Loop("", go, x) <body = g (int64 i, bool c, float[?, ?] s) => (bool d, float[?, ?] t) {
            t = Mul(s, half) m = ReduceMax<keepdims=0>(t) d = Greater(m, half) }>""",
        """keep = Greater(table, half) kept = Compress(table, keep) z = Gather(kept, indices)""",
    ],
    ids=["the place of a loop's last state", "a count"],
)
def test_tasks_know_what_the_run_has_found_out(source, fine_bands):
    inputs = "float[30, 40] x, float[9] table, int64[30, 40] indices"
    model = parse(f"({inputs}) => (float[?, ?] y) {NUMBERS} {{ {source} {STENCIL} }}")
    random, program = np.random.default_rng(0), il.load(model, threads=3)
    for top in (2, 3):
        feeds = {
            "x": random.random((30, 40), np.float32) * top,
            "table": np.linspace(0, top, 9, dtype=np.float32),
            "indices": random.integers(-5, 5, (30, 40)),
        }
        assert_matches_reference(model, program, feeds)
    assert "band by band" in program.explain()
