"""Resizing along an axis by any scale and offsets, whatever the two sizes. The edges repeat."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from inloco._base import capacity
from inloco._base.dtypes import INT64, DType
from inloco._graph import build
from inloco._operators.indexing import gather_along
from inloco._operators.reductions import reduce
from inloco._operators.resizing import weighted
from inloco._tracing.operands import constant
from inloco._tracing.tensor import Tensor

# The most that working out one tap holds at once.
_WORKING_BYTES = 32


@dataclass(frozen=True)
class AxisScale:
    """From size `old` to `new`, where `output = (input + input_offset) * scale + output_offset`.

    `mode` is "floor", "ceil", "nearest" (ties go up), "linear", or "antialiased" for a linear filter
    that widens to cover all that shrinks into one element.
    """

    old: int
    new: int
    scale: float
    input_offset: float
    output_offset: float
    mode: str

    @property
    def is_identity(self) -> bool:
        return self.old == self.new and self.scale == 1 and self.input_offset == -self.output_offset

    @property
    def blends(self) -> bool:
        return self.mode in ("linear", "antialiased")

    def taps(self, dtype: DType) -> tuple[Tensor, Tensor]:
        """The input positions of each result, and their weights. Both are constants of shape (taps, new)."""
        # The scale is taken as the simplest ratio that rounds to it, so that a third has exact ties.
        simpler = (Fraction(self.scale).limit_denominator(1 << bits) for bits in range(0, 64, 2))
        ratio = next(each for each in simpler if np.float32(each) == np.float32(self.scale))
        sharpness = min(ratio, Fraction(1)) if self.mode == "antialiased" else Fraction(1)
        reach = math.ceil(1 / sharpness)
        capacity.require(_WORKING_BYTES * 2 * reach * self.new, f"a filter that gives {self.new} elements")
        shifted = np.arange(self.new)[None] - self.output_offset
        source = shifted * float(ratio.denominator) / float(ratio.numerator) - self.input_offset
        # Beyond this every tap is at the edge; and far out, neighbours would not differ in float64.
        source = source.clip(-reach, self.old + reach)
        if self.blends:
            places = np.floor(source) + np.arange(1 - reach, 1 + reach)[:, None]
            weights = np.maximum(1 - abs(places - source) * float(sharpness), 0)
            weights = weights if reach == 1 else weights / weights.sum(0)
        else:
            places = (
                np.ceil(source) if self.mode == "ceil" else np.floor(source + (self.mode == "nearest") / 2)
            )
            weights = np.ones_like(source)
        return constant(places.clip(0, self.old - 1).astype(INT64)), constant(weights.astype(dtype))

    def apply(self, x: Tensor, axis: int) -> Tensor:
        """To blend, `x` must hold floats."""
        if self.is_identity:
            return x
        places, weights = self.taps(x.dtype)
        if not self.blends:
            return gather_along(x, {axis: places[0]}, axis)
        spread = build.reshape(weights.node, (*weights.sizes, *[1] * (x.ndim - axis - 1)))
        terms, leading = weighted(gather_along(x, {axis: places}, axis), Tensor(spread)), [slice(None)] * axis
        if places.sizes[0] == 2:
            # Two terms written out fuse with what follows, as a reduction would not.
            return terms[(*leading, 0)] + terms[(*leading, 1)]
        return reduce("add", terms, axis, keepdims=False)
