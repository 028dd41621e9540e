"""The attention primitive. No operator makes it: the compiler recognises it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from inloco._base.dtypes import FLOAT64, Array
from inloco._base.symbolic import Symbol
from inloco._graph.nodes import Blank, Opaque

# The most elements of a query, and of a value. On a CPU both wait on the stack for a block of queries.
HEAD_LIMIT = 256


class Probe(Blank):
    """Stands, in a checked run, for a softmax that is never stored: NaN where that made a row of them."""


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Opaque):
    """The softmax of the scores along their last axis, times the values. The third operand is a `Probe`."""

    # Whether weights that are NaN, as those of a row that is all masked, count as 0.
    drops_nan: bool

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        scores, values, _ = (each.astype(FLOAT64) for each in operands)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        result: Array = np.where(np.isnan(weights) & self.drops_nan, 0, weights) @ values
        return result
