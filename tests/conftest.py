import os
import tempfile

import pytest

from inloco._llvm.target import runnable_targets


def pytest_configure(config):
    # One folder for the run and its workers, so the user's own cache is neither read nor filled.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="inloco-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["INLOCO_CACHE_DIR"] = folder.name


@pytest.fixture(params=runnable_targets())
def target(request, monkeypatch):
    """Runs a test once for each instruction set that this processor has."""
    monkeypatch.setenv("INLOCO_TARGET", request.param)
    return request.param
