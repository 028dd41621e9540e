"""Machine code as plain data."""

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
