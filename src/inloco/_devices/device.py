"""What the runtime asks of a GPU's driver."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from inloco._base.dtypes import Array, DType
from inloco._source.source import Source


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


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Strides and the offset count bytes, and are multiples of the element's size."""

    memory: Memory
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    is_writable: bool = True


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
        """Aligned to 128 bytes at least. Too large a size raises a `ShapeError`."""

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
