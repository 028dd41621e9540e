import logging

import pytest


def pytest_pycollect_makemodule():
    pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_dynamo(monkeypatch):
    """Dynamo remembers each function's sizes, and gives up on one that it has compiled too often."""
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
    # To log how long its guards take, each compilation would first flush the processor's caches.
    monkeypatch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0, raising=False)
    # pytest gives a handler to each log that does not propagate, and this one would then print every graph.
    trace = logging.getLogger("torch.__trace")
    trace.propagate, trace.handlers = True, []


@pytest.fixture
def left_to_eager(caplog):
    """Gives the names of the operators that the log has said run in eager PyTorch, in this test."""
    from inloco._torch import eager

    eager._announced.clear()
    caplog.set_level("INFO", "inloco")
    return lambda: [each.split()[0] for each in caplog.messages if "runs in eager PyTorch" in each]
