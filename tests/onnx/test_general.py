"""ONNX's transforms, determinants, random draws and the like, beyond their node cases; and the backend."""

import numpy as np
import onnx
import pytest
import scipy.special
import scipy.stats

import inloco as il
from inloco import onnx_backend
from tests.helpers.arrays import normal
from tests.helpers.onnx_models import assert_matches_reference, compiled, parse


def parts(values):
    return np.stack([values.real, values.imag], -1)


def transform(x, attributes="", length=None):
    given = f"<int64 n = {{{length}}}>" if length else ""
    node = f"y = DFT{attributes}(x{', n' if length else ''})"
    return il.load(parse(f"(double[?,?,{x.shape[2]}] x) => (double[?,?,?] y) {given} {{ {node} }}", 20))(x)


# Direct, in factors, prime and short, prime and long.
@pytest.mark.parametrize("length", [1, 2, 400, 251, 257])
def test_transforms_of_any_length(length):
    x = normal(2, length, 2)
    np.testing.assert_allclose(transform(x), parts(np.fft.fft(x[..., 0] + 1j * x[..., 1])), atol=1e-11)


@pytest.mark.parametrize("length", [7, 12, 30])
def test_one_sided_and_inverse_transforms(length):
    x = normal(3, 11, 2)
    real, signal = x[..., :1], x[..., 0] + 1j * x[..., 1]
    for result, expected in [
        (transform(real, "<onesided=1>", length), parts(np.fft.rfft(real[..., 0], length))),
        (transform(x, "<inverse=1>", length), parts(np.fft.ifft(signal, length))),
        (transform(x, "<inverse=1, onesided=1>", length), np.fft.irfft(signal, length)[..., None]),
    ]:
        np.testing.assert_allclose(result, expected, atol=1e-12, strict=True)


def test_a_spectrogram_takes_any_length_without_compiling():
    graph = "(float[1,n,1] x, float[100] w) => (float[?,?,?,?] y) <int64 s = {40}> { y = STFT(x, s, w) }"
    program, window, counts = il.load(parse(graph)), np.hanning(100).astype("float32"), []
    for length in (1000, 1777):
        x = normal(1, length, 1).astype("float32")
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 100, 1)[:, ::40].astype("float64")
        np.testing.assert_allclose(program(x, window), parts(np.fft.rfft(frames * window)), atol=1e-5)
        counts.append(compiled())
    assert counts[0] == counts[1]


def test_determinants(target):
    program = il.load(parse("(double[b,n,n] x) => (double[b] y) { y = Det(x) }"))
    for order in (0, 1, 2, 9, 40):
        x = normal(5, order, order)
        x[0, :, :1], x[1, :1, :1] = 0, 0
        np.testing.assert_allclose(program(x), np.linalg.det(x), rtol=1e-10)


def test_log_cumulative_sums():
    program = il.load(parse("(float[a,b] x) => (float[a,b] y) { y = LogCumSumExp<axis=1>(x) }", 29))
    x = (normal(4, 50) * 60).astype("float32")
    x[0, :5], x[1, 20:22], x[2, 30] = -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(program(x), np.logaddexp.accumulate(x.astype("float64"), 1), rtol=1e-5)


@pytest.mark.parametrize("peak_axis", [0, 1])
def test_only_a_true_log_softmax_is_recognised(peak_axis):
    graph = f"""(float[a,b] x) => (float[a,1] y) <int64[1] p = {{{peak_axis}}}, int64[1] r = {{1}}>
        {{ m = ReduceMax(x, p) s = Sub(x, m) e = Exp(s) t = ReduceSum(e, r) y = Log(t) }}"""
    x = np.float32([[0, -30, -31], [-50, -85, -90]])
    expected = scipy.special.logsumexp(
        x.astype("float64") - x.max(peak_axis, keepdims=True), 1, keepdims=True
    )
    np.testing.assert_allclose(il.load(parse(graph))(x), expected, rtol=1e-5)


