"""Who is blamed for a NaN or Inf under `torch.compile`, and what raises no alarm."""

import copy
import inspect
import math
import pickle
import random
import runpy
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import inloco as il
from tests.torch_backend.comparing import compiled

HERE = Path(__file__).name
LOWEST = torch.finfo(torch.float32).min


def checked(function, check=True, **options):
    return compiled(function, check_numerics=check, **options)


def failure(function, *arguments):
    with pytest.raises(il.NumericsError) as caught:
        function(*arguments)
    return caught.value


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    number = next(number for number, line in enumerate(lines, first) if text in line)
    return f"{Path(inspect.getfile(function)).name}:{number}"


def spoilt(tensor, index, value):
    tensor = tensor.detach().clone()
    tensor[index] = value
    return tensor


class Block(nn.Module):
    """Its buffers let a test place a fault without compiling again."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        for name in ("gain", "slope", "shift", "divisor"):
            self.register_buffer(name, torch.ones(2, 3, 4))

    def forward(self, x):
        x = self.linear(x).sigmoid()
        x = torch.exp(x * self.gain)
        x = torch.sqrt(x * self.slope + self.shift)
        return x / self.divisor


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x).tanh()


class Oracle(TorchDispatchMode):
    """Notes the first operator of eager PyTorch whose result is not finite."""

    def __init__(self, network):
        super().__init__()
        self.paths, self.sites, self.blame = {each: name for name, each in network.named_modules()}, {}, None

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result, node = function(*arguments, **keywords or {}), torch._C._current_autograd_node()
        if node is None:
            frames = traceback.walk_stack(inspect.currentframe())
            frame = next(each for each, _ in frames if each.f_code.co_name == "forward")
            site = (
                function.__name__.split(".")[0],
                f"{HERE}:{frame.f_lineno}",
                self.paths.get(frame.f_locals["self"]),
            )
            self.sites.setdefault(torch.autograd._get_sequence_nr() - 1, site)
        if self.blame is None and not result.isfinite().all():
            index = tuple((~result.isfinite()).nonzero()[0].tolist())
            site = self.sites[node._sequence_nr()] if node else site
            self.blame = (*site, node is not None, index, "nan" if result[index].isnan() else "inf")
        return result


FAULTS = [{"gain": 1e9}, {"shift": -9}, {"divisor": 0}, {"slope": 0, "shift": 0}]


def test_random_faults_are_blamed_as_in_eager_pytorch():
    network, x, draws, seen = Network(), torch.randn(2, 3, 4), random.Random(0), set()
    fast, sound, incoming = checked(network), copy.deepcopy(network.state_dict()), torch.ones(2, 3, 4)
    for _ in range(120):
        network.load_state_dict(sound)
        for _ in range(draws.randint(1, 3)):
            block, index = draws.choice(network.blocks), tuple(map(draws.randrange, x.shape))
            for name, value in draws.choice(FAULTS).items():
                getattr(block, name)[index] = value
        with Oracle(network) as oracle:
            torch.autograd.grad(network(x), list(network.parameters()), incoming)
        error = failure(lambda: fast(x).backward(incoming))
        assert (
            error.operator,
            error.origin,
            error.module,
            error.is_gradient,
            error.index,
            error.kind,
        ) == oracle.blame
        seen.add((error.operator, error.module, error.is_gradient))
    assert len(seen) == 8

    network.load_state_dict(sound)
    error = failure(fast, spoilt(x, (1, 2, 0), math.nan))
    assert (str(error), error.operator, error.origin) == (
        "input 'x' holds NaN at index (1, 2, 0)",
        "input",
        "x",
    )
    assert str(failure(fast, spoilt(x, (0, 1, 0), math.inf))) == "input 'x' holds +Inf at index (0, 1, 0)"
    error = failure(fast(x).backward, spoilt(incoming, (0, 1, 3), -math.inf))
    assert str(error) == "the incoming gradient of result 0 holds -Inf at index (0, 1, 3)"
    for name, index, role in [
        ("blocks.1.linear.weight", (2, 1), "parameter"),
        ("blocks.0.linear.bias", (3,), "parameter"),
        ("blocks.1.gain", (1, 0, 2), "buffer"),
    ]:
        network.load_state_dict(sound | {name: spoilt(sound[name], index, math.nan)})
        assert str(failure(fast, x)) == f"{role} {name!r} holds NaN at index {index}"

    network.load_state_dict(sound | {"blocks.0.linear.weight": torch.full((4, 4), 1e30)})
    error = failure(fast, spoilt(x, (1, 2, 0), 1e30))
    line = line_of(Block.forward, "self.linear")
    assert str(error) == f"linear at {line} in blocks.0.linear made +Inf at index (1, 2, 0)"
    assert error.__context__ is None
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_steps_inside_an_operator_raise_no_alarm():
    def function(x):
        certain = functional.binary_cross_entropy(x.clamp(0, 1), (x > 0).float())
        return certain + x.norm(dim=1).sum() + functional.softplus(x).sum() + x.prod(1).sum() + x.std(1).sum()

    x = torch.tensor([[0.0, 0, 0], [1, 200, -3]], requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x), x) for each in (checked(function), function)))


def test_operands_and_only_nan():
    def function(x):
        return torch.log(x - 1) * 0

    x = torch.tensor([2.0, 1])
    error = failure(checked(function), x)
    assert str(error) == f"log at {line_of(function, 'log')} made -Inf at index (1,) from 0"
    error = failure(checked(function, "nan", dynamic=True), x)
    assert (error.operator, error.index, error.operands) == ("mul", (1,), (-math.inf, 0))


def test_eager_operators_are_checked_in_program_order(left_to_eager):
    def function(x, y, z):
        first = torch.sqrt(x)
        second = torch.digamma(y)
        third = torch.log(second + 9)
        return first + third + torch.sqrt(z)

    fast, good, bad = checked(function), torch.ones(3), torch.tensor([1.0, -2, 1])
    assert_close(fast(good, good, good), function(good, good, good))
    assert left_to_eager() == ["aten.digamma.default"]
    assert failure(fast, bad, bad.clone(), good).origin == line_of(function, "first =")
    error = failure(fast, good, bad, bad.clone())
    assert str(error) == f"digamma at {line_of(function, 'second =')} made NaN at index (1,) from -2"
    assert failure(fast, good, good / 20, bad).operator == "log"
    assert failure(fast, good, good * math.nan, bad).origin == "y"


class Broken(nn.Module):
    def forward(self, x):
        x = torch.log(x).masked_fill(x > 5, -math.inf)
        torch._dynamo.graph_break()
        return torch.sqrt(x.exp() - 1)


def test_across_graph_breaks():
    fast = checked(nn.Sequential(nn.Identity(), nn.Sequential(Broken())))
    error = failure(fast, torch.tensor([2.0, -1]))
    assert (error.operator, error.module) == ("log", "1.0")
    error = failure(fast, torch.tensor([2.0, 6]))
    assert (error.operator, error.module, error.operands) == ("sqrt", "1.0", (-1,))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("future", torch.full((4, 4), -math.inf).triu(1))

    def forward(self, x, mask):
        scores, hidden = x @ x.mT, torch.ones(4, 4, dtype=torch.bool).triu(1)
        lowest = hidden * LOWEST
        masked = [
            scores + mask,
            scores.masked_fill(hidden, -math.inf),
            scores + torch.full((4, 4), -math.inf).triu(1),
            scores + self.future,
            scores + (lowest + lowest.flip(0).triu(1)),
        ]
        total = torch.stack(masked).softmax(-1).sum(0) @ x + masked[1].log_softmax(-1)[..., :1]
        for keywords in ({"attn_mask": mask}, {"is_causal": True}):
            total = total + functional.scaled_dot_product_attention(x, x, x, **keywords)
        return total * total


def test_masks_raise_no_alarm_and_hide_no_fault():
    module, x = Masked(), torch.randn(1, 2, 4, 4, requires_grad=True)
    fast = checked(module)
    # The mask holds no Inf at first.
    for mask in (torch.zeros(4, 4), module.future.clone()):
        results = [each(x, mask) for each in (fast, module)]
        assert_close(*((each, torch.autograd.grad(each.sum(), x)) for each in results), atol=1e-3, rtol=1e-4)
    error = failure(fast, x, spoilt(mask, 2, -math.inf))
    assert (error.operator, error.index, error.kind) == ("softmax", (0, 0, 0, 2, 0), "nan")
    error = failure(fast, spoilt(x, (0, 1, 2, 0), 1e30).requires_grad_(), mask)
    assert (error.operator, error.index, error.kind) == ("matmul", (0, 1, 2, 2), "inf")


class Gaps(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(2, 2))

    def forward(self, x, gaps, large):
        logarithms = torch.where(x > 0, torch.log(x), 0)
        return logarithms + gaps.nan_to_num() + self.inner(large).tanh() + torch.sqrt(x + 5)


@torch.no_grad()
def test_exemptions():
    module, x, gaps, large = Gaps(), torch.tensor([1.0, -1]), torch.tensor([math.nan, 1]), torch.ones(1, 2)
    module.inner[0].weight.fill_(3e38)
    fast = checked(module, unchecked=["log", "gaps", "inner"])
    assert_close(fast(x, gaps, large), module(x, gaps, large))
    assert failure(fast, x * 9, gaps, large).operator == "sqrt"


def test_a_failed_call_leaves_buffers_as_they_were():
    module, x = nn.Sequential(nn.BatchNorm1d(3)), torch.randn(4, 3)
    fast = checked(module)
    fast(x)
    before = copy.deepcopy(module.state_dict())
    error = failure(fast, x * 1e30)
    assert (error.operator, error.module, error.origin.split(":")[0]) == ("batch_norm", "0", HERE)
    assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [pytest.param("transformer", marks=pytest.mark.slow), "convolutions"])
def test_checks_change_no_bits(kind):
    if kind == "transformer":
        module = nn.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu", batch_first=True)
        padding = torch.tensor([[False] * 4, [False] * 3 + [True]])
        inputs = torch.randn(2, 4, 8), torch.ones(4, 4, dtype=torch.bool).triu(1), padding
    else:
        module = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        inputs = (torch.randn(2, 2, 6, 6),)

    def step(function):
        torch.manual_seed(1)
        result = function(*inputs)
        return result, torch.autograd.grad(result, list(module.parameters()), torch.randn(result.shape))

    assert_close(step(checked(module)), step(compiled(module)), rtol=0, atol=0)


def test_the_example(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "nan_gradient.py"))
    example["main"]()
    root, square = (line_of(example["Distances"].forward, each) for each in (".sqrt", ".square"))
    assert capsys.readouterr().out.splitlines()[2::2] == [
        f"the gradient of sqrt at {root} in distances made +Inf at index (5, 0) from 0.015625, 0",
        f"the gradient of square at {square} in distances made NaN at index (5, 0, 0) from inf, 0",
    ]
