"""The register tile of a product, and the panels in which its right matrix is laid out."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from inloco._base.dtypes import Array, DType
from inloco._base.memory import aligned_empty
from inloco._base.symbolic import Integer
from inloco._base.target import Machine

# A piece of a panel is reused by every tile of a block of rows, from L1.
_PIECE_BYTES = 24 << 10


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    # The columns in a vector.
    lanes: int
    # Whether the right matrix lies in panels already.
    is_packed: bool
    # The steps of the depth that one instruction multiplies and adds: 2 for 16-bit integers, 4 for bytes.
    # With 2 for floats, a column has two lanes, for its even and its odd steps. So a panel can be narrower.
    steps: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def usual_vectors(machine: Machine) -> int:
    return machine.registers // 8


def usual_piece(machine: Machine) -> int:
    """The steps that are summed apart. Every tile takes those that suit the usual one, and so its bits."""
    return min(max(_PIECE_BYTES // (usual_vectors(machine) * machine.vector_bytes), 128), 384)


def tile_for(
    machine: Machine,
    dtype: DType,
    columns: Integer,
    is_packed: bool,
    steps: int = 1,
    depth: int | None = None,
    may_pair: bool = False,
) -> Tile:
    """Sums, a panel row and a broadcast fill the registers: 12 + 2 + 1 of 16, 24 + 4 + 1 of 32.

    `depth` is given where it is fixed. If it `may_pair`, the tile may take steps of float32 two at a time.
    """
    lanes, usual = machine.vector_bytes // dtype.itemsize, usual_vectors(machine)
    # Without a fused instruction each product needs a register too.
    spare = 1 if machine.has_fma and dtype.kind == "f" else 2
    if steps == 4:
        # The saturating form needs a vector of ones too.
        spare = 3 if machine.int8_matmul == "saturating" else 1

    def tile(vectors: int) -> Tile:
        return Tile(min((machine.registers - spare) // vectors - 1, 6), vectors, lanes, is_packed, steps)

    def time(each: Tile) -> float:
        """Padded columns cost as much as real ones, and fewer than 12 sums leave the units waiting."""
        assert isinstance(columns, int)
        idling: float = max(12 / (each.rows * each.vectors), 1) ** 0.6
        unpairing = 1.04 + 3 / depth if depth and each.steps != steps else 1
        padded = -(-columns // each.columns) * each.columns
        return padded * idling * unpairing * (1 if each.vectors == usual else 1.04)

    if not isinstance(columns, int):
        # A panel of a few steps must be wide to repay the work of starting it.
        return tile(4 if depth and depth <= 4 else usual)
    tiles = list(map(tile, range(1, usual + 2)))
    if may_pair and machine.vector_bytes > 16:
        tiles += [replace(each, lanes=lanes // 2, steps=2) for each in tiles]
    return min(tiles, key=time)


def gpu_tile(columns: Integer, is_packed: bool) -> Tile:
    """It only sets the panels. A group's block is at most as wide as one."""
    width = next((each for each in (16, 32) if isinstance(columns, int) and columns <= each), 64)
    return Tile(1, width, 1, is_packed, 1)


def unpack(panels: Array, columns: int) -> Array:
    *batch, count, groups, width, steps = panels.shape
    matrices = np.moveaxis(panels, (-4, -2), (-2, -1)).reshape(*batch, groups * steps, count * width)
    return np.array(matrices[..., :columns], order="C")


def pack(matrices: Array, tile: Tile) -> Array:
    """(..., depth, columns) as (..., panels, depth / steps, width, steps), filled up with zeros."""
    *batch, depth, columns = matrices.shape
    width, steps = tile.columns, tile.steps
    whole, rest = divmod(columns, width)
    packed = aligned_empty((*batch, whole + bool(rest), depth // steps, width, steps), matrices.dtype)
    grouped = matrices.reshape(*batch, depth // steps, steps, columns).mT
    panels = grouped[..., : whole * width, :].reshape(*batch, depth // steps, whole, width, steps)
    packed[..., :whole, :, :, :] = np.swapaxes(panels, -3, -4)
    if rest:
        packed[..., whole, :, :rest, :] = grouped[..., whole * width :, :]
        packed[..., whole, :, rest:, :] = 0
    return packed


@dataclass(frozen=True)
class Streams:
    """The depth is dealt out in turn to `count` sets of panels, a word of `steps` elements at a time.

    A core reads several long streams far more quickly than one.
    """

    columns: int
    steps: int
    count: int

    def index(self, depth: Integer, column: Integer) -> tuple[Integer, ...]:
        word, width = depth // self.steps, self.columns
        return word % self.count, column // width, word // self.count, column % width, depth % self.steps

    def pack(self, matrix: Array) -> Array:
        words = np.ascontiguousarray(matrix.T).view(f"u{self.steps * matrix.itemsize}")
        dealt = words.reshape(len(words), -1, self.count).T
        return pack(dealt, Tile(1, 1, self.columns, True, 1)).view(matrix.dtype)

    def unpack(self, panels: Array, columns: int) -> Array:
        dealt = unpack(panels.view(f"u{self.steps * panels.itemsize}"), columns)
        return np.ascontiguousarray(dealt.T).reshape(columns, -1).view(panels.dtype).T
