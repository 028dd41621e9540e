"""A branch on data, inside one plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from inloco._base import guards
from inloco._base.dtypes import INT64
from inloco._base.errors import ShapeError
from inloco._graph import build, scan_loop
from inloco._operators.logic import where
from inloco._tracing.tensor import Tensor

Case = Callable[[], Sequence[Tensor]]


def cond(flag: Tensor, if_true: Case, if_false: Case) -> list[Tensor]:
    """The results of one of two functions, by a single bool. Both are traced, and only that one runs."""
    pairs = list(zip(_only_if(flag, if_true), _only_if(~flag, if_false), strict=True))
    for one, other in pairs:
        if (one.dtype, one.ndim) != (other.dtype, other.ndim) or not all(
            map(guards.is_equal, one.sizes, other.sizes)
        ):
            raise ShapeError(
                f"one branch gives {one.dtype} {guards.spell(one.sizes)}, "
                f"and the other {other.dtype} {guards.spell(other.sizes)}"
            )
    return [one if one.node is other.node else where(flag, one, other) for one, other in pairs]


def _only_if(flag: Tensor, case: Case) -> list[Tensor]:
    """Where the flag is false, their elements are undefined."""
    word = build.cast(flag.node, INT64)
    start = scan_loop.placeholder(INT64, ())
    results = [each.node for each in case()]
    own = list(dict.fromkeys(each for each in results if each.number > start.number))
    stacks = scan_loop.repeat(1, [(start, word, 0)], [(each, 1) for each in own], scan_loop.Branch)
    made = {old: build.reshape(new, old.shape) for old, new in zip(own, stacks, strict=True)}
    return [Tensor(made.get(each, each)) for each in results]
