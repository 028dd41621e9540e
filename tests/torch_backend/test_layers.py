"""The heavy operators against eager PyTorch, in results and gradients. A family is one compiled function."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from inloco import ShapeError

IMAGE, VOLUME, HEADS = (2, 4, 7, 6), (2, 2, 4, 5, 3), (2, 4, 5, 8)
CLASSES = torch.tensor([1, 4, 0, 1, 3, 1])
PADDING = torch.tensor([[False] * 5, [False, False, False, True, True]])
# The second query sees no key.
MASK = torch.tensor([[1, 0, 1, 1, 0, 1], [0] * 6, [1] * 6, [0, 1, 1, 0, 0, 0], [1, 1, 0, 1, 1, 1]]).bool()
attend = F.scaled_dot_product_attention


def training_batch_norm(x, weight, bias, mean, variance):
    mean, variance = mean.detach() + 1, variance.detach().abs()
    return F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.3), mean, variance


def pooled_block(x, weight):
    y = F.batch_norm(F.conv2d(x, weight, padding=1), None, None, training=True)
    return F.max_pool2d(y.relu(), 3, 2, 1) / 16


# Each case is a function, and the shapes of its operands.
FAMILIES = {
    "matmuls": [
        (F.linear, (2, 3, 4), (5, 4), (5,)),
        (partial(torch.baddbmm, beta=0.5, alpha=-2), (3, 1), (2, 3, 4), (2, 4, 5)),
        (partial(torch.addbmm, beta=2), (5,), (2, 3, 4), (2, 4, 5)),
        (lambda c, a, b: torch.addmm(c.detach() * math.nan, a, b, beta=0), (5,), (3, 4), (4, 5)),
        (torch.addmv, (3,), (3, 4), (4,)),
        (torch.dot, (4,), (4,)),
    ],
    "convolutions": [
        (partial(F.conv2d, stride=2, padding=1), (2, 16, 7, 6), (5, 16, 3, 3), (5,)),
        (partial(F.conv2d, padding=(2, 0), dilation=(2, 1), groups=2), IMAGE, (6, 2, 3, 2)),
        (partial(F.conv2d, padding=1, groups=4), IMAGE, (4, 1, 3, 3)),
    ],
    # Images that are saved with their channels innermost, and pixels enough for several chunks.
    "convolutional blocks": [
        (pooled_block, (4, 3, 14, 15), (8, 3, 3, 3)),
        (lambda x, w: (y := F.conv1d(x, w).relu(), y.flatten(1).sin()), (2, 3, 5), (8, 3, 2)),
    ],
    "other convolutions": [
        (partial(F.conv1d, stride=3, groups=2), (2, 2, 9), (4, 1, 2)),
        (F.conv3d, VOLUME, (3, 2, 2, 1, 2)),
        (partial(F.conv_transpose2d, stride=2, padding=1, output_padding=1), IMAGE, (4, 3, 2, 2), (3,)),
        (partial(F.conv_transpose1d, dilation=2, output_padding=1, groups=2), (2, 4, 5), (4, 3, 2)),
    ],
    "pools": [
        (lambda x: F.max_pool2d(x.round(), 3, 2, 1, return_indices=True), IMAGE),
        (lambda x: F.max_pool2d(x, 2, 2, 1, (2, 1), ceil_mode=True, return_indices=True), IMAGE[1:]),
        (lambda x: F.max_pool3d(x, 3, 1, 1), VOLUME),
        (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), IMAGE),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=3), IMAGE[1:]),
    ],
    "adaptive pools": [
        (lambda x: F.adaptive_avg_pool2d(x, (3, 2)), IMAGE),
        (lambda x: F.adaptive_avg_pool3d(x, (5, 2, 3)), VOLUME),
        (lambda x: F.adaptive_max_pool2d(x, (4, 3), return_indices=True), IMAGE),
    ],
    "norms": [
        (lambda x, w, b: F.layer_norm(x, w.shape, w, b), IMAGE, (7, 6), (7, 6)),
        (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
        (lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), IMAGE, (6,)),
    ],
    "batch norms": [
        (training_batch_norm, IMAGE, *[(4,)] * 4),
        (lambda x, w, m: F.batch_norm(x, m.detach(), m.detach().exp(), w), (5, 3), (3,), (3,)),
        (F.instance_norm, IMAGE),
        (lambda x: F.batch_norm(x + 3, None, None, training=True), (3, 2, 600)),
    ],
    "softmax and losses": [
        (lambda x: x.softmax(1), IMAGE),
        (lambda x: F.cross_entropy(x, CLASSES, ignore_index=4), (6, 5)),
        (lambda x, w: F.nll_loss(x, CLASSES.view(2, 3), w.detach(), reduction="none"), (2, 5, 3), (5,)),
        (lambda x: F.nll_loss(x, CLASSES[0], reduction="sum"), (5,)),
    ],
    "embeddings": [
        (lambda table: F.embedding(CLASSES.view(2, 3), table, padding_idx=3), (5, 4)),
        (lambda table: F.embedding(CLASSES, table, scale_grad_by_freq=True), (5, 4)),
    ],
    "attention": [
        (partial(attend, attn_mask=MASK, scale=0.4), HEADS, *[(2, 4, 6, 8)] * 2),
        (partial(attend, is_causal=True, enable_gqa=True), HEADS, *[(2, 2, 6, 8)] * 2),
        (partial(attend, attn_mask=MASK), (5, 8), (6, 8), (6, 3)),
    ],
    "resizes": [
        (partial(F.interpolate, scale_factor=2), IMAGE),
        (partial(F.interpolate, size=(5, 9), mode="bilinear"), IMAGE),
    ],
}


def evaluated(function, operands):
    """The results, and the gradients of a seeded weighting of them."""
    results = torch.utils._pytree.tree_leaves(function(operands))
    leaves = [each for group in operands for each in group]
    seeded, ends = torch.Generator().manual_seed(1), [each for each in results if each.requires_grad]
    incoming = [torch.randn(each.shape, generator=seeded).bfloat16().to(each.dtype) for each in ends]
    return results, torch.autograd.grad(ends, leaves, incoming, materialize_grads=True) if ends else ()


def family_function(name):
    return lambda operands: [case[0](*each) for case, each in zip(FAMILIES[name], operands, strict=True)]


def family_operands(name, dtype):
    return [
        [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes] for _, *shapes in FAMILIES[name]
    ]


def compiled(function, **keywords):
    return torch.compile(function, backend="inloco", fullgraph=True, **keywords)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
def test_results_and_gradients(name, left_to_eager):
    function, operands = family_function(name), family_operands(name, torch.float32)
    assert_close(evaluated(compiled(function), operands), evaluated(function, operands))
    assert not left_to_eager()


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_symbolic_sizes_in_float64(name, left_to_eager):
    function, operands = family_function(name), family_operands(name, torch.float64)
    assert_close(evaluated(compiled(function, dynamic=True), operands), evaluated(function, operands))
    assert not left_to_eager()


@pytest.mark.slow
# Rounding before a max pool makes ties, which send a gradient elsewhere.
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "convolutional blocks"])
def test_bfloat16_is_near_float64(name, left_to_eager):
    function, operands = family_function(name), family_operands(name, torch.bfloat16)
    exact = [[each.detach().double().requires_grad_() for each in group] for group in operands]
    for ours, theirs in zip(evaluated(compiled(function), operands), evaluated(function, exact), strict=True):
        for got, expected in zip(ours, theirs, strict=True):
            assert (got - expected).abs().max() <= 2**-6 * expected.abs().max()
    assert not left_to_eager()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pools", "embeddings", "attention"])
def test_checked_runs_raise_no_false_alarm(name):
    function, operands = family_function(name), family_operands(name, torch.float32)
    checked = compiled(function, options={"check_numerics": True})
    assert_close(evaluated(checked, operands), evaluated(function, operands))


def test_attention_without_gradients(left_to_eager):
    function, operands = family_function("attention"), family_operands("attention", torch.float32)
    with torch.no_grad():
        assert_close(compiled(function)(operands), function(operands))
    assert not left_to_eager()


@pytest.mark.sweep
@pytest.mark.parametrize("norm_first", [False, True])
def test_fast_paths_of_transformer_layers(norm_first, left_to_eager):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        8, 2, 12, 0, activation, batch_first=True, norm_first=norm_first
    ).eval()
    parameters = list(layer.self_attn.parameters())

    def function(x, y):
        fused = torch._native_multi_head_attention(x, y, y, 8, 2, *parameters, PADDING, True, norm_first, 1)
        return fused, layer(x, src_key_padding_mask=PADDING), layer.self_attn(x, x, x, need_weights=False)[0]

    x, y = torch.randn(2, 2, 5, 8)
    with torch.no_grad():
        assert_close(compiled(function)(x, y), function(x, y))
    assert not left_to_eager()


def test_max_pool_names_the_last_nan_and_never_padding():
    x = torch.randn(1, 2, 6, 6)
    x[0, 0, 1:3, 1:4], x[0, 1, :3] = math.nan, -math.inf
    pool = partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, return_indices=True)
    assert_close(compiled(lambda x: pool(x))(x), pool(x), equal_nan=True)


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_is_refused(index):
    for function in (lambda x, at: F.embedding(at, x), lambda x, at: F.nll_loss(x, at)):
        with pytest.raises(IndexError, match=f"{index}"):
            compiled(function)(torch.randn(5, 5), torch.tensor([0, 1, index, 2, 3]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: CLASSES.softmax(0) + x,
        lambda x: F.gelu(x.long()),
        lambda x: F.adaptive_avg_pool2d(x.long()[None], 2),
        lambda x: x.long() @ x.T,
    ],
)
def test_types_that_only_eager_checks(function):
    with pytest.raises(RuntimeError, match=r"not implemented for 'Long'|same dtype"):
        compiled(function)(torch.randn(3, 6))


def test_targets_are_not_broadcast():
    with pytest.raises(ShapeError, match="the target"):
        compiled(lambda x: F.cross_entropy(x, CLASSES.view(2, 1, 3)))(torch.randn(2, 5, 4, 3))


def test_the_gradient_of_elu_keeps_a_nan():
    x = torch.tensor([math.nan, 0, 2], requires_grad=True)
    compiled(lambda x: F.elu(x, 0.5))(x).sum().backward()
    assert_close(x.grad, torch.tensor([math.nan, 0.5, 1]), equal_nan=True)
