"""The position of a maximum or minimum, as two reductions: the extreme, then the first place that has it."""

from collections.abc import Sequence

from inloco._base import dtypes, guards
from inloco._base.dtypes import INT32, INT64
from inloco._base.symbolic import dot, packed_strides, product
from inloco._graph import build, nodes
from inloco._graph.nodes import Map, Node, Reduce


def position_of(operation: str, source: Node, axes: Sequence[int], is_last: bool = False) -> Node:
    """Row-major within `axes`, which are in order. A NaN counts as an extreme."""
    shape = build.shape_of(source)
    extreme = build.broadcast(build.reduce(operation, source, axes), shape)
    is_extreme = build.apply(
        "or", build.apply("equal", source, extreme), build.apply("not_equal", source, source)
    )
    sizes = tuple(shape[axis] for axis in axes)
    # Narrow positions fill twice the lanes, and have a minimum instruction of their own.
    dtype = INT32 if guards.is_always_at_most(product(sizes), 2**31 - 1) else INT64
    positions = build.cast(build.formula(shape, dot(map(nodes.axis, axes), packed_strides(sizes))), dtype)
    nowhere = build.full(shape, -1 if is_last else dtypes.integer_range(dtype)[1], dtype)
    candidates = build.apply("where" if is_last else "candidate", is_extreme, positions, nowhere)
    return build.cast(build.reduce("maximum" if is_last else "minimum", candidates, axes), INT64)


def searched(reduction: Reduce) -> tuple[str, Node] | None:
    """The operation and the source, if this is the second reduction of a first position."""
    match reduction.operands[0]:
        case Map(operation="candidate", operands=(Map(operands=(Map(operands=(source, extreme)), _)), *_)):
            first = nodes.beneath_views(extreme)
            return (first.operation, source) if isinstance(first, Reduce) else None
    return None
