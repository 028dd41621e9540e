"""What fuses, and what `explain` says when something does not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from tests.helpers.buffers import fenced

generator = np.random.default_rng(0)
WEIGHTS, BIAS = (generator.standard_normal(shape).astype(np.float32) / 7 for shape in [(48, 48), (48,)])
IDS = generator.integers(0, 48, 30)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * BIAS + BIAS


def attention(x):
    query, key, value = (
        (x @ WEIGHTS + BIAS * n).reshape(3, -1, 4, 12).transpose(0, 2, 1, 3) for n in (1, 2, 3)
    )
    mixed = softmax(query @ key.transpose(0, 1, 3, 2) / 4) @ value
    return mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ WEIGHTS


CASES = {
    "casts, views and broadcasts": (
        1,
        lambda x: (x[:, ::-1, 1::2].astype("float16") * 2).T.astype("float32") + 1,
    ),
    "pads around a map": (1, lambda x: np.pad(np.tanh(np.pad(x, 1, mode="wrap")), 2)),
    "concatenation of maps": (1, lambda x: np.concatenate([np.exp(x), np.sin(x)], -1) * 2),
    "a gate on split halves": (1, lambda x: np.multiply(*np.split(np.tanh(x), 2, -1))),
    "into and out of a reduction": (1, lambda x: np.log(np.exp(x * 2).sum(-1)) + 1),
    "a column reduction": (1, lambda x: np.sqrt((x * x).mean(1))),
    "softmax": (1, lambda x: softmax(x * 2)),
    "softmax across rows": (1, lambda x: softmax(x, 1)),
    "layer norm": (1, lambda x: normalised(x + x[:1])),
    "a gather into a norm": (1, lambda x: normalised(x[:, IDS % 20] * 2)),
    "two results": (1, lambda x: (np.exp(x), np.exp(x) + 1)),
    "an epilogue": (1, lambda x: np.tanh(x @ WEIGHTS + BIAS) + x),
    "an epilogue after a reshape": (
        1,
        lambda x: np.maximum((x.reshape(-1, 48) @ WEIGHTS).reshape(x.shape), 0),
    ),
    "a product of two arguments": (1, lambda x: x @ x.transpose(0, 2, 1) * 0.5),
    "two layers": (2, lambda x: np.maximum(x @ WEIGHTS + BIAS, 0) @ WEIGHTS + BIAS),
    "a residual, then a norm": (2, lambda x: normalised(x @ WEIGHTS + BIAS + x)),
    "attention without a transposing copy": (7, attention),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_kernel_counts(name, target):
    count, function = CASES[name]
    x = generator.standard_normal((3, 21, 48)).astype(np.float32)
    program = il.jit(function).compile(il.TensorDesc((3, "length", 48), "float32"))
    assert_allclose(program(x), function(x), rtol=1e-4, atol=1e-5)
    assert program.kernel_count <= count, program.explain()


@pytest.mark.parametrize("mode", ["symmetric", "reflect"])
def test_a_photo_is_normalised_transposed_and_padded_by_one_kernel(mode, target):
    photo = generator.integers(0, 256, (271, 483, 3), np.uint8)
    mean, scale = np.float32([123.7, 116.3, 103.5]), np.float32([0.0171, 0.0175, 0.0174])

    def prepare(photo):
        planes = np.transpose((photo.astype("float32") - mean) * scale, (2, 0, 1))
        return np.pad(planes, ((0, 0), (8, 8), (8, 8)), mode=mode)

    program = il.jit(prepare).compile(il.TensorDesc(("height", "width", 3), "uint8"))
    assert_array_equal(program(photo), prepare(photo), strict=True)
    assert program.explain().startswith("1 kernel, no scratch")


def test_a_norm_over_rows_of_any_length_is_one_kernel():
    def function(x):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    x = generator.standard_normal((9, 77)).astype(np.float32)
    program = il.jit(function).compile(il.TensorDesc(("rows", "length"), "float32"))
    assert_allclose(program(x), function(x), rtol=1e-4, atol=1e-6)
    assert program.kernel_count == 1, program.explain()


@pytest.mark.parametrize("norm", [il.layer_norm, il.rms_norm])
def test_a_norm_after_a_matmul_makes_its_own_squares(norm):
    x = generator.standard_normal((21, 48)).astype(np.float32)
    program = il.jit(lambda x: norm(x @ WEIGHTS + x)).compile(il.TensorDesc(("rows", 48), "float32"))
    rows = x @ WEIGHTS + x
    rows -= rows.mean(-1, keepdims=True) * (norm is il.layer_norm)
    assert_allclose(program(x), rows / np.sqrt((rows**2).mean(-1, keepdims=True) + 1e-5), atol=1e-5)
    assert program.explain().startswith("2 kernels, 1 scratch buffer")


def test_explain_says_why_a_value_is_kept():
    def function(x):
        costly = il.exp(x)
        return costly[1:] + costly[:-1]

    line = function.__code__.co_firstlineno + 1
    text = il.jit(function).compile(il.TensorDesc(("n",), "float32")).explain()
    assert text.startswith("2 kernels, 1 scratch buffer")
    assert f"kept exp at test_fusion.py:{line}: it is costly" in text


@pytest.mark.cpu_only
def test_like_layers_share_their_kernel_and_their_packed_weights():
    weights = generator.standard_normal((40, 40)).astype(np.float32)

    def function(x):
        for _ in range(10):
            x = il.sin(x @ weights)
        return x

    artifact = il.jit(function).compile(il.TensorDesc(("n", 40), "float32"))._executables()[0].artifact
    assert (artifact.kernel_count, len(artifact.kernels), len(artifact.constants)) == (10, 1, 1)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("shape", [(2, 16, 64), (1, 70, 131), (3, 5, 33), (1, 300, 17)])
def test_a_transposing_map_turns_squares(shape, dtype, target):
    x = fenced(np.arange(np.prod(shape)).reshape(shape).astype(dtype))
    out = fenced(np.zeros(x.mT.shape, dtype))
    il.jit(lambda x, row: x.mT * 3 + row)(x, x[0, :, 0].copy(), out=out)
    np.testing.assert_array_equal(out, x.mT * 3 + x[0, :, 0])
