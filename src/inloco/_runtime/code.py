"""Loading images of machine code."""

from collections.abc import Iterable

from inloco._artifact.image import KERNEL_ENTRY, Image
from inloco._base.executable_memory import ExecutableMemory


class Code:
    """Images in one executable mapping, which lasts as long as this object. Equal ones share a place."""

    def __init__(self, images: Iterable[Image]) -> None:
        self._offsets: dict[bytes, int] = {}
        joined = bytearray()
        for image in images:
            if image.code not in self._offsets:
                joined += bytes(-len(joined) % image.alignment)
                self._offsets[image.code] = len(joined)
                joined += image.code
        self._memory = ExecutableMemory(joined) if joined else None

    def address(self, image: Image, entry: str = KERNEL_ENTRY) -> int:
        assert self._memory is not None
        return self._memory.address + self._offsets[image.code] + image.entries[entry]
