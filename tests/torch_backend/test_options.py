"""The backend's options, its threads, and what it needs of the machine."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
from torch.testing import assert_close

import inloco as il
from inloco._torch.backend import compile_graph
from inloco._torch.parts import CompiledPart
from tests.torch_backend.comparing import compiled, traces


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(40, 40))
        self.register_buffer("offset", torch.randn(40))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x @ self.weight.t() + self.offset


@pytest.fixture
def cache_contents(tmp_path, monkeypatch):
    """Reads a cache of the test's own, since the shared one may hold whole models."""
    monkeypatch.setenv("INLOCO_CACHE_DIR", str(tmp_path))
    return lambda: b"".join(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())


def assert_right(fast, layer):
    x = torch.randn(3, 40)
    assert_close(fast(x), x @ layer.weight.t() + layer.offset)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"frozen": True}}, "no option 'frozen'; the options are threads, .*, freeze"),
        ({"options": {"freeze": 1}}, "freeze must be True or False"),
        ({"options": {"threads": 0}}, "threads must be"),
        ({"options": ["freeze"]}, "options must be a dict"),
        ({"mode": "max-autotune"}, "no modes"),
    ],
)
def test_bad_options_are_refused(keywords, message):
    with pytest.raises(il.ArgumentError, match=message):
        compile_graph(None, [], **keywords)


def test_freeze_is_refused_for_training():
    with pytest.raises(Exception, match="freeze is for inference"):
        compiled(Layer(), freeze=True)(torch.randn(3, 40))


@torch.no_grad()
def test_weights_are_read_live():
    layer = Layer()
    fast = compiled(layer)
    assert_right(fast, layer)
    layer.weight.data.mul_(2)
    assert_right(fast, layer)
    layer.weight.data = torch.randn(40, 40)
    assert_right(fast, layer)


@torch.no_grad()
def test_frozen_weights_are_each_instances_own(left_to_eager, caplog, cache_contents):
    layers = [Layer(), Layer()]
    fast = [compiled(each, freeze=True) for each in layers]
    for number in (0, 1, 0, 1):
        assert_right(fast[number], layers[number])
    assert traces(caplog) == 2
    assert layers[0].calls == 2

    x = torch.randn(3, 40)
    before = fast[0](x)
    layers[0].weight.data.mul_(2)
    layers[0].offset.data.mul_(2)
    assert_close(fast[0](x), before)
    for _ in range(4):
        layers[0].offset += 1
        assert_right(fast[0], layers[0])
    assert traces(caplog) == 4

    stored = cache_contents()
    assert not any(each.numpy().tobytes() in stored for each in layers[1].weight.double().float().view(-1, 2))
    assert not any(each.numpy().tobytes() in stored for each in layers[1].weight.t().reshape(-1, 2))


@torch.inference_mode()
def test_a_frozen_module_may_replace_its_state(left_to_eager, caplog, cache_contents):
    class Cell(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor(1234.567))
            self.register_buffer("total", torch.zeros(4))
            self.last = torch.zeros(4)

        def forward(self, x):
            self.total, self.last = self.total + self.last * self.gain, x + 1
            return self.total

    with torch.inference_mode(False):
        ours, theirs = Cell(), Cell()
    fast = compiled(ours, freeze=True)
    for x in torch.rand(6, 4):
        assert_close(fast(x), theirs(x))
    assert traces(caplog) <= 4
    assert ours.gain.detach().numpy().tobytes() not in cache_contents()


@torch.no_grad()
def test_frozen_weights_go_with_their_module(monkeypatch):
    parts, original = weakref.WeakSet(), CompiledPart.__call__
    monkeypatch.setattr(
        CompiledPart, "__call__", lambda part, values: parts.add(part) or original(part, values)
    )
    layers = [Layer(), Layer()]
    for number in range(2):
        assert_right(compiled(layers[number], freeze=True), layers[number])
    assert len(parts) == 2
    layers.pop()
    gc.collect()
    assert len(parts) == 1


@torch.no_grad()
def test_kernels_on_a_device(device):
    layer = Layer()
    assert_right(compiled(layer, device=device), layer)
    assert layer.calls == 1


WITHOUT_A_COMPILER = """
import os, sys, torch

torch.set_num_threads(3)
x = torch.randint(-2, 3, (256, 256)).float().requires_grad_()
function = lambda x: (x @ x).sum()
expected = torch.autograd.grad(function(x), x)
assert "inloco" not in sys.modules
torch.testing.assert_close(torch.autograd.grad(torch.compile(function, backend="inloco")(x), x), expected)

from inloco._runtime import native

if sys.platform == "linux":
    # As pool.ll lays out a host: the threads that it has started, and those of its last launch.
    own, borrowing = (each.run.__self__ for each in native._loaded.values())
    assert own[1, 1] == borrowing[1, 1] == 0
    assert borrowing[3, 4] == 3
"""


@pytest.mark.skipif(not os.environ.get("INLOCO_TEST_INSTALL"), reason="set INLOCO_TEST_INSTALL=1")
def test_it_needs_no_import_no_compiler_and_no_threads_of_its_own(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    environment |= {"PATH": str(tmp_path), "CC": "none", "CXX": "none"}
    subprocess.run([sys.executable, "-c", WITHOUT_A_COMPILER], env=environment, check=True)


def test_jit_sends_pytorch_code_to_torch_compile():
    with pytest.raises(il.DTypeError, match=r"use torch\.compile"):
        il.jit(Layer())
    with pytest.raises(TypeError, match=r"use torch\.compile"):
        il.jit(lambda x: torch.sin(x))(torch.ones(2))
