"""Machine code as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass

from inloco._artifact.encoding import stored

# A kernel's one entry: `void kernel(i64 *arguments, i64 begin, i64 end)`.
KERNEL_ENTRY = "kernel"


@stored
@dataclass(frozen=True, eq=False)
class Image:
    """Instructions and their constants. They refer to nothing outside, and run wherever they are copied."""

    code: bytes
    # The offset of each exported function.
    entries: dict[str, int]
    # The address of a copy must be a multiple of this, which is at most 4096.
    alignment: int


def concatenated(images: Iterable[Image]) -> tuple[bytes, dict[bytes, int]]:
    """Their code, and where each starts in it, by its own. Equal ones share a place."""
    joined, offsets = bytearray(), dict[bytes, int]()
    for image in images:
        if image.code not in offsets:
            joined += bytes(-len(joined) % image.alignment)
            offsets[image.code] = len(joined)
            joined += image.code
    return bytes(joined), offsets
