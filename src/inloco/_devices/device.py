"""What the runtime asks of a GPU's driver."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from inloco._artifact.instructions import DEVICE_ALIGNMENT
from inloco._artifact.source import Source
from inloco._base.capacity import allocating
from inloco._base.dtypes import UINT8, Array, DType
from inloco._base.memory import reach_of

# Kernels that no program holds are unloaded once this many others have been asked for.
KEPT_KERNELS = 256
# That of every block, in bytes.
ALIGNMENT = DEVICE_ALIGNMENT


@dataclass(eq=False)
class Memory:
    """A block on a device. It is freed, or handed back to its lender, when this object dies."""

    device: Device
    # The driver's name for it: a pointer, or a buffer object.
    handle: Any
    # Blocks that share bytes have addresses that say so. No block's addresses are those of host memory.
    address: int
    # The other library's array, if the block is borrowed.
    lender: Any = None
    # How many runs have written to it, for an owner that keeps a copy.
    writes: int = 0
    # Whether it stands for something that users know as being on the host.
    is_mirror: bool = False

    @property
    def is_shared(self) -> bool:
        """Whether another library may use it outside the queue's order, so that it must be borrowed."""
        return self.lender is not None


class Flags(NamedTuple):
    writeable: bool
    c_contiguous: bool


def is_packed(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if size != 1 and stride != itemsize:
            return 0 in shape
        itemsize *= size
    return True


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Strides and the offset count bytes, and are multiples of the element's size.

    The other members mean what NumPy's do. Those that give elements wait for the device.
    """

    memory: Memory
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    is_writable: bool = True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def address(self) -> int:
        return self.memory.address + self.offset

    @property
    def reach(self) -> tuple[int, int]:
        return reach_of(self)

    @property
    def flags(self) -> Flags:
        return Flags(self.is_writable, is_packed(self.shape, self.strides, self.itemsize))

    def showing(self, offset: int, shape: Sequence[int], strides: Sequence[int]) -> DeviceArray:
        """Other elements of the same block; `offset` is from this array's first."""
        return DeviceArray(
            self.memory, self.offset + offset, tuple(shape), tuple(strides), self.dtype, self.is_writable
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.item())

    def view(self) -> DeviceArray:
        return self

    def transpose(self, order: Sequence[int]) -> DeviceArray:
        return self.showing(0, [self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def __getitem__(self, key: int | slice | tuple[Any, ...]) -> DeviceArray:
        """Takes ints and slices for the leading axes, and `...` for the rest."""
        entries = [each for each in (key if isinstance(key, tuple) else (key,)) if each is not ...]
        if len(entries) > self.ndim:
            raise IndexError("too many indices")
        offset, shape, strides = 0, [], []
        for entry, size, stride in zip(entries, self.shape, self.strides, strict=False):
            taken = range(size)[entry]
            if isinstance(taken, int):
                offset += taken * stride
            else:
                offset += taken.start * stride if taken else 0
                shape.append(len(taken))
                strides.append(taken.step * stride)
        rest = slice(len(entries), None)
        return self.showing(offset, (*shape, *self.shape[rest]), (*strides, *self.strides[rest]))

    def to_host(self) -> Array:
        """A copy, with the same strides."""
        (low, high), device = self.reach, self.memory.device
        if low == high:
            return np.empty(self.shape, self.dtype)
        with allocating("the copy of a device's array"):
            row = np.empty(high - low, UINT8)
        with device.borrowing([self.memory] if self.memory.is_shared else []):
            device.download(self.memory, self.offset + low, row)
        return np.ndarray(self.shape, self.dtype, row, -low, self.strides)

    def tobytes(self) -> bytes:
        return self.to_host().tobytes()

    def item(self) -> Any:
        return self.to_host().item()

    def __int__(self) -> int:
        return int(self.item())


AnyArray: TypeAlias = Array | DeviceArray


def on_host(array: AnyArray) -> Array:
    return array.to_host() if isinstance(array, DeviceArray) else array


class Command(NamedTuple):
    """One launch. An argument is an integer, or a block with an offset into it."""

    kernel: Any
    groups: int
    arguments: Sequence[int | tuple[Memory, int]]


class Device(ABC):
    """All work goes through one queue, and is done in the order in which it was asked for.

    So a block may be reused as soon as its last use is queued. Any thread may call any method, and a failure
    of the driver is raised as a `DeviceError`.
    """

    # As `device=` spells it, such as "cuda:0".
    name: str

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """Aligned to `ALIGNMENT` at least; `size` may be 0. Too large a size raises a `ShapeError`."""

    @abstractmethod
    def release(self) -> None:
        """Gives the driver the blocks that were kept for reuse."""

    @abstractmethod
    def upload(self, memory: Memory, offset: int, source: Array) -> None:
        """`source` is a row of adjacent bytes, which the caller may change as soon as this returns."""

    @abstractmethod
    def download(self, memory: Memory, offset: int, target: Array) -> None:
        """Waits for the queue, and fills the row of adjacent bytes."""

    @abstractmethod
    def load(self, source: Source) -> Any:
        """The kernel for a `Command`, compiled at most once. It stays loaded while it is referred to."""

    @abstractmethod
    def launch(self, commands: Iterable[Command]) -> None:
        """Queues them, without waiting."""

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        """Something that launches them, as cheaply as the driver can. It keeps their memory alive."""
        return lambda: self.launch(commands)

    @abstractmethod
    def finish(self) -> None:
        """Waits until the queue is empty."""

    @abstractmethod
    def borrowing(self, blocks: Sequence[Memory]) -> AbstractContextManager[None]:
        """Work queued inside comes after what the blocks' lenders have queued, and before their next work."""

    @abstractmethod
    def export(self, array: DeviceArray) -> Any:
        """The array as users get it."""