MODELS = [
    """(int64[a,b] i) => (float[?,?] y) { y = TfIdfVectorizer<mode="TFIDF", min_gram_length=1,
        max_gram_length=3, max_skip_count=2, ngram_counts=[0,2,6], ngram_indexes=[0,1,2,3,4],
        pool_int64s=[1,3,0,1,2,2,1,0,3], weights=[0.5,1.0,2.0,3.0,4.0]>(i) }""",
    "(int64[a,b] i) => (float[?,?,?] y) <int64 d = {3}, float[2] v = {2,7}> { y = OneHot<axis=1>(i, d, v) }",
    "(int64[a,b] i) => (int64[a,b] y) <int32 d = {0}> { y = CumSum<exclusive=1, reverse=1>(i, d) }",
    "(int64[a,b] i) => (int64[a,b] y) { y = EyeLike<k=-1>(i) }",
    """(int64[a,b] i) => (int64[?,?] v, int64[?,?] p)
        { k = Shape<end=1>(i) v, p = TopK<largest=0>(i, k) }""",
    """(int64[a,b] i) => (float[?,?] y) <int64 m = {20}, int64 n = {256}, int64 r = {16000}, float l = {60},
        float h = {7600}> { y = MelWeightMatrix(m, n, r, l, h) }""",
]


@pytest.mark.parametrize("graph", MODELS, ids=range(len(MODELS)))
@pytest.mark.sweep
def test_models_match_onnx_runtime(graph):
    model = parse(graph)
    program = il.load(model)
    for shape in [(3, 40), (2, 4)]:
        assert_matches_reference(model, program, {"i": np.random.default_rng(0).integers(0, 4, shape)})


@pytest.mark.parametrize(
    "node",
    ["DepthToSpace<blocksize=2>", 'DepthToSpace<blocksize=2, mode="CRD">', "SpaceToDepth<blocksize=3>"],
)
def test_blocks_move_in_old_opsets_too(node):
    model = parse(f"(float[1,8,h,w] x) => (float[1,?,?,?] y) {{ y = {node}(x) }}", 13)
    program = il.load(model)
    for size in (6, 21):
        assert_matches_reference(model, program, {"x": normal(1, 8, size, 9).astype("float32")})


def test_sequences_are_reversed_up_to_lengths_that_fit():
    model = parse("(float[t,b,2] x, int64[b] n) => (float[t,b,2] y) { y = ReverseSequence(x, n) }")
    program, x = il.load(model), normal(4, 3, 2).astype("float32")
    assert_matches_reference(model, program, {"x": x, "n": np.array([4, 0, 2])})
    for length in (-1, 5, -(2**63), 2**63 - 1):
        with pytest.raises(il.BoundsError):
            program(x, np.array([4, length, 2]))


@pytest.mark.parametrize("start", [-1, 3, 2**63 - 1])
def test_a_cache_is_not_written_outside(start):
    graph = "(float[1,4,2] c, float[1,2,2] u, int64[1] s) => (float[1,4,2] y) { y = TensorScatter(c, u, s) }"
    with pytest.raises(il.BoundsError):
        il.load(parse(graph, 24))(np.zeros((1, 4, 2), "f"), np.ones((1, 2, 2), "f"), np.array([start]))


@pytest.mark.parametrize(
    ("node", "error"),
    [
        ("DFT(x, huge)", il.UnsupportedError),
        ("DFT(x, zero)", il.ModelError),
        ("DFT<axis=2>(x)", il.ModelError),
        ("DFT<onesided=1>(x)", il.ModelError),
        ("STFT<onesided=0>(x, zero)", il.ModelError),
        ("Det(x)", il.ModelError),
        ("CumSum(x, huge)", il.ModelError),
        ("TopK(x, huge)", il.ModelError),
        ("OneHot(x, huge, x)", il.ModelError),
        ('Einsum<equation="ij->">(x)', il.ModelError),
        ("RandomNormal<shape=[-1]>()", il.ModelError),
        ("RandomUniformLike<dtype=7>(x)", il.ModelError),
        ("ReverseSequence<time_axis=1>(x, zero)", il.ModelError),
    ],
)
def test_bad_nodes_are_refused(node, error):
    outputs = "y, i" if node.startswith("TopK") else "y"
    constants = f"<int64 huge = {{{2**40}}}, int64 zero = {{0}}>"
    with pytest.raises(error):
        il.load(parse(f"(float[1,4,2] x) => (float[?] y) {constants} {{ {outputs} = {node} }}"))


