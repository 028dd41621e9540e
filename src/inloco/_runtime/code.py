"""Loading images of machine code."""

from collections.abc import Iterable

from inloco._artifact.image import KERNEL_ENTRY, Image, concatenated
from inloco._base.executable_memory import ExecutableMemory


class Code:
    """Images in one executable mapping, which lasts as long as this object."""

    def __init__(self, images: Iterable[Image]) -> None:
        joined, self._offsets = concatenated(images)
        self._memory = ExecutableMemory(joined) if joined else None

    def address(self, image: Image, entry: str = KERNEL_ENTRY) -> int:
        assert self._memory is not None
        return self._memory.address + self._offsets[image.code] + image.entries[entry]
