"""What CUDA says when a part of it is not installed."""

import pytest

from tests.helpers.processes import run_fresh

ASK = """
try:
    il.jit(abs, device="cuda")
except il.DeviceError as error:
    print(error)
"""
NOT_FOUND = """
def fail(*_):
    raise RuntimeError("the library was not found")
"""


def test_without_the_extra():
    words = run_fresh(f"import sys\nsys.modules['cuda.bindings'] = None\n{ASK}")
    assert "pip install 'inloco[cuda]'" in " ".join(words)


def test_without_the_driver():
    pytest.importorskip("cuda.bindings")
    words = run_fresh(f"{NOT_FOUND}\nfrom cuda.bindings import driver\ndriver.cuInit = fail\n{ASK}")
    assert "NVIDIA's driver, release 580 or newer, and none is installed" in " ".join(words)


def test_without_nvrtc(monkeypatch):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    from inloco import DeviceError
    from inloco._devices.cuda import compiling

    def fail():
        raise RuntimeError("the library was not found\nin any of these folders")

    monkeypatch.setattr(nvrtc, "nvrtcVersion", fail)
    compiling._version.cache_clear()
    with pytest.raises(DeviceError, match=r"NVRTC, which `pip install 'inloco\[cuda\]'` adds \(.*found\)$"):
        compiling.require_support(90)
