"""What PyTorch's OpInfo samples leave out: edge values, the rounding of numbers, and bad operands."""

import copy
import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import inloco as il
from tests.torch_backend.comparing import compiled

EDGES = [0.0, -0.0, 0.5, -1.0, 1.0, 2.5, -3.0, 100.0, -100.0, math.inf, -math.inf, math.nan]


def test_edge_values(left_to_eager):
    def function(x, y):
        return {
            **{name: getattr(torch, name)(x) for name in ("sign", "rsqrt", "relu", "round", "signbit")},
            **{name: getattr(functional, name)(x) for name in ("silu", "softplus", "elu", "leaky_relu")},
            **{exponent: x**exponent for exponent in (0, 0.5, -0.5, -2, 3)},
            **{mode: torch.div(x, y, rounding_mode=mode) for mode in ("floor", "trunc")},
            **{name: getattr(torch, name)(x, y) for name in ("remainder", "xlogy", "clamp_min", "logaddexp")},
            "sign of a remainder": torch.signbit(torch.nan_to_num(x % y)),
            "max": torch.maximum(x, y).max(1),
            "cummax": (x * y).cummax(1),
            "sort": (x + y).sort(dim=1, descending=True, stable=True),
            "logsumexp": torch.minimum(x, y)[:, :-1].logsumexp(1),
        }

    operands = torch.tensor(EDGES)[:, None], torch.tensor(EDGES)
    assert_close(compiled(function)(*operands), function(*operands), equal_nan=True)
    assert not left_to_eager()


def test_gradients_of_clipping_activations_at_edge_values(left_to_eager):
    def function(x):
        return functional.hardswish(x[0]) + functional.relu6(x[1]) + functional.hardshrink(x[2])

    # Whole vectors: before 2.16, eager PyTorch's loops over a last few elements treat a NaN otherwise.
    x = torch.tensor([*EDGES, 3.0, 6.0, -0.5, 0.2] * 4).repeat(3, 1).requires_grad_()
    results = compiled(function)(x), function(x)
    assert_close(*([each, torch.autograd.grad(each.sum(), x)] for each in results), equal_nan=True)
    assert not left_to_eager()


@pytest.mark.parametrize(
    ("size", "corners", "layout"),
    [
        ((4, 7), False, torch.contiguous_format),
        pytest.param((4, 5), False, torch.contiguous_format, marks=pytest.mark.sweep),
        pytest.param((7, 3), True, torch.channels_last, marks=pytest.mark.sweep),
    ],
)
def test_a_linear_resize_spreads_nan_and_inf_as_in_eager(size, corners, layout, left_to_eager):
    def function(x):
        return functional.interpolate(x, size, mode="bilinear", align_corners=corners)

    x = torch.randn(1, 2, 4, 5).contiguous(memory_format=layout)
    x[0, 0, 2, 2], x[0, 1, 1, 1] = math.nan, -math.inf
    assert_close(compiled(function)(x), function(x), equal_nan=True, check_stride=True)
    assert not left_to_eager()


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_bicubic_resize_to_the_same_size_copies_the_gradient(dynamic):
    def function(x):
        return functional.interpolate(x, (6, 5), mode="bicubic")

    x = torch.randn(1, 2, 6, 5).contiguous(memory_format=torch.channels_last)
    incoming = torch.randn(x.shape)
    x[0, 0, 2, 2], incoming[0, 1, 1, 1] = math.inf, math.nan
    ours, theirs = compiled(function, dynamic)(x.requires_grad_()), function(x)
    assert_close(ours, theirs, equal_nan=True, check_stride=True)
    assert_close(*(torch.autograd.grad(each, x, incoming) for each in (ours, theirs)), equal_nan=True)


def test_bytes_are_resized_in_fixed_point():
    def function(x):
        return functional.interpolate(x, (7, 9), mode="bilinear")

    x = torch.randint(256, (1, 3, 4, 5), dtype=torch.uint8)
    assert_close(compiled(function)(x), function(x))


def test_integer_ranges_truncate_their_ends_first():
    def function(x):
        return torch.linspace(0.9, 5.9, 4, dtype=x.dtype), torch.logspace(0.5, 3.5, 4, dtype=x.dtype), x.t()

    x = torch.arange(4)
    assert_close(compiled(function)(x), function(x))


