"""The test by which one box suppresses another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from inloco._kernel.ir import Value


class Box(NamedTuple):
    top: Value
    bottom: Value
    left: Value
    right: Value
    area: Value

    @staticmethod
    def of(edges: Sequence[Value]) -> Box:
        top, bottom, left, right = edges
        return Box(top, bottom, left, right, (bottom - top) * (right - left))

    def covers(self, other: Box, threshold: Value, is_inclusive: bool) -> Value:
        builder = self.area.builder
        height = builder.lesser(self.bottom, other.bottom) - builder.greater(self.top, other.top)
        width = builder.lesser(self.right, other.right) - builder.greater(self.left, other.left)
        shared = height * width
        union = self.area + other.area - shared
        # A NaN among the edges spoils an area, and so meets nothing.
        meets = (height > 0) & (width > 0) & (self.area > 0) & (other.area > 0) & (union > 0)
        overlap = builder.select(meets, shared / union, 0)
        return overlap >= threshold if is_inclusive else (overlap > 0) & (overlap > threshold)
