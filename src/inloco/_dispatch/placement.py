"""Deciding where a call runs, and bringing its variables there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inloco._base.errors import DeviceError
from inloco._devices.device import Device, DeviceArray
from inloco._devices.finding import answers_to, device_named
from inloco._tracing import options
from inloco._tracing.variable import Variable


class Placement(NamedTuple):
    # None is the CPU.
    device: Device | None
    # Whether new results are device arrays, as they are if the caller passed one.
    exports: bool = False
    # Whether the name alone decided it, as it does for every call on host arrays.
    is_usual: bool = True


ON_CPU = Placement(None)


def place(name: str | None, values: Sequence[Any], labels: Sequence[str]) -> Placement:
    """Host arrays and variables go anywhere, but a device's arrays are never moved.

    `name` is the option `device`. `labels` name the first of the values; the others are outputs.
    """
    device = resident = None
    exports, first = False, 0
    for number, value in enumerate(values):
        if type(value) is np.ndarray:
            continue
        if type(value) is DeviceArray:
            where = value.memory.device
            exports |= not value.memory.is_mirror
            if device is None and (name is None or answers_to(where, name)):
                device, first = where, number
            elif where is not device:
                label, earlier = (labels[each] if each < len(labels) else "out=" for each in (number, first))
                raise _misplaced(label, where, name, earlier, device)
        elif resident is None and isinstance(value, Variable):
            mirror = value._residence.mirror
            if mirror is not None and (name is None or answers_to(mirror.device, name)):
                resident = mirror.device
    if device or resident:
        return Placement(device or resident, exports, False)
    name = name or options.DEFAULT_DEVICE
    return ON_CPU if name == "cpu" else Placement(device_named(name))


def _misplaced(
    label: str, where: Device, name: str | None, earlier: str, device: Device | None
) -> DeviceError:
    if device is None:
        return DeviceError(
            f"{label} is on {where.name}, but the call is to run on {name!r}; "
            "copy it there, or leave device= out"
        )
    other = "in another context" if where.name == device.name else f"on {device.name}"
    return DeviceError(f"{label} is on {where.name}, and {earlier} {other}; copy them to one place")


def settled(values: Sequence[Any], device: Device | None) -> list[Any]:
    """The values, with each variable as an array where the call will use it. Their locks must be held."""
    arrays = list(values)
    for number, value in enumerate(values):
        if not isinstance(value, Variable):
            continue
        residence = value._residence
        # Beside a live view of itself it travels as a host array, so that their overlap is seen.
        if device is None or any(
            type(each) is np.ndarray and residence.is_seen_through(each) for each in values
        ):
            if residence.mirror is not None:
                residence.move_to(None)
            arrays[number] = value._array
        else:
            residence.move_to(device)
            arrays[number] = residence.mirrored(value._array)
    return arrays