def test_a_boolean_power_of_booleans_is_boolean():
    flags = torch.tensor([True, False])
    assert_close(compiled(lambda x: ~(x**True))(flags), ~flags)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_an_alpha_of_zero_hides_a_nan_in_the_matrices(dynamic):
    def function(addend, matrix):
        return torch.addmm(addend, matrix, matrix, beta=2, alpha=len(addend) - 3)

    result = compiled(function, dynamic)(torch.ones(3), torch.full((3, 3), math.nan))
    assert_close(result, torch.full((3, 3), 2.0))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_short_floats_round_where_eager_does(dtype):
    def function(x, y, single):
        return [
            *(x + 0.1, x - single, 0.1 - x, x * 0.1, x * single, single * x, x / 0.3, x / single),
            *(
                x * y + x,
                (x + y) * y,
                x == 0.1,
                x > single,
                x % 0.3,
                x // 0.03,
                x.div(y, rounding_mode="trunc"),
            ),
            *(x.clamp(-0.1, 0.1), x.masked_fill(y > 0, 0.1), x.abs() ** 1.3, x.cumsum(0)),
        ]

    # Eager PyTorch's loops over a last few elements round otherwise than its vectors.
    x, y = torch.randn(2, 256).to(dtype)
    x[0] = 0.1
    operands = x, y, torch.tensor(0.1)
    results = compiled(function)(*operands)
    assert [
        at for at, pair in enumerate(zip(results, function(*operands), strict=True)) if not torch.equal(*pair)
    ] == []


def test_integers_wrap_and_promote_as_in_eager(left_to_eager):
    def function(small, large, flags):
        return [
            *(small + 300, small - 1, small * -3, small == 300, small < -1, small / 7, small + 0.5),
            *(small + large[0], large // -3, large % -3, large.fmod(3), large.div(-3, rounding_mode="trunc")),
            *(large > 2.0**24, 2**small, large**large, small << 9, large >> 1, small.sum(), small.any()),
            *(flags + flags, flags.add(flags, alpha=False), flags * 2, (large * 1.5).to(torch.uint8)),
        ]

    operands = (
        torch.tensor([0, 44, 255]).byte(),
        torch.tensor([-7, 8, 2**24 + 1]),
        torch.tensor([1, 0, 1]).bool(),
    )
    assert_close(compiled(function)(*operands), function(*operands), rtol=0, atol=0)
    assert not left_to_eager()


def test_an_integer_divided_by_zero_raises():
    divide, x = compiled(lambda x, y: x // y), torch.tensor([7, -7])
    assert divide(x, torch.tensor([2, 2])).tolist() == [3, -4]
    with pytest.raises(il.ArgumentError, match="divided by zero"):
        divide(x, torch.tensor([2, 0]))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x[at],
        lambda x, at: x.index_put((at,), x[:2]),
        lambda x, at: x.index_put((at,), x[:2], accumulate=True),
        lambda x, at: x.index_select(0, at),
        lambda x, at: x.gather(0, at),
        lambda x, at: x.scatter(0, at, 2.0),
        lambda x, at: x.scatter_add(0, at, x),
        lambda x, at: x.index_add(0, at, x[:2]),
        lambda x, at: x.index_copy(0, at, x[:2]),
        lambda x, at: x.index_fill(0, at, 2.0),
    ],
)
def test_positions_fail_where_they_do_in_eager(function):
    x, fast = torch.randn(4), compiled(function)
    for position in (3, -1, -4, -5, 4, -(2**63), 2**63 - 1):
        at = torch.tensor([1, position])
        try:
            expected = function(x, at)
        except (IndexError, RuntimeError):
            with pytest.raises(il.BoundsError):
                fast(x, at)
        else:
            assert_close(fast(x, at), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x.index_put((at[:1] > 0,), x[0]),
        lambda x, at: x.index_put((at, at), x[0]),
        lambda x, at: x.index_add(0, at, x[:1]),
        lambda x, at: x.index_reduce(1, at, x[:2], "amax"),
        lambda x, at: x.put(at, x[:1]),
        lambda x, at: x.index_select(0, at[None]),
        lambda x, at: x.index_fill(0, at[None], 2.0),
        lambda x, at: x.slice_scatter(x[:1], 0, 0, 2),
    ],
)
def test_shapes_that_only_eager_checks(function):
    operands = torch.randn(4), torch.tensor([1, 0])
    for each in (function, compiled(function)):
        with pytest.raises((IndexError, RuntimeError, il.ShapeError)):
            each(*operands)


def test_a_fill_that_overflows_is_refused():
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(lambda x: x.masked_fill(x > 0, -1e9))(torch.ones(2, dtype=torch.float16))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
        (torch.optim.AdamW, {"amsgrad": True}),
    ],
)
def test_optimisers_on_lists_of_tensors(kind, options, left_to_eager):
    def step(optimiser):
        torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], 0.5, foreach=True)
        optimiser.step()

    model = torch.nn.Linear(3, 2)
    models = model, copy.deepcopy(model)
    for each, function in zip(models, (step, compiled(step)), strict=True):
        optimiser = kind(each.parameters(), lr=0.1, foreach=True, **options)
        for _ in range(3):
            each(torch.ones(3)).square().sum().backward()
            function(optimiser)
    assert_close(*(each.state_dict() for each in models))
    assert not left_to_eager()
