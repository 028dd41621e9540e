"""The register tile of a convolution whose lanes run along a row of pixels."""

from __future__ import annotations

from dataclasses import dataclass

from inloco._base.target import Machine

# The most terms in a sum. The kernel lists them on its stack.
DEEPEST = 2048
# Enough sums to keep two units busy, with an address in a register for each.
_MOST_VECTORS = 8


@dataclass(frozen=True)
class PlanarTile:
    """So many vectors of pixels, for so many output channels."""

    vectors: int
    outputs: int


def planar_tile(machine: Machine, outputs: int) -> PlanarTile:
    """The sums, the pixels and one weight fill the registers. No tile is ragged in its outputs."""
    count = next(each for each in range(machine.registers // 4, 0, -1) if outputs % each == 0)
    free = machine.registers - (1 if machine.has_fma else 2)
    return PlanarTile(min(free // (count + 1), _MOST_VECTORS), count)
