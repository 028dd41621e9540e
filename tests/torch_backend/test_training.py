"""Small networks train along eager PyTorch's loss curve."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from benchmarks.published.modules import CLASSES, WORDS, SmallTransformer, small_convnet


def losses(module, backend, batches, optimiser):
    def loss_of(x, target):
        return cross_entropy(module(x), target)

    function = torch.compile(loss_of, backend=backend, fullgraph=True) if backend else loss_of
    optimiser, found = optimiser(module.parameters()), []
    torch.manual_seed(1)
    for batch in batches:
        optimiser.zero_grad()
        found.append(function(*batch))
        found[-1].backward()
        optimiser.step()
    return torch.stack(found).detach()


def assert_trains_alike(module, batches, optimiser):
    twin = copy.deepcopy(module)
    ours, expected = losses(twin, "inloco", batches, optimiser), losses(module, None, batches, optimiser)
    assert expected[-10:].mean() < expected[:10].mean() / 2
    assert_close(ours, expected, rtol=1e-3, atol=0)
    assert_close(twin.state_dict(), module.state_dict(), rtol=1e-3, atol=1e-3)


@pytest.mark.thorough
def test_a_transformer_learns_to_count(left_to_eager):
    rows = (torch.randint(WORDS, (200, 4, 1)) + torch.arange(9)) % WORDS
    batches = [(each[:, :-1].contiguous(), each[:, 1:].contiguous()) for each in rows]
    module = SmallTransformer(width=32, layers=1, longest=8)
    assert_trains_alike(module, batches, lambda weights: torch.optim.SGD(weights, 0.03, 0.9))
    assert not left_to_eager()


def test_a_convnet_learns_noisy_patterns(left_to_eager):
    patterns, classes = torch.randn(CLASSES, 3, 8, 8), torch.randint(CLASSES, (200, 8))
    batches = [(patterns[each] + torch.randn(8, 3, 8, 8) / 2, each) for each in classes]
    assert_trains_alike(small_convnet(width=8), batches, lambda weights: torch.optim.SGD(weights, 0.01, 0.9))
    assert not left_to_eager()
