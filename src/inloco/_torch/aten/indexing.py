"""Gathers and scatters. As in eager PyTorch, only some count a negative position from the end."""

from collections.abc import Callable, Sequence
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, INT64, UINT8
from inloco._base.errors import BoundsError, ShapeError, UnsupportedError
from inloco._base.symbolic import Shape
from inloco._graph import build, nodes
from inloco._graph.elements import identity_of
from inloco._operators.indexing import from_start, gather_along, lookup_index, take
from inloco._operators.logic import where
from inloco._operators.scattering import OPERATIONS, Places, scatter
from inloco._operators.types import full_like, ones_like
from inloco._operators.validation import check_rank, check_shape
from inloco._operators.views import moveaxis, ravel
from inloco._torch.aten.promotion import converted, fitting, is_constant, with_axis
from inloco._tracing.operands import Operand, as_tensor, one_axis, stretch_assigned, stretched, widened
from inloco._tracing.tensor import Tensor

_REDUCTIONS = {"sum": "add", "mean": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (BOOL, UINT8)


def _by_axis(indices: Sequence[Tensor | None]) -> tuple[dict[int, Tensor], int]:
    """And the place of the indices' own axes: at the front, unless they stand together."""
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if any(map(_is_mask, given.values())):
        raise UnsupportedError("the number of elements that a mask selects depends on data")
    return given, min(given) if max(given) - min(given) < len(given) else 0


def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    if len(indices) > x.ndim:
        raise BoundsError(f"{len(indices)} indices are too many for shape {guards.spell(x.sizes)}")
    values = converted(values, x.dtype)
    (axis, mask), *others = ((axis, each) for axis, each in enumerate(indices) if each is not None)
    if _is_mask(mask) and not others and all(size == 1 for size in values.sizes):
        check_shape("the mask", mask, x.sizes[axis : axis + mask.ndim])
        mask, value = mask.reshaped([*mask.sizes, *[1] * (x.ndim - axis - mask.ndim)]), values.reshaped([])
        return where(mask, x + value if accumulate else value, x)
    places, shape = lookup_index(x, *_by_axis(indices))
    values = Tensor(stretch_assigned(values, shape))
    if accumulate and axis == 2 and len(others) + 3 == x.ndim:
        # As in the gradient of a resize. With its channels last, a whole pixel is added at once.
        return moveaxis(index_put(moveaxis(x, 1, -1), indices[1:], moveaxis(values, 1, -1), True), -1, 1)
    return scatter(x, places, values, "add" if accumulate else "none")


def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Any:
    check_shape("the source", ravel(source), ravel(index).sizes)
    return index_put(ravel(x), [ravel(index)], ravel(source), accumulate).reshaped(x.sizes)


def index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    check_rank("the index", index, 0, 1)
    rows = with_axis(x)
    axis = one_axis(dim, rows.ndim)
    result = gather_along(rows, {axis: from_start(with_axis(index))}, axis)
    return result if x.ndim else result.reshaped([])


def _check_covers(x: Tensor, index: Tensor, but: int | None = None) -> None:
    axes = (axis for axis in range(x.ndim) if axis != but)
    if x.ndim != index.ndim or any(guards.is_less(x.sizes[axis], index.sizes[axis]) for axis in axes):
        raise ShapeError(f"an index of shape {guards.spell(index.sizes)} exceeds {guards.spell(x.sizes)}")


def _element_places(x: Tensor, dim: int, index: Tensor) -> Places:
    axis = one_axis(dim, x.ndim)
    _check_covers(x, index, axis)
    return [from_start(index).node if each == axis else nodes.axis(each) for each in range(x.ndim)]


def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Any:
    if build.is_empty(index.sizes):
        return index
    rows, positions = with_axis(x), with_axis(index)
    gathered = build.gather(rows.node, _element_places(rows, dim, positions), positions.sizes)
    return Tensor(gathered).reshaped(index.sizes)


def _scattered(x: Tensor, places: Places, updates: Tensor, reduce: str, include_self: bool) -> Tensor:
    reduction, rows = _REDUCTIONS.get(reduce, reduce), with_axis(x)
    if not include_self:
        neutral = identity_of(OPERATIONS[reduction], UINT8 if x.dtype == BOOL else x.dtype)
        rows = scatter(rows, places, full_like(updates, neutral))
    if reduce != "mean":
        return scatter(rows, places, updates, reduction).reshaped(x.sizes)
    counts = _scattered(ones_like(rows, INT64), places, ones_like(updates, INT64), "sum", include_self)
    totals = scatter(widened(rows), places, updates, reduction)
    means = totals / as_tensor(counts, totals.dtype) if dtypes.is_float(x.dtype) else totals // counts
    return as_tensor(means, x.dtype).reshaped(x.sizes)


def scatter_elements(
    x: Tensor, dim: int, index: Tensor, source: Operand, reduce: str = "none", include_self: bool = True
) -> Any:
    """The source is a number, or at least as large as the index along each axis."""
    if build.is_empty(index.sizes):
        return x
    index, values = with_axis(index), fitting(source, x.dtype)
    if isinstance(source, Tensor):
        _check_covers(with_axis(source), index)
    updates = Tensor(build.view(values.node, index.sizes, nodes.axes(values.ndim)))
    return _scattered(x, _element_places(with_axis(x), dim, index), updates, reduce, include_self)


def _slice_places(x: Tensor, dim: int, positions: Tensor) -> tuple[Places, Shape]:
    check_rank("the index", positions, 0, 1)
    rows = with_axis(x)
    axis = one_axis(dim, rows.ndim)
    return lookup_index(rows, {axis: with_axis(positions)}, axis)


def scatter_slices(
    x: Tensor, dim: int, positions: Tensor, source: Tensor, reduce: str = "none", include_self: bool = True
) -> Any:
    places, shape = _slice_places(x, dim, positions)
    check_shape("the source", with_axis(source), shape)
    return _scattered(x, places, with_axis(source), reduce, include_self)


def index_fill(x: Tensor, dim: int, index: Tensor, value: Operand) -> Any:
    places, shape = _slice_places(x, dim, index)
    return _scattered(x, places, stretched(fitting(value, x.dtype), shape), "none", True)


def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Any:
    is_one = is_constant(alpha, 1)
    return scatter_slices(
        x, dim, from_start(index), source if is_one else source * fitting(alpha, x.dtype), "sum"
    )


CONVERTERS: dict[str, Callable[..., Any]] = {
    "index": lambda x, indices: gather_along(x, *_by_axis(indices)),
    "index_put": index_put,
    "take": lambda x, index: take(x, index),
    "put": put,
    "index_select": index_select,
    "gather": gather,
    **dict.fromkeys(
        ("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two"),
        scatter_elements,
    ),
    "scatter_add": lambda x, dim, index, source: scatter_elements(x, dim, index, source, "sum"),
    "index_add": index_add,
    "index_copy": lambda x, dim, index, source: scatter_slices(x, dim, from_start(index), source),
    "index_reduce": lambda x, dim, index, source, reduce, include_self: scatter_slices(
        x, dim, from_start(index), source, reduce, include_self
    ),
    **dict.fromkeys(("index_fill.int_Scalar", "index_fill.int_Tensor"), index_fill),
}
