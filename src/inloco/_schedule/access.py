"""Vector loads and stores at evenly spaced offsets, each in the cheapest form that touches nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass

from inloco._base.dtypes import DType
from inloco._base.memory import SHUFFLE_SPACING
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

    def load_pairs(self, dtype: DType) -> list[Value]:
        """This strip and the one an element further on, which fills its gaps. All lanes are active."""
        builder, lanes, size = self.offset.builder, self.lanes, dtype.itemsize
        is_forward = self._spacing(dtype) == 2
        lowest = self.offset if is_forward else self._offset_of(lanes - 1)
        vectors = [builder.load(self.buffer, lowest + each * lanes * size, dtype, lanes) for each in (0, 1)]
        picks = range(0, 2 * lanes, 2)[:: 1 if is_forward else -1]
        return [builder.shuffle(vectors, [each + part for each in picks]) for part in (0, 1)]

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
        for part in range(count):
            if self.active is None:
                elements = range(part * self.lanes, (part + 1) * self.lanes)
                mixed = builder.shuffle(
                    values, [each % count * self.lanes + each // count for each in elements]
                )
                builder.store(self.buffer, self.offset + part * self.lanes * size, mixed)
            else:
                builder.scatter(self.buffer, self._offsets() + part * size, values[part], self.active)


def lane_numbers(like: Value, lanes: int, active: Value | None) -> Value:
    """0, 1, 2 and so on. Idle lanes repeat the last active one, so what they compute is in range."""
    numbers = like.builder.sequence(range(lanes))
    return numbers if active is None else like.builder.lesser(numbers, active - 1)
