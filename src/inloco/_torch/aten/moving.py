"""Operators that move elements, or show them in another shape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from inloco._base import guards
from inloco._base.dtypes import DType
from inloco._base.errors import UnsupportedError
from inloco._base.symbolic import dot, product
from inloco._graph import build, nodes
from inloco._operators import joining, padding, rearranging, types, views
from inloco._operators.formulas import flat_positions
from inloco._operators.library.diagonals import diagonal
from inloco._operators.scattering import scatter
from inloco._operators.validation import check_shape
from inloco._torch.aten.promotion import converted, fitting
from inloco._torch.nodes import example, root
from inloco._torch.sizes import expression, memory_order
from inloco._tracing.fills import overlaid
from inloco._tracing.number import as_size
from inloco._tracing.operands import as_sizes, one_axis, stretched
from inloco._tracing.tensor import Tensor


def reshape(x: Tensor, _: Any, result_shape: Sequence[Any]) -> Any:
    return views.reshape(x, result_shape)


def reinterpret(x: Tensor, dtype: DType) -> Any:
    if dtype.itemsize != x.dtype.itemsize or "b" in (dtype.kind, x.dtype.kind):
        raise UnsupportedError(f"{x.dtype} cannot be shown as {dtype}")
    return types.bitcast(x, dtype)


def _along(x: Tensor, dim: int, entry: Any) -> Any:
    return x[(*[slice(None)] * one_axis(dim, x.ndim), entry, ...)]


def sliced(x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Any:
    return _along(x, dim, slice(start, end, step))


def _written(x: Tensor, view: Tensor, source: Tensor) -> Tensor:
    """`x`, but with `source` where the view of it lies."""
    check_shape("the source", source, view.sizes)
    value = converted(source, x.dtype).node
    if view.node is x.node or build.is_empty(view.sizes):
        return Tensor(value) if view.node is x.node else x
    if not (isinstance(view.node, nodes.View) and view.node.operands[0] is x.node):
        raise UnsupportedError("its position is known only at run time")
    index = view.node.index
    return Tensor(overlaid(x.node, value, index) or build.update(types.copy(x).node, value, index))


def _memory(x: Tensor, offset: Any, node: Any) -> tuple[Tensor, list[int], int]:
    """The elements in the order of PyTorch's memory; the axes in that order; and `offset` within them."""
    operand = example(node.args[0])
    order, own_offset = memory_order(operand), expression(operand.storage_offset())
    # No guard covers where an input starts in its storage.
    is_known = offset is None or (root(node.args[0]).op == "call_function" and own_offset == 0)
    if order is None or not is_known:
        raise UnsupportedError("it may read its operand's storage beyond the operand")
    return views.ravel(views.transpose(x, order)), order, offset or 0


def _strided(memory: Tensor, size: Sequence[Any], stride: Sequence[Any], offset: Any) -> Tensor:
    shape, strides, (start,) = map(as_sizes, (size, stride, offset))
    last = start + dot((each - 1 for each in shape), strides)
    if not build.is_empty(shape) and not guards.is_less(last, memory.sizes[0]):
        raise UnsupportedError("it reads its operand's storage beyond the operand")
    return Tensor(build.view(memory.node, shape, [start + dot(nodes.axes(len(shape)), strides)]))


def as_strided(x: Tensor, size: Any, stride: Any, offset: Any, node: Any) -> Any:
    memory, _, offset = _memory(x, offset, node)
    return _strided(memory, size, stride, offset)


def as_strided_scatter(x: Tensor, source: Tensor, size: Any, stride: Any, offset: Any, node: Any) -> Any:
    memory, order, offset = _memory(x, offset, node)
    written = _written(memory, _strided(memory, size, stride, offset), source)
    return views.moveaxis(written.reshaped([x.sizes[axis] for axis in order]), range(x.ndim), order)


def unfold(x: Tensor, dim: int, size: Any, step: Any, result_shape: Sequence[Any]) -> Any:
    *index, within = nodes.axes(x.ndim + 1)
    if x.ndim:
        index[dim] = index[dim] * as_size(step) + within
    return Tensor(build.view(x.node, as_sizes(result_shape), index))


def concatenate(tensors: Sequence[Tensor], dim: int, result_type: DType, result_shape: Sequence[Any]) -> Any:
    """An empty vector may stand among tensors of any rank."""
    pieces = [converted(each, result_type) for each in tensors if each.ndim == len(result_shape)]
    return joining.concatenate(pieces, dim) if len(result_shape) > 1 else joining.concatenate(pieces)


def _amounts(pad: Sequence[Any]) -> dict[int, Any]:
    return {-1 - number: pair for number, pair in enumerate(zip(pad[::2], pad[1::2], strict=True))}


def bordered(mode: str, x: Tensor, pad: Sequence[Any]) -> Tensor:
    """Negative amounts crop last, so a border may show elements that are cropped."""
    wider = padding.pad(x, _amounts([max(each, 0) for each in pad]), mode)
    return padding.pad(wider, _amounts([min(each, 0) for each in pad]), "edge")


def bordered_backward(mode: str, grad: Tensor, x: Tensor, pad: Sequence[Any]) -> Any:
    zeros = Tensor(build.full([product(x.sizes)], 0, grad.dtype))
    return scatter(zeros, [bordered(mode, flat_positions(x.sizes), pad).node], grad, "add").reshaped(x.sizes)


_BORDERS = {
    f"{name}_pad{rank}d": mode
    for name, mode in (("reflection", "reflect"), ("replication", "edge"))
    for rank in (1, 2, 3)
}

CONVERTERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "lift_fresh_copy"), lambda x: x),
    **dict.fromkeys(
        ("_to_copy", "prims::convert_element_type"), lambda x, dtype, result_type: converted(x, result_type)
    ),
    "copy": lambda x, source: stretched(converted(source, x.dtype), x.sizes),
    **dict.fromkeys(("view", "squeeze.dims", "unsqueeze"), reshape),
    "view.dtype": reinterpret,
    "permute": lambda x, dims: views.transpose(x, dims),
    "expand": lambda x, size, implicit, result_shape: views.broadcast_to(x, result_shape),
    "slice": sliced,
    "select.int": _along,
    "diagonal": lambda x, offset, first, second: diagonal(x, offset, first, second),
    "as_strided": as_strided,
    "slice_scatter": lambda x, source, dim, start, end, step: _written(
        x, sliced(x, dim, start, end, step), source
    ),
    "select_scatter": lambda x, source, dim, index: _written(x, _along(x, dim, index), source),
    "diagonal_scatter": lambda x, source, offset, first, second: _written(
        x, diagonal(x, offset, first, second), source
    ),
    "as_strided_scatter": as_strided_scatter,
    "unfold": unfold,
    "split_with_sizes": lambda x, sizes, dim: joining.split_into(x, dim % x.ndim, list(map(as_size, sizes))),
    "cat": concatenate,
    "repeat": views.tile,
    "flip": lambda x, dims: views.flip(x, dims) if x.ndim else x,
    "tril": lambda x, offset: rearranging.tril(x, offset),
    "triu": lambda x, offset: rearranging.triu(x, offset),
    "constant_pad_nd": lambda x, pad, value: padding.pad(
        x, _amounts(pad), "constant", fitting(value, x.dtype)
    ),
    **{name: partial(bordered, mode) for name, mode in _BORDERS.items()},
    **{f"{name}_backward": partial(bordered_backward, mode) for name, mode in _BORDERS.items()},
}
