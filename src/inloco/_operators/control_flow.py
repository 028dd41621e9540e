"""A branch on data, inside one plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from inloco._base import guards
from inloco._base.dtypes import INT64
from inloco._base.errors import ShapeError
from inloco._graph import build, scan_loop
from inloco._tracing.tensor import Tensor

Case = Callable[[], Sequence[Tensor]]


def cond(flag: Tensor, if_true: Case, if_false: Case) -> list[Tensor]:
    """The results of one of two functions, by a single bool. Both are traced, and only that one runs."""
    word = build.cast(flag.node, INT64)
    start = scan_loop.placeholder(INT64, ())
    pairs = [(one.node, other.node) for one, other in zip(if_true(), if_false(), strict=True)]
    for one, other in pairs:
        is_alike = one.dtype == other.dtype and len(one.shape) == len(other.shape)
        if not (is_alike and all(map(guards.is_equal, one.shape, other.shape))):
            raise ShapeError(
                f"one branch gives {one.dtype} {guards.spell(one.shape)}, "
                f"and the other {other.dtype} {guards.spell(other.shape)}"
            )
    differing = [pair for pair in dict.fromkeys(pairs) if pair[0] is not pair[1]]
    outputs = [(pair[side], 1) for side in (0, 1) for pair in differing]
    stacks = dict(
        zip(differing, scan_loop.repeat(1, [(start, word, 0)], outputs, scan_loop.BranchScan), strict=False)
    )
    return [
        Tensor(build.reshape(stacks[pair], pair[0].shape) if pair in stacks else pair[0]) for pair in pairs
    ]