def draws(node, dtype="float", **options):
    return il.load(parse(f"({dtype}[a,b] x) => ({dtype}[?,?] y) {{ y = {node} }}", 22), **options)


@pytest.mark.parametrize(
    ("node", "distribution"),
    [
        ("RandomUniformLike<low=-2.0, high=3.0, seed=1.0>(x)", scipy.stats.uniform(-2, 5)),
        ("RandomUniform<shape=[200,100], seed=2.0>()", scipy.stats.uniform()),
        ("RandomNormalLike<mean=1.0, scale=3.0, seed=3.0>(x)", scipy.stats.norm(1, 3)),
        ("RandomNormal<shape=[200,100], dtype=11, seed=4.0>()", scipy.stats.norm()),
    ],
)
def test_draws_have_their_distribution(node, distribution):
    dtype = "double" if "dtype=11" in node else "float"
    values = draws(node, dtype)(np.zeros((200, 100), "d" if dtype == "double" else "f"))
    assert values.shape == (200, 100)
    assert scipy.stats.kstest(values.ravel(), distribution.cdf).pvalue > 0.001
    for one, other in [(values[1:], values[:-1]), (values[:, 1:], values[:, :-1])]:
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.03


def test_discrete_draws_have_their_frequencies():
    chances = np.float32([[0, 0.2, 0.7, 1]])
    means = draws("Bernoulli<seed=0.0>(x)")(np.repeat(chances, 20000, 0)).mean(0)
    np.testing.assert_allclose(means, chances[0], rtol=0.05)
    graph = "(float[a,b] x) => (int32[a,?] y) { y = Multinomial<sample_size=20000, seed=0.0>(x) }"
    (classes,) = il.load(parse(graph))(np.float32([[-np.inf, 500, 500 + np.log(3), -np.inf]]))
    np.testing.assert_allclose(np.bincount(classes, minlength=4) / 20000, [0, 0.25, 0.75, 0], rtol=0.05)


DROPOUT = "(float[n] x, float r, bool t) => (float[n] y, bool[n] m) { y, m = Dropout<seed=1>(x, r, t) }"


def test_dropout_in_training():
    x = normal(20000).astype("float32")
    y, mask = il.load(parse(DROPOUT))(x, np.float32(0.25), np.True_)
    assert abs(mask.mean() - 0.75) < 0.01
    np.testing.assert_allclose(y, x * mask / 0.75, rtol=1e-6)


def test_the_backend_draws_only_when_asked_to():
    model, x = parse(DROPOUT), np.ones(100, "float32")
    assert onnx_backend.run_model(model, [x, np.float32(0.5), np.False_])["m"].all()
    with pytest.raises(il.UnsupportedError, match="random=True"):
        onnx_backend.run_model(model, [x, np.float32(0.5), np.True_])
    assert not onnx_backend.run_model(model, [x, np.float32(0.5), np.True_], random=True).m.all()


def test_the_backend_interface():
    model, x = parse("(float[n] x) => (float[n] y) { y = Neg(x) }"), np.float32([1, 2])
    prepared = onnx_backend.prepare(model, threads=1)
    assert [prepared.run(each)[0].tolist() for each in (x, [x], {"x": x})] == [[-1, -2]] * 3
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(node, [x, np.float32(1.5)], opset_version=13).y.tolist() == [1, 1.5]
    assert onnx_backend.is_compatible(model) and not onnx_backend.is_compatible(model, "CUDA")
    assert not onnx_backend.is_compatible(parse("(string[n] x) => (string[n] y) { y = Identity(x) }"))
    with pytest.raises(il.ArgumentError, match="2 arrays"):
        prepared.run([x, x])
