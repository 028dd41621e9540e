"""NVIDIA's GPUs, through the driver API. The other modules need the extra, so they load on first use."""

from functools import cache
from types import ModuleType
from typing import Any

from inloco._base.errors import DeviceError
from inloco._devices.device import Device, DeviceArray


@cache
def _gpus() -> ModuleType:
    try:
        from cuda.bindings import driver, nvrtc  # noqa: F401
    except ImportError as error:
        raise DeviceError(f"CUDA needs `pip install 'inloco[cuda]'` ({error})") from None
    from inloco._devices.cuda import gpus

    return gpus


def device(number: int) -> Device:
    """The same object each time."""
    found: Device = _gpus().device(number)
    return found


def descriptions() -> list[tuple[str, int]]:
    """Each GPU's product name and bytes of memory."""
    found: list[tuple[str, int]] = _gpus().descriptions()
    return found


def adopt(value: Any) -> DeviceArray:
    """The memory of an array whose `__dlpack_device__` is CUDA's, with no copy."""
    array: DeviceArray = _gpus().adopt(value)
    return array
