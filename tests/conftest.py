import compileall
import gc
import os
import tempfile

import pytest

import inloco
from inloco._base.target import runnable_targets
from inloco._llvm import codegen
from inloco._operators.definition import definition_of

pytest.register_assert_rewrite("tests.helpers")
pytest_plugins = ["tests.helpers.devices", "tests.helpers.sweeps"]

# ONNX Runtime would otherwise keep records of its use in the user's cache folder, to send them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Idle threads of PyTorch and OpenBLAS would spin on the cores of the other workers, which inherit these.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
codegen.verifies = True


def pytest_configure(config):
    # One folder for the run and its workers, so the user's own cache is neither read nor filled.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="inloco-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["INLOCO_CACHE_DIR"] = folder.name
        # Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile all the source again.
        compileall.compile_dir(os.path.dirname(inloco.__file__), quiet=2)


def pytest_collection_finish():
    # A full collection walks the libraries, the tests' parameters and every cached plan.
    gc.freeze()
    gc.set_threshold(700, 10, 100)


@pytest.fixture
def use_target(monkeypatch):
    """Switches the instruction set, and makes the operators forget what they compiled for another."""

    def use(name):
        monkeypatch.setenv("INLOCO_TARGET", name)
        definition_of.cache_clear()

    yield use
    definition_of.cache_clear()


BEST_TARGET, *_OLDER_TARGETS = runnable_targets()


@pytest.fixture(
    params=[BEST_TARGET, *(pytest.param(each, marks=pytest.mark.sweep("targets")) for each in _OLDER_TARGETS)]
)
def target(request, use_target):
    """Runs a test once for each instruction set that this processor has."""
    if request.config.getoption("--device") and request.param != BEST_TARGET:
        pytest.skip("a GPU has one instruction set")
    use_target(request.param)
    return request.param
