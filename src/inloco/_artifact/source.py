"""A GPU kernel as C text that belongs to neither dialect yet."""

from dataclasses import dataclass

from inloco._artifact.encoding import stored

ENTRY = "inloco_kernel"


@stored
@dataclass(frozen=True)
class Source:
    """It is launched as a row of groups, each of `group_size` threads. Equal kernels are equal objects."""

    # For each parameter, in order: whether it is memory. The others are 64-bit integers.
    is_memory: tuple[bool, ...]
    group_size: int
    # Types, tables and functions, which come before the kernel.
    declarations: str
    # Its statements. They know parameter n as `p{n}`.
    body: str
    needs_float64: bool
