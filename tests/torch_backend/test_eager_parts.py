"""What eager PyTorch runs between our parts, and random draws."""

import pytest
import torch
from torch.nn.functional import dropout
from torch.testing import assert_close

import inloco as il
from inloco._torch.aten import CONVERTERS
from tests.torch_backend.comparing import assert_alike, compiled, traces


@torch.library.custom_op("inloco_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


def test_independent_operators_share_a_cut_and_are_logged_once(left_to_eager, caplog):
    def function(x, y):
        first = doubled(x + 1) * doubled(x.t())
        second = doubled((y + 1).t()) + x
        x.add_(1)
        return first + second

    x, y = torch.randn(2, 3, 3).unbind()
    ours, theirs = x.clone(), x.clone()
    assert_close((compiled(function)(ours, y.clone()), ours), (function(theirs, y), theirs))
    assert left_to_eager() == ["inloco_tests.doubled.default"]
    assert traces(caplog) == 2


def test_a_converter_may_decline_a_node(monkeypatch, left_to_eager, caplog):
    def decline(x):
        raise il.UnsupportedError("not today")

    def function(x, y):
        view = x.t()
        y.add_(1)
        return doubled((view + 1).relu() * view) + view, view

    monkeypatch.setitem(CONVERTERS, "relu", decline)
    fast, x, count = compiled(function), torch.randn(3, 4), torch.zeros(())
    for _ in range(2):
        assert_alike(fast(x, count), function(x, torch.zeros(())))
    assert count == 2
    assert "aten.relu.default" in left_to_eager()
    assert "not today" in caplog.text


def test_a_declined_node_may_take_a_computed_size(monkeypatch):
    def decline(x, y):
        raise il.UnsupportedError("not today")

    def function(x):
        return (x + 1) * (x.shape[0] * x.shape[1] + 1) + 2

    monkeypatch.setitem(CONVERTERS, "mul", decline)
    fast = compiled(function, dynamic=True)
    for x in (torch.randn(3, 4), torch.randn(5, 2)):
        assert_close(fast(x), function(x))


def test_sizes_and_numbers_from_data():
    def function(x):
        picked = (x + 1).nonzero()
        return (picked * 2).sum(0) * picked.shape[0], x * (x + x).sum().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        fast = torch.compile(function, backend="inloco", fullgraph=True)
        for values in ([-1.0, 2.0, 3.0], [-1.0, -1.0, -1.0], [-1.0, -1.0, 1.0]):
            assert_close(fast(torch.tensor(values)), function(torch.tensor(values)))


def test_other_types_and_devices_stay_with_eager(left_to_eager, caplog):
    x = torch.randn(3, dtype=torch.complex64)
    assert_close(compiled(lambda x: (x * x).conj().imag + 1)(x), (x * x).conj().imag + 1)
    assert "torch.complex64 is not supported" in caplog.text
    assert compiled(lambda x: x + 1)(torch.empty(3, device="meta")).is_meta
    assert "tensors on meta are not supported" in caplog.text


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_draws_are_eagers_and_cut_nothing(dynamic, left_to_eager, caplog):
    def function(x):
        y = dropout((x + 1).t(), 0.3) + dropout(x.t(), 1.0)
        y = y + torch.randn_like(y) * torch.rand(y.shape[1])
        return dropout(y * y, 0.5) + torch.bernoulli(y, 0.5)

    fast, x, outcomes = compiled(function, dynamic), torch.randn(6, 7), []
    for each in (fast, function):
        torch.manual_seed(1)
        outcomes.append([each(x), each(x), torch.rand(1)])
    assert_close(*outcomes)
    assert not left_to_eager()
    assert traces(caplog) == 1


def test_draws_in_place_follow_the_strides():
    def function(x):
        in_place = (x + 1).t().bernoulli_(0.5), (x + 2)[:, ::2].normal_(), dropout((x + 3).t(), inplace=True)
        return *in_place, torch.bernoulli(x.t(), 0.5)

    x, outcomes = torch.randn(6, 8), []
    for each in (compiled(function), function):
        torch.manual_seed(1)
        outcomes.append(each(x))
    assert_alike(*outcomes)


def test_training_makes_each_draw_once_even_an_unused_one():
    def function(x):
        dropout(x, 0.5)
        torch.rand(3)
        return dropout(x, 0.5) * torch.rand(8) * (torch.randn_like(x) - torch.randn_like(x))

    x, outcomes = torch.randn(8, requires_grad=True), []
    for each in (compiled(function), function):
        torch.manual_seed(1)
        result = each(x)
        outcomes.append([result, torch.rand(1), torch.autograd.grad(result.sum(), x), torch.rand(1)])
    assert_close(*outcomes)
