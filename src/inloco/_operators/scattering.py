"""ONNX's gathers and scatters by element and by tuple. Scatters give a new tensor."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from inloco._artifact.checks import EMPTY_AXIS
from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT64, INT64, UINT8, UINT64
from inloco._base.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from inloco._base.symbolic import Integer, Shape
from inloco._graph import build, nodes
from inloco._graph.elements import on_bools
from inloco._graph.nodes import Node
from inloco._graph.sequences import Accumulation
from inloco._operators.definition import operator
from inloco._operators.indexing import as_positions
from inloco._operators.types import ones_like
from inloco._operators.validation import check_shape, has_shape
from inloco._tracing.number import as_int
from inloco._tracing.operands import as_tensor, check_same_kind, one_axis
from inloco._tracing.tensor import Tensor

OPERATIONS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
REDUCTIONS = ("none", *OPERATIONS, "mean")
# For each axis of the data: an axis of the updates, or positions in the shape of the updates.
Places = Sequence[Integer | Node]


def scatter(
    x: Tensor, places: Places, updates: Tensor, reduction: str = "none", in_order: bool = True
) -> Tensor:
    """Unless `in_order`, floats that meet may be summed in pieces, which threads can share."""
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ArgumentError(f"reduction must be one of {', '.join(map(repr, REDUCTIONS))}, not {reduction!r}")
    check_same_kind(updates.dtype, x.dtype)
    updates = as_tensor(updates, x.dtype)
    if build.is_empty(updates.sizes):
        return Tensor(build.apply("copy", x.node))
    if build.is_empty(x.sizes):
        raise BoundsError(EMPTY_AXIS)
    if reduction == "mean":
        return _mean(x, places, updates)
    positions = {axis: entry for axis, entry in enumerate(places) if isinstance(entry, Node)}
    later_axes = map(nodes.axis, count(updates.ndim))
    index = tuple(next(later_axes) if isinstance(entry, Node) else entry for entry in places)
    limits = tuple(x.sizes[axis] for axis in positions)
    if reduction == "none":
        # The copy leaves an argument of a jitted function as it was.
        base = build.apply("copy", x.node)
        return Tensor(build.update(base, updates.node, index, [*positions.values()], limits))
    operation, wide = OPERATIONS[reduction], dtypes.widened(x.dtype)
    if x.dtype == BOOL:
        operation, wide = on_bools(operation), UINT8
    operands = (as_tensor(x, wide).node, as_tensor(updates, wide).node, *positions.values())
    node = Accumulation(wide, x.sizes, operands, operation, index, limits, in_order)
    return as_tensor(Tensor(node), x.dtype)


def _mean(x: Tensor, places: Places, updates: Tensor) -> Tensor:
    if x.dtype == BOOL:
        raise DTypeError("bool elements have no mean")
    wide = FLOAT64 if dtypes.is_float(x.dtype) else UINT64 if x.dtype == UINT64 else INT64
    base, values = as_tensor(x, wide), as_tensor(updates, wide)
    counts = scatter(ones_like(base), places, ones_like(values), "add")
    if x.dtype.itemsize < 8 or wide == FLOAT64:
        total = scatter(base, places, values, "add")
        return as_tensor(total / counts if wide == FLOAT64 else total // counts, x.dtype)
    # The sum may not fit 64 bits, so each term is divided first.
    shares = Tensor(build.gather(counts.node, places, values.sizes))
    remainders = scatter(base % counts, places, values % shares, "add")
    return scatter(base // counts, places, values // shares, "add") + remainders // counts


@operator
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    """`x` with each update at the position that `indices` names along `axis`. Of several, the last wins,
    or all join the old element in order, by `reduction` "add", "mul", "max", "min" or "mean"."""
    axis = one_axis(axis, x.ndim)
    if (
        indices.ndim != x.ndim
        or not has_shape(updates, indices.sizes)
        or any(guards.is_less(x.sizes[each], indices.sizes[each]) for each in range(x.ndim) if each != axis)
    ):
        raise ShapeError(
            f"indices of shape {guards.spell(indices.sizes)} and updates of shape "
            f"{guards.spell(updates.sizes)} do not fit shape {guards.spell(x.sizes)}"
        )
    places: list[Integer | Node] = list(nodes.axes(x.ndim))
    places[axis] = as_positions(indices).node
    return scatter(x, places, updates, reduction)


def _tuple_places(x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Places, Shape]:
    """Where the tuples in the last axis of `indices` point, and the shape of what they pick."""
    depth = guards.specialise(indices.sizes[-1]) if indices.ndim else 0
    if (
        not 0 <= batch_dims < indices.ndim
        or batch_dims + depth > x.ndim
        or not all(map(guards.must_equal, x.sizes[:batch_dims], indices.sizes))
    ):
        batches = f" with batch_dims={batch_dims}" if batch_dims else ""
        raise ShapeError(
            f"indices of shape {guards.spell(indices.sizes)} do not fit {guards.spell(x.sizes)}{batches}"
        )
    shape = build.settle([*indices.sizes[:-1], *x.sizes[batch_dims + depth :]])
    every, tuples, outer = nodes.axes(len(shape)), as_positions(indices).node, indices.ndim - 1
    positions = [build.view(tuples, shape, (*every[:outer], entry)) for entry in range(depth)]
    return [*every[:batch_dims], *positions, *every[outer:]], shape


@operator
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """The slices that the tuples in the last axis of `indices` name, after `batch_dims` shared axes."""
    places, shape = _tuple_places(x, indices, as_int(batch_dims))
    if not any(isinstance(entry, Node) for entry in places):
        raise ShapeError("its index tuples are empty")
    return Tensor(build.gather(x.node, places, shape))


@operator
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """`x` with updates to the slices that `gather_nd` would read; `reduction` as for `scatter_elements`."""
    places, shape = _tuple_places(x, indices)
    check_shape("updates", updates, shape)
    if any(isinstance(entry, Node) for entry in places):
        return scatter(x, places, updates, reduction)
    # An empty tuple names the whole, which is the only slice of a new axis.
    lifted = Tensor(build.reshape(x.node, (1, *x.sizes)))
    result = scatter(lifted, [build.full(shape, 0, INT64), *places], updates, reduction)
    return Tensor(build.reshape(result.node, x.sizes))
