"""Vector loads and stores at evenly spaced offsets, each in the cheapest form that touches nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass

from inloco._base.dtypes import DType
from inloco._base.memory import SHUFFLE_SPACING
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Value


@dataclass(frozen=True)
class Strip:
    """`lanes` elements from `offset`, `stride` bytes apart; only the first `active` if that is given."""

    buffer: Buffer
    offset: Value
    stride: Value | int
    lanes: int
    active: Value | None

    def _spacing(self, dtype: DType) -> int | None:
        """The stride in elements, if that is a known whole number."""
        if isinstance(self.stride, int) and self.stride % dtype.itemsize == 0:
            return self.stride // dtype.itemsize
        return None

    def _offsets(self) -> Value:
        return self.offset + lane_numbers(self.offset, self.lanes, self.active) * self.stride

    def _offset_of(self, lane: int) -> Value:
        return self.offset + self.stride * lane

    def load(self, dtype: DType) -> Value:
        builder, lanes, spacing = self.offset.builder, self.lanes, self._spacing(dtype)
        if spacing == 1:
            return builder.load(self.buffer, self.offset, dtype, lanes, self.active)
        if self.active is not None:
            return builder.gather(self.buffer, self._offsets(), dtype)
        if spacing is not None and 0 < abs(spacing) <= SHUFFLE_SPACING:
            lowest = self.offset if spacing > 0 else self._offset_of(lanes - 1)
            span = (lanes - 1) * abs(spacing) + 1
            # The last vector moves back to end on the last element: past it the array may end.
            starts = [min(start, span - lanes) for start in range(0, span, lanes)]
            vectors = [
                builder.load(self.buffer, lowest + start * dtype.itemsize, dtype, lanes) for start in starts
            ]
            picks = [
                element // lanes * lanes + element - starts[element // lanes]
                for element in range(0, span, abs(spacing))
            ]
            return builder.shuffle(vectors, picks if spacing > 0 else picks[::-1])
        vector = builder.constant(0, dtype, lanes)
        for lane in range(lanes):
            vector = builder.insert(vector, lane, builder.load(self.buffer, self._offset_of(lane), dtype))
        return vector

    def load_pairs(self, dtype: DType) -> list[Value] | None:
        """This strip, and the one an element further on that fills its gaps; None if that gains nothing."""
        builder, lanes, size, active = self.offset.builder, self.lanes, dtype.itemsize, self.active
        is_forward = self._spacing(dtype) == 2
        if active is not None and not (is_forward and size in builder.machine.masked_sizes):
            return None
        lowest, order = self.offset if is_forward else self._offset_of(lanes - 1), list(range(2 * lanes))
        if active is None and _has_two_halves(builder, dtype, lanes):
            order = _middle_quarters_exchanged(lanes)
            halves = [
                builder.load(self.buffer, lowest + each * size, dtype, lanes // 2)
                for each in order[:: lanes // 2]
            ]
            vectors = [builder.pinned(builder.shuffle(halves[at : at + 2], range(lanes))) for at in (0, 2)]
        else:
            vectors = [
                builder.load(
                    self.buffer, lowest + at * size, dtype, lanes, None if active is None else active * 2 - at
                )
                for at in (0, lanes)
            ]
        return [builder.shuffle(vectors, order[part::2][:: 1 if is_forward else -1]) for part in (0, 1)]

    def store(self, value: Value) -> None:
        builder, spacing = self.offset.builder, self._spacing(value.dtype)
        if spacing == 1:
            builder.store(self.buffer, self.offset, value, self.active)
        elif self.active is not None:
            builder.scatter(self.buffer, self._offsets(), value, self.active)
        elif spacing == -1:
            backwards = builder.shuffle([value], range(self.lanes - 1, -1, -1))
            builder.store(self.buffer, self._offset_of(self.lanes - 1), backwards)
        else:
            for lane in range(self.lanes):
                builder.store(self.buffer, self._offset_of(lane), builder.extract(value, lane))

    def store_interleaved(self, values: Sequence[Value]) -> None:
        """Stores to this strip and to the adjacent ones, which together leave no gap."""
        builder, count, size = self.offset.builder, len(values), values[0].dtype.itemsize
        lanes = self.lanes
        picks = [each % count * lanes + each // count for each in range(count * lanes)]
        if self.active is None and count == 2 and _has_two_halves(builder, values[0].dtype, lanes):
            order = _middle_quarters_exchanged(lanes)
            zipped = [picks[each] for each in order]
            values, picks = (
                [builder.pinned(builder.shuffle(values, zipped[at : at + lanes])) for at in (0, lanes)],
                order,
            )
        for part in range(count):
            if self.active is None:
                mixed = builder.shuffle(values, picks[part * lanes : (part + 1) * lanes])
                builder.store(self.buffer, self.offset + part * self.lanes * size, mixed)
            else:
                builder.scatter(self.buffer, self._offsets() + part * size, values[part], self.active)


def _has_two_halves(builder: Builder, dtype: DType, lanes: int) -> bool:
    """Shuffles are quick within each half of such a register, and LLVM does not keep to that by itself."""
    return dtype.kind == "f" and lanes * dtype.itemsize == builder.machine.vector_bytes == 32


def _middle_quarters_exchanged(lanes: int) -> list[int]:
    """An order of the lanes of two vectors, which is its own inverse."""
    return [quarter * lanes // 2 + each for quarter in (0, 2, 1, 3) for each in range(lanes // 2)]


def lane_numbers(like: Value, lanes: int, active: Value | None) -> Value:
    """0, 1, 2 and so on. Idle lanes repeat the last active one, so what they compute is in range."""
    numbers = like.builder.sequence(range(lanes))
    return numbers if active is None else like.builder.lesser(numbers, active - 1)
