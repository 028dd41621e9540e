"""A simulated CUDA driver, as a plug-in: `pytest -p tests.simulated_cuda --device cuda tests/compiler`.

The bindings and NVRTC are the real ones. Beneath the bindings a library takes libcuda's place, enforces the
driver's documented rules, and runs each kernel's CUDA text on the processor with every access checked. It
shows nothing of speed, of races between blocks, or of faults in NVIDIA's compiler.
"""

import ctypes
import tempfile
from functools import cache

import pytest


@cache
def install():
    """For good, and before anything has loaded a real driver."""
    from inloco._devices.cuda import compiling
    from tests.simulated_cuda.functions import Driver

    folder = tempfile.TemporaryDirectory(prefix="inloco-simulated-cuda-")
    driver, cubin = Driver(folder.name), compiling.cubin
    driver.folder = folder

    def recording(source, architecture):
        code = cubin(source, architecture)
        driver.images[ctypes.cast(code, ctypes.c_void_p).value] = source, architecture, code
        return code

    compiling.cubin = recording
    return driver


@pytest.hookimpl(tryfirst=True)
def pytest_configure():
    install()


@pytest.fixture(autouse=True)
def driver():
    """The simulated driver. A test fails if it broke a rule, also in work that nobody waited for."""
    driver = install()
    yield driver
    with driver.lock:
        violations, driver.violations = driver.violations, []
        for gpu in driver.gpus:
            gpu.finish()
    assert not violations
    assert not driver.thread.contexts
