"""Deciding where a call runs."""

from collections.abc import Sequence
from typing import Any

from inloco._base.errors import DeviceError
from inloco._devices.device import Device, DeviceArray
from inloco._devices.finding import answers_to, device_named
from inloco._tracing import options as settings
from inloco._tracing.options import Options


def choose_device(options: Options, values: Sequence[Any], labels: Sequence[str]) -> Device | None:
    """None is the CPU. Host arrays go anywhere, but a device's arrays are never moved."""
    device, first = None, ""
    for value, label in zip(values, labels, strict=True):
        if type(value) is not DeviceArray or value.memory.device is device:
            continue
        where = value.memory.device
        if options.device is not None and not answers_to(where, options.device):
            raise DeviceError(
                f"{label} is on {where.name}, but device={options.device!r} was asked for; "
                "copy it there, or leave device= out"
            )
        if device is not None:
            other = "in another context" if where.name == device.name else f"on {device.name}"
            raise DeviceError(f"{label} is on {where.name}, and {first} {other}; copy them to one place")
        device, first = where, label
    name = options.device or settings.DEFAULT_DEVICE
    return device or (None if name == "cpu" else device_named(name))
