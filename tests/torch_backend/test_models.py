"""Published models against eager PyTorch. Set INLOCO_TEST_MODELS=1 to download and run them."""

import logging
import os
import shutil
from contextlib import closing
from logging.handlers import BufferingHandler

import pytest
import torch

from benchmarks.published.language_models import BUILDER, environment_with
from benchmarks.published.modules import MODELS
from benchmarks.worker import Worker
from tests.helpers.environment import needs_models

pytestmark = needs_models


@pytest.fixture(scope="module")
def worker():
    """A process that has transformers, and no program on its path."""
    with closing(Worker(environment_with(BUILDER) | {"PATH": os.devnull, "CXX": os.devnull})) as process:
        yield process


def step(module, function, inputs):
    """The result and the gradients, with the same dropout each time."""
    torch.manual_seed(1)
    result = function(*inputs)
    gradients = torch.autograd.grad(result, module.parameters(), torch.randn(result.shape), allow_unused=True)
    names = (name for name, _ in module.named_parameters())
    return result.detach(), {
        name: each for name, each in zip(names, gradients, strict=True) if each is not None
    }


def assert_near(got, expected, name, floor=0):
    error = (got - expected).norm() / max(expected.norm(), floor)
    assert error < 2e-4, f"{name} is off by {error:.1e} of its norm"


def compare(name, batch, size, is_training, depth, options=None):
    """With only the first `depth` layers, if that is given."""
    assert not any(map(shutil.which, ("c++", "g++", "clang++", "cc")))
    log, notes = logging.getLogger("inloco"), BufferingHandler(1 << 20)
    log.setLevel(logging.INFO)
    log.handlers = [notes]
    torch.compiler.reset()
    torch.manual_seed(0)
    module, inputs = MODELS[name].module().train(is_training), MODELS[name].inputs(batch, size)
    for layers in (each for each in module.modules() if depth and isinstance(each, torch.nn.ModuleList)):
        del layers[depth:]
    compiled = torch.compile(module, backend="inloco", fullgraph=True, options=options)
    (expected, wanted), (result, gradients) = (step(module, each, inputs) for each in (module, compiled))
    assert_near(result, expected, "the result")
    assert gradients.keys() == wanted.keys()
    # Some gradients, as of the keys' bias, are 0 but for rounding.
    floor = torch.stack([each.norm() for each in wanted.values()]).median() / 10
    for parameter, gradient in gradients.items():
        assert_near(gradient, wanted[parameter], parameter, floor)
    messages = [each.getMessage() for each in notes.buffer]
    assert any("backward graph" in each for each in messages)
    assert not (eager := [each for each in messages if "eager PyTorch" in each]), eager


@pytest.mark.parametrize(
    ("name", "batch", "size", "is_training", "depth"),
    [
        ("MiniLM", 2, 12, True, None),
        ("ResNet-18", 2, 64, True, None),
        ("ViT", 1, 224, False, 1),
        ("distilgpt2", 2, 8, False, 2),
        pytest.param("ViT", 1, 224, False, None, marks=pytest.mark.slow),
        pytest.param("MiniLM", 2, 12, False, None, marks=pytest.mark.slow),
        pytest.param("ResNet-18", 1, 224, False, None, marks=pytest.mark.slow),
        pytest.param("distilgpt2", 2, 8, True, None, marks=pytest.mark.slow),
    ],
)
def test_results_and_gradients(worker, name, batch, size, is_training, depth):
    worker.call(compare, name, batch, size, is_training, depth)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"), [("MiniLM", 12), ("distilgpt2", 8), ("ViT", 224), ("ResNet-18", 64)]
)
def test_checked_runs_raise_no_false_alarm(worker, name, size):
    worker.call(compare, name, 2, size, True, 1, {"check_numerics": True})
