"""What is asked of every node's results."""

import math
from collections.abc import Iterable

from inloco._base import capacity, guards
from inloco._tracing.tensor import Tensor

# For attention's scores, which are never stored, and so may be larger than memory.
_SCORE_LIMIT = 1 << 40


def check_sizes(results: Iterable[Tensor], may_be_scores: bool) -> None:
    """Fusion needs no memory for a huge tensor that is only summed, and would work on it for days."""
    for result in results:
        # These have a lower limit, past which the model is cut.
        if any(map(guards.has_counts, result.node.shape)):
            continue
        shape = tuple(map(guards.example, result.node.shape))
        elements = math.prod(shape)
        if elements * result.dtype.itemsize <= min(capacity.capacity(), _SCORE_LIMIT):
            continue
        if not may_be_scores:
            capacity.require(elements * result.dtype.itemsize, f"a result of shape {shape}")
        if elements > _SCORE_LIMIT:
            raise capacity.MemoryShortage(f"a result of shape {shape} has more than 2**40 elements")
