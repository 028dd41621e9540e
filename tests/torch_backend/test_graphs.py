"""Forward and backward graphs, and what passes in and out of them."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import inloco as il
from tests.torch_backend.comparing import assert_alike, compiled, shares_memory, traces


def test_forward_and_backward_serve_many_sizes_with_one_trace_each(left_to_eager, caplog):
    def function(x, w):
        y = (x.view(-1, x.shape[-1]) @ w.t()).view(x.shape[0], x.shape[1], -1)
        return (y * y).sum(1) * x.shape[1]

    fast, w = compiled(function), torch.nn.Parameter(torch.randn(5, 4))
    for rows, columns in ((2, 3), (6, 7), (3, 3)):
        x = torch.randn(rows, columns, 4, requires_grad=True)
        torch._dynamo.mark_dynamic(x, (0, 1))
        results = fast(x, w), function(x, w)
        assert_alike(*results)
        assert_close(*(torch.autograd.grad(each.sum(), (x, w)) for each in results), rtol=1e-4, atol=1e-4)
    assert not left_to_eager()
    assert traces(caplog) == 2


def test_tensors_pass_with_any_strides_and_types(left_to_eager):
    def function(*tensors):
        return [each * each for each in tensors]

    tensors = [
        torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.randn(6, 9)[1:, ::2].t(),
        torch.randn(4).expand(3, 4),
        torch.randn(4).bfloat16(),
        torch.randn(4) > 0,
        torch.tensor(3),
        torch.empty(0, 3),
    ]
    results = compiled(function)(*tensors)
    assert_alike(results, function(*tensors))
    assert not left_to_eager()
    for each in (results[0], tensors[0]):
        each.resize_(1000).fill_(1)


def test_views_share_memory_as_in_eager():
    def function(x):
        y = x + 1
        return x.t(), y, y.t(), (x * 2).view(-1), x.sum(0).expand(2, 4), x + 1

    x = torch.randn(3, 4)
    results = compiled(function)(x)
    assert_alike(results, function(x))
    assert shares_memory(results[0], x)
    assert shares_memory(results[1], results[2])
    assert not shares_memory(results[1], results[5])


def test_a_saved_weight_is_not_copied_and_hooks_may_change_its_strides():
    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    fast, saved = compiled(lambda x, w: x @ w.t()), []
    fast(x, w).sum().backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, torch.Tensor.contiguous):
        loss = fast(x, w).sum()
    assert all(shares_memory(each, x) or shares_memory(each, w) for each in saved)
    loss.backward(retain_graph=True)
    loss.backward()
    # The gradient of an imaginary part's conjugate is negated only by a flag.
    torch.complex(torch.zeros(3, 5), fast(x, w)).conj().backward(torch.full((3, 5), 1j))
    assert_close(x.grad, 2 * w.detach().sum(0).expand(3, 4))


def test_inputs_are_mutated_in_place(left_to_eager):
    def function(a, b):
        old = a * 1
        a.add_(b.t())
        b.mul_(old)
        return old, a

    fast = compiled(function)
    ours = torch.randn(4, 4), torch.randn(4, 8)[:, ::2]
    theirs = [each.clone() for each in ours]
    for _ in range(2):
        versions = [each._version for each in ours]
        results = fast(*ours)
        assert_close((results, ours), (function(*theirs), theirs))
        assert results[1] is ours[0]
        assert all(each._version > old for each, old in zip(ours, versions, strict=True))
    assert not left_to_eager()


def test_a_view_of_a_mutated_input_has_the_inputs_strides_and_offset():
    def function(a):
        a[0].add_(1)
        return a[1:], a.t()[1]

    ours, theirs = (torch.arange(60.0).view(5, 12)[1:, ::2] for _ in range(2))
    assert_alike((compiled(function, dynamic=True)(ours), ours), (function(theirs), theirs))


@pytest.mark.parametrize("starts", [(4, 2, 1, 5), (2, 1, 4)])
def test_any_call_may_overlap_what_it_writes(starts, left_to_eager, caplog):
    def function(a, b):
        a.add_(b * 2)
        return b + 1

    fast = compiled(function)
    for start in starts:
        ours, theirs = torch.arange(9.0), torch.arange(9.0)
        assert_close(fast(ours[:4], ours[start:][:4]), function(theirs[:4], theirs[start:][:4]))
        assert_close(ours, theirs)
    assert traces(caplog) == (starts[0] == 4)
    with pytest.raises(Exception, match="cannot be checked: it writes an input that may overlap"):
        compiled(function, check_numerics=True)(ours[:4], ours[1:5])


def test_tensors_over_one_numpy_array_may_overlap():
    def function(a, b):
        a.add_(1)
        return b * 2

    fast = compiled(function)
    for start in (4, 1):
        ours, theirs = (torch.arange(9.0).numpy() for _ in range(2))
        pairs = [map(torch.from_numpy, (each[:4], each[start:][:4])) for each in (ours, theirs)]
        assert_close(fast(*pairs[0]), function(*pairs[1]))


@pytest.mark.parametrize(("factor", "is_compiled"), [(1.1, False), (2.1, False), (2, True)])
def test_a_factor_that_gives_a_whole_size_resamples_as_in_eager(factor, is_compiled, left_to_eager):
    def function(x):
        return torch.nn.functional.interpolate(x, scale_factor=factor)

    x = torch.randn(2, 2, 5, 8)
    assert_close(compiled(function)(x), function(x))
    assert bool(left_to_eager()) != is_compiled


def test_gradients_use_what_a_written_input_held_before():
    def function(x, state):
        y = (x * (state + 1)).sin() * state.t().clone() * state.max(0).values
        state.add_(5)
        return y * state

    x, state = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4)
    results = compiled(function)(x, state.clone()), function(x, state)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in results))


def test_inputs_that_are_only_read_may_overlap(left_to_eager):
    x = torch.randn(3, 5)
    ours = x[:, 1:], x[:, :-1].detach(), x.view(torch.int32)[:, 1:], torch.zeros(3, 4)
    compiled(lambda a, b, c, out: out.copy_(a - b + (c < 0)))(*ours)
    assert_close(ours[3], x.diff() + (x[:, 1:] < 0))
    assert not left_to_eager()


def test_as_strided_sees_around_a_written_input():
    def function(x):
        x[0] = 7
        return x.as_strided((3,), (1,), 1) * 2

    assert compiled(function)(torch.arange(6.0)[2:]).tolist() == [2, 14, 6]


def test_numbers_pass_in_and_out():
    def function(x, count, scale):
        return x * scale + count + torch.tensor([1.0, 2.0]), x.shape[0] * count, x.shape[0] / 2

    fast = compiled(function, dynamic=True)
    for rows, count, scale in ((3, 5, 0.5), (4, -2, 1.5), (5, 0, -3.0), (6, 2**40, 2.0)):
        x = torch.randn(rows, 2)
        assert_alike(fast(x, count, scale), function(x, count, scale))


@pytest.mark.sweep
@pytest.mark.parametrize("case", ["autocast", "inference mode", "graph break", "checkpoint"])
def test_modes_of_running(case):
    def block(x, w):
        return torch.nn.functional.dropout((x @ w).relu(), 0.5)

    def function(x, w):
        y = checkpoint(block, x, w, use_reentrant=False) if case == "checkpoint" else block(x, w)
        if case == "graph break":
            torch._dynamo.graph_break()
        return y * y

    def outcome(function):
        torch.manual_seed(1)
        with (
            torch.autocast("cpu", enabled=case == "autocast"),
            torch.inference_mode(case == "inference mode"),
        ):
            result = function(x, w)
        return result, result.is_inference() or torch.autograd.grad(result.sum(), w)

    x, w = torch.randint(3, (3, 4)).float(), torch.randint(-2, 3, (4, 4)).float().requires_grad_()
    assert_close(outcome(compiled(function)), outcome(function))


def test_a_compiled_optimiser_step():
    ours = torch.nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    optimisers = [torch.optim.Adam(each.parameters(), 0.1) for each in (ours, theirs)]
    steps = compiled(lambda: optimisers[0].step()), optimisers[1].step
    for x in torch.randn(3, 4, 3):
        for model, step in zip((ours, theirs), steps, strict=True):
            model.zero_grad()
            model(x).square().sum().backward()
            step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_several_threads_call_at_once():
    def function(x):
        return (x @ x).relu() @ x

    fast, tensors = compiled(function), torch.randint(-2, 3, (16, 128, 128)).float()
    fast(tensors[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fast, tensors)), list(map(function, tensors)))


def test_a_tensor_without_memory_is_refused():
    fast, x = compiled(lambda x: x + 1), torch.ones(4)
    fast(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(il.ArgumentError, match="has no memory"):
        fast(x)
