"""Operators that read or write at positions from tensors."""

from inloco._base import dtypes, guards
from inloco._base.dtypes import INT64
from inloco._base.errors import ModelError, ShapeError
from inloco._base.symbolic import Integer, product
from inloco._graph import build, nodes
from inloco._graph.nodes import Node
from inloco._models.arguments import Converter, checked_axis, chosen, one_integer
from inloco._onnx.tensors import element_type
from inloco._operators import scattering
from inloco._operators.arithmetic import minimum
from inloco._operators.formulas import diagonals, formula, iota
from inloco._operators.logic import where
from inloco._operators.placing import one_hot, reverse_prefixes
from inloco._operators.validation import has_shape
from inloco._operators.views import expand_dims, ravel
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor


def _reduction(name: str, opset: int) -> str:
    known = scattering.REDUCTIONS[: 3 if opset < 18 else 5 if opset < 29 else None]
    return chosen("reduction", name, {each: each for each in known})


def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, opset: int, reduction: str = "none"
) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    return scattering.scatter_elements(x, indices, updates, axis, _reduction(reduction, opset))


def _scatter_tuples(
    x: Tensor, indices: Tensor, updates: Tensor, *, opset: int, reduction: str = "none"
) -> Tensor:
    return scattering.scatter_nd(x, indices, updates, _reduction(reduction, opset))


def _for_each_member(values: Tensor, name: str, x: Tensor, batch_axis: int) -> Tensor:
    """One value for each member of the batch, in the shape of `x`."""
    if not has_shape(values, [x.sizes[batch_axis]]):
        raise ShapeError(
            f"{name} of shape {guards.spell(values.sizes)} does not fit shape {guards.spell(x.sizes)}"
        )
    return Tensor(build.view(values.node, x.sizes, [nodes.axis(batch_axis)]))


def _write_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    axis = checked_axis(axis, cache.ndim)
    is_circular = chosen("mode", mode, {"linear": False, "circular": True})
    if not axis:
        raise ModelError("its axis cannot be that of the batch")
    if update.ndim != cache.ndim or not all(
        (guards.is_at_most if number == axis else guards.must_equal)(size, cache.sizes[number])
        for number, size in enumerate(update.sizes)
    ):
        raise ShapeError(
            f"an update of shape {guards.spell(update.sizes)} does not fit {guards.spell(cache.sizes)}"
        )
    places: list[Integer | Node] = list(nodes.axes(cache.ndim))
    if starts is not None:
        length = formula(cache.sizes[axis])
        # A negative start would otherwise count from the end, and a huge one wrap round.
        starts = starts % length if is_circular else where(starts < 0, -1 - length, minimum(starts, length))
        positions = _for_each_member(starts, "write_indices", update, 0) + iota(update.sizes, axis)
        places[axis] = (positions % length if is_circular else positions).node
    return scattering.scatter(cache, places, update)


def _reverse_sequences(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    if x.ndim < 2 or {batch_axis, time_axis} != {0, 1}:
        raise ModelError(f"it cannot have batch_axis {batch_axis} and time_axis {time_axis} at rank {x.ndim}")
    lengths = _for_each_member(lengths, "sequence_lens", x, batch_axis)
    # A negative length fails the run, as one that is too great does.
    return reverse_prefixes(x, where(lengths < 0, formula(x.sizes[time_axis] + 1), lengths), time_axis)


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int, opset: int) -> Tensor:
    axis, count = checked_axis(axis, indices.ndim + 1), one_integer(depth, "depth")
    if guards.is_less(count, 0):
        raise ShapeError(f"depth cannot be {guards.example(count)}")
    if not guards.must_equal(product(values.sizes), 2):
        raise ShapeError(f"values must have two elements, not shape {guards.spell(values.sizes)}")
    given = expand_dims(as_tensor(indices, INT64) if dtypes.is_float(indices.dtype) else indices, axis)
    return where(one_hot(given, count, axis, counts_from_end=opset >= 11), ravel(values)[1], ravel(values)[0])


def _eye(x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    if x.ndim != 2:
        raise ModelError(f"it needs 2 axes, not {x.ndim}")
    return as_tensor(diagonals(x.sizes) == k, x.dtype if dtype is None else element_type(dtype))


CONVERTERS: dict[str, Converter] = {
    "EyeLike": _eye,
    "GatherND": scattering.gather_nd,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequences,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_tuples,
    "TensorScatter": _write_cache,
}
