"""The compiler's result for one graph and one layout of its arrays."""

from dataclasses import dataclass, field

from inloco._artifact.checks import Check, Iteration
from inloco._artifact.encoding import stored
from inloco._artifact.image import Image
from inloco._artifact.source import Source
from inloco._base.dtypes import Array
from inloco._base.symbolic import Shape, Symbol


@stored
@dataclass(frozen=True, eq=False)
class Artifact:
    """It holds no address and no live object of the compiler. `instructions.py` explains its words."""

    # The bytes of 32-bit words.
    instructions: bytes
    # The bytes of the table as it starts out: the header and the literals.
    table: bytes
    # Where each piece starts in the body, and where the last ends. A piece is a kernel, or an outer loop.
    pieces: list[int]
    # The sizes, strides and indices that a call gives, with the word of the table that takes each.
    parameters: dict[Symbol, int]
    # The sizes that come from data. If there are any, a run's last array gets them, as 64-bit words.
    counts: list[Symbol]
    # The words after the table's header take the addresses of the kernels, then those of the constants.
    kernels: list[Image] | list[Source]
    constants: list[Array]
    # A check's site is its place in this list, from 1.
    checks: list[Check]
    # The native runner; None for a GPU.
    runner: Image | None
    # Whether a run can end before all its kernels have run, through a check or through Ctrl-C in a loop.
    can_stop: bool
    # Those of a loop count once.
    kernel_count: int
    explanation: str
    # For errors. A failed run leaves each count that it has set in a variable, and the others are the least
    # of their limits. By site, the loops around a check, from the outermost.
    count_variables: dict[Symbol, int] = field(default_factory=dict)
    derived_counts: dict[Symbol, Shape] = field(default_factory=dict)
    iterations: dict[int, list[Iteration]] = field(default_factory=dict)
