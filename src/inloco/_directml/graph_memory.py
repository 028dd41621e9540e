"""Reading a tensor under another description, as if it had been written to a buffer in between.

No such buffer is made: the reader's positions become index formulas into the writer's tensor.
"""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import DType
from inloco._base.errors import AliasingError, ShapeError
from inloco._base.symbolic import Integer, dot, step, substitute
from inloco._dispatch.descriptions import TensorDesc
from inloco._graph import build, nodes
from inloco._graph.nodes import Index, Node, bounded_axes
from inloco._runtime.aliasing import overlaps_itself

_SPAN_LIMIT = 2**32 - 1


class Layout(NamedTuple):
    """Strides count elements, and are 0 where the size is 1."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: TensorDesc) -> "Layout":
        shape = tuple(map(int, tensor.shape))
        strides = tensor.strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        steps = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
        return Layout(tensor.dtype, shape, tuple(steps))

    @property
    def length(self) -> int:
        """The elements from its first to its last, gaps included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def bit_count(self) -> int:
        return self.length * dtypes.bit_width(self.dtype)

    @property
    def order(self) -> list[int]:
        """The axes that have several elements, outermost first."""
        axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        return sorted(axes, key=lambda axis: -self.strides[axis])

    @property
    def is_nested(self) -> bool:
        """Whether each axis steps over all that the axes inside it reach."""
        reach = 1
        for axis in reversed(self.order):
            if self.strides[axis] < reach:
                return False
            reach += (self.shape[axis] - 1) * self.strides[axis]
        return True

    @property
    def is_dense(self) -> bool:
        return self.is_nested and self.length == math.prod(self.shape)


def _total_size(bit_count: int) -> int:
    """In bytes."""
    return -(-bit_count // 32) * 4


def check_total_sizes(writer: TensorDesc, reader: TensorDesc) -> None:
    """DirectML wants one TotalTensorSizeInBytes at both ends of an edge.

    A `TensorDesc` does not state it. Without strides it is the minimum. With them a reader may leave the
    end unread, and a writer may end in a gap.
    """
    source, target = Layout.of(writer), Layout.of(reader)
    if source.length > _SPAN_LIMIT:
        raise ShapeError(f"{writer} spans more than 2**32 - 1 elements")
    written, read = _total_size(source.bit_count), _total_size(target.bit_count)
    rows = max(size * stride for size, stride in zip(source.shape, source.strides, strict=True))
    is_short = read < written and reader.strides is None
    if is_short or read > max(written, _total_size(rows * dtypes.bit_width(source.dtype))):
        raise ShapeError(
            f"its ends differ in total size: {written} bytes are given as {writer}, "
            f"and {read} are read as {reader}"
        )
    if source != target and not source.is_nested and _is_written_twice(source):
        raise AliasingError(f"the elements of {writer} overlap, so it cannot be read as {reader}")


def _is_written_twice(layout: Layout) -> bool:
    # Only the strides are looked at.
    return overlaps_itself(
        np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), layout.shape, layout.strides, writeable=False)
    )


def reinterpreted(node: Node, source: Layout, target: Layout) -> Node:
    """`node`, laid out as `source` and read as `target`. What was not written reads as 0."""
    if source == target:
        return node
    if not source.is_nested:
        flat = Layout(source.dtype, (source.length,), (1,))
        place = dot(nodes.axes(len(source.shape)), source.strides)
        node, source = build.update(build.full(flat.shape, 0, flat.dtype), node, [place]), flat
    # Broadcasting comes last, so that the compiler sees it for what it is.
    distinct = tuple(size if stride else 1 for size, stride in zip(target.shape, target.strides, strict=True))
    return build.broadcast(_converted(node, source, target._replace(shape=distinct)), target.shape)


def _converted(node: Node, source: Layout, target: Layout) -> Node:
    """Narrow elements lie in a wide one with the least significant first."""
    offset, old, new = _offset(target), dtypes.bit_width(source.dtype), dtypes.bit_width(target.dtype)
    if old == new:
        is_rearranged = source.is_dense and target.is_dense and source.length == target.length
        inverse = _over_axes(_located(_offset(source), target)[0], source) if is_rearranged else None
        return _bitcast(_read(node, source, target, offset, inverse), target.dtype)
    bits, count = min(old, new), max(old, new) // min(old, new)
    narrow, wide = dtypes.as_dtype(f"uint{bits}"), dtypes.as_dtype(f"uint{bits * count}")
    if old > new:
        words = _bitcast(_read(node, source, target, offset // count), wide)
        (shift,) = _over_axes((offset % count * bits,), target)
        shifted = build.apply("shift_right", words, build.cast(build.formula(target.shape, shift), wide))
        return _bitcast(build.cast(shifted, narrow), target.dtype)
    parts = (
        build.apply(
            "shift_left",
            build.cast(_bitcast(_read(node, source, target, offset * count + number), narrow), wide),
            build.full(target.shape, number * bits, wide),
        )
        for number in range(count)
    )
    return _bitcast(reduce(lambda low, high: build.apply("or", low, high), parts), target.dtype)


def _bitcast(node: Node, dtype: DType) -> Node:
    return node if node.dtype == dtype else build.apply("bitcast", node, dtype=dtype)


def _read(node: Node, source: Layout, target: Layout, offset: Integer, inverse: Index | None = None) -> Node:
    """For each position of `target`, the element of `node` that lies at `offset`."""
    index, is_written = _located(offset, source)
    view = build.view(node, target.shape, _over_axes(index, target), inverse)
    (condition,) = _over_axes((is_written,), target)
    return build.choose(condition, view, build.full(target.shape, 0, node.dtype))


def _located(offset: Integer, layout: Layout) -> tuple[Index, Integer]:
    """The index of the element at `offset`, and 1 if there is one there, or else any index and 0."""
    index: list[Integer] = [0] * len(layout.shape)
    is_inside: Integer = 1
    rest, is_dense = offset, layout.is_dense
    for number, axis in enumerate(layout.order):
        position, size = rest // layout.strides[axis], layout.shape[axis]
        rest = rest - position * layout.strides[axis]
        if is_dense and number:
            index[axis] = position
        else:
            is_beyond = step(position - size)
            index[axis] = position + (size - 1 - position) * is_beyond
            is_inside = is_inside * (1 - is_beyond)
    return tuple(index), is_inside * step(-rest)


def _offset(layout: Layout) -> Integer:
    return dot(bounded_axes(layout.shape), layout.strides)


def _over_axes(formulas: Index, layout: Layout) -> Index:
    axes = {each: nodes.axis(axis) for axis, each in enumerate(bounded_axes(layout.shape)) if each != 0}
    return tuple(substitute(formula, axes) for formula in formulas)
