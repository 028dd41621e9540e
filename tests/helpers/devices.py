"""The device as a parameter of the tests.

A test that takes `device` runs on each GPU back end that is present; outside `tests/devices`, as part of one
sweep. With `--device`, every test runs its kernels on that one. With `--compile-for`, NVRTC also compiles
each GPU kernel that a test brings about.
"""

from functools import cache

import pytest

import inloco as il
from inloco._compiler import kernels
from inloco._tracing import options

DEVICES = ("opencl", "cuda")


def pytest_addoption(parser):
    parser.addoption("--device", help="run every kernel on this device, and fail if it is absent")
    parser.addoption(
        "--compile-for", action="append", default=[], type=int, help="a CUDA architecture, such as 90"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: it tests what is particular to the processor's back end")
    if name := config.getoption("--device"):
        if reason := absence(name):
            raise pytest.UsageError(reason)
        options.DEFAULT_DEVICE = name


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--device")
        # A driver takes ten times as long as LLVM over a kernel. Its own tests have few.
        is_own = metafunc.module.__name__.startswith("tests.devices.")
        marks = [] if is_own else pytest.mark.sweep("devices", one_in=8)
        every = [pytest.param(each, marks=marks) for each in DEVICES]
        metafunc.parametrize("device", [chosen] if chosen else every, indirect=True)


def pytest_runtest_setup(item):
    if item.config.getoption("--device") and item.get_closest_marker("cpu_only"):
        pytest.skip("it is about the processor's back end")


@cache
def absence(name):
    try:
        il.jit(abs, device=name)
    except il.DeviceError as error:
        return str(error)
    return None


@pytest.fixture
def device(request):
    if reason := absence(request.param):
        pytest.skip(reason)
    return request.param


@pytest.fixture(autouse=True)
def _compiling_for_cuda(request, monkeypatch):
    architectures, render, sources = request.config.getoption("--compile-for"), kernels.render, set()

    def recording(kernel):
        sources.add(source := render(kernel))
        return source

    if architectures:
        monkeypatch.setattr(kernels, "render", recording)
    yield
    for source in sources:
        from inloco._devices.cuda.compiling import cubin

        for architecture in architectures:
            assert cubin(source, architecture).startswith(b"\x7fELF")
