"""Which windows cover a position: the way back from windows to the space that they slide over."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from inloco._base.symbolic import Integer, ceiling_divide, clamp, step


@dataclass(frozen=True)
class Phases:
    """One axis of a transposed convolution, as plain ones that take turns at the result's positions.

    Input `i` and tap `k` meet at `gap * (i * stride + k * dilation)`, where stride and dilation have no
    common factor. With `k = phase + j * stride` that is `gap * (m * stride + phase * dilation)` for
    `m = i + j * dilation`: each phase is a plain convolution over `j`, and no two share a position.
    """

    length: int
    gap: int
    stride: int
    dilation: int
    # The range of positions that the result shows.
    start: Integer
    size: Integer
    # The taps of the window that come before these.
    skipped: int = 0

    @staticmethod
    def of(length: int, stride: int, dilation: int, start: Integer, size: Integer) -> Phases:
        dilation = dilation if length > 1 else 1
        gap = math.gcd(stride, dilation)
        return Phases(length, gap, stride // gap, dilation // gap, start, size)

    def in_even_parts(self) -> list[Phases]:
        """Runs of taps that give each phase as many. Zeros to fill one up would spread an Inf or NaN."""
        rest = self.length % self.stride
        if not rest or rest == self.length:
            return [self]
        even = self.length - rest
        start = self.start - even * self.dilation * self.gap
        return [replace(self, length=even), replace(self, length=rest, start=start, skipped=even)]

    @property
    def count(self) -> int:
        return min(self.stride, self.length)

    @property
    def taps(self) -> int:
        return -(-self.length // self.stride)

    @property
    def first(self) -> Integer:
        """The least `m` that is needed."""
        return ceiling_divide(self.start // self.gap - (self.stride - 1) * self.dilation, self.stride)

    @property
    def span(self) -> Integer:
        return (self.start + self.size - 1) // self.gap // self.stride - self.first + 1

    @property
    def is_whole(self) -> bool:
        """Whether the result shows every sum, and nothing else."""
        is_dense = (self.gap, self.dilation, self.count) == (1, 1, self.stride)
        return is_dense and self.start == self.first * self.stride and self.size == self.span * self.stride

    def position(self, phase: Integer, place: Integer) -> Integer:
        """Where a sum shows, if that is in range."""
        return self.gap * ((place + self.first) * self.stride + phase * self.dilation) - self.start

    def source(self, position: Integer) -> tuple[Integer, Integer, Integer]:
        """The phase and place of the sum that shows at `position`, and whether any does."""
        position = position + self.start
        spot = position // self.gap
        phase = spot % self.stride * pow(self.dilation, -1, self.stride) % self.stride
        place = (spot - phase * self.dilation) // self.stride - self.first
        exists = step(-(position % self.gap))
        if self.count < self.stride:
            return clamp(phase, self.count), place, exists * (1 - step(phase - self.count))
        return phase, place, exists
