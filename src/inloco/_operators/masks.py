"""Reading, writing and reducing through a bool mask.

Element-wise work on what a mask selects is done on all elements where they lie, if its result is only
written back or reduced. Nothing is moved then, and nothing need be counted.
"""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base import guards
from inloco._base.errors import BoundsError
from inloco._base.symbolic import Shape, product
from inloco._graph import build, nodes
from inloco._graph.elements import identity_of
from inloco._graph.nodes import Node
from inloco._graph.selection import Selection, without_tests
from inloco._tracing.counts import fitted, may_equal
from inloco._tracing.operands import stretch, stretch_assigned
from inloco._tracing.selections import select, selection_of
from inloco._tracing.tensor import Tensor


class Masked:
    """`x` with a mask over its axes from `axis` on."""

    def __init__(self, x: Tensor, mask: Tensor, axis: int) -> None:
        end = axis + mask.ndim
        if not all(map(may_equal, mask.sizes, x.sizes[axis:end])):
            raise BoundsError(
                f"a mask of shape {guards.spell(mask.sizes)} does not fit shape {guards.spell(x.sizes)}"
                + f" from axis {axis} on" * bool(axis)
            )
        self._x, self._axis, self._mask = x, axis, mask.node
        for number, size in enumerate(x.sizes[axis:end]):
            self._mask = fitted(self._mask, number, size, kind=BoundsError)
        self._before, self._after = x.sizes[:axis], x.sizes[end:]

    def merged(self) -> Tensor:
        """A view with one axis for those of the mask."""
        shape = (*self._before, product(self._mask.shape), *self._after)
        return self._x.viewed(build.reshape(self._x.node, shape))

    def positions(self) -> Tensor:
        """Along that axis."""
        return Tensor(select(self._mask).positions)

    def read(self, place: int) -> Tensor:
        """The selected elements lie along axis `place` of the result."""
        picked = select(self._mask).picked(self.merged().node, self._axis)
        return Tensor(_moved(picked, self._axis, place))

    def write(self, value: Tensor, place: int) -> None:
        others = (*self._before, *self._after)
        own = value.ndim - len(others) - 1 + place
        if own < 0 or value.sizes[own] == 1:
            same = _moved(stretch_assigned(value, (*others[:place], 1, *others[place:])), place, self._axis)
            ones = (1,) * len(self._mask.shape)
            self._blend(
                stretch(Tensor(build.reshape(same, (*self._before, *ones, *self._after))), self._x.sizes)
            )
            return
        selection = select(self._mask)
        shape = (*others[:place], selection.count, *others[place:])
        source = _moved(stretch_assigned(value, shape), place, self._axis)
        if guards.has_counts(selection.count) and (whole := selection.expanded(source)):
            self._blend(build.reshape(whole, self._x.sizes))
        else:
            self.merged().scatter(source, selection.index(source.shape, self._axis))

    def _blend(self, new: Node) -> None:
        x, every = self._x, nodes.axes(self._x.ndim)
        mask = build.view(self._mask, x.sizes, every[self._axis :][: len(self._mask.shape)])
        if x.position is None:
            x.assign(Tensor(build.apply("where", mask, new, x.node)))
        else:
            # A checked run tests an input that has been updated where it is next read.
            x.scatter(build.apply("where", mask, new, without_tests(x.node)), every)


def _moved(node: Node, source: int, destination: int) -> Node:
    order = [each for each in range(len(node.shape)) if each != source]
    order.insert(destination, source)
    return build.transpose(node, order)


def reduced(operation: str, source: Node, axes: Sequence[int]) -> Node:
    """`build.reduce`. Along a selection it takes the identity for what the mask leaves out."""
    for axis in axes:
        selection = selection_of(build.shape_of(source)[axis])
        if selection and (whole := selection.expanded(source)):
            return _masked_reduction(operation, whole, axes, selection, axis)
    return build.reduce(operation, source, axes)


def _masked_reduction(
    operation: str, whole: Node, axes: Sequence[int], selection: Selection, axis: int
) -> Node:
    shape = build.shape_of(whole)
    identity = build.full(shape, identity_of(operation, whole.dtype), whole.dtype)
    terms = build.apply("where", selection.spread(shape, axis), whole, identity)
    # With the mask's own axes again, strided operands need no division.
    parts: list[Shape] = [selection.shape if number == axis else (size,) for number, size in enumerate(shape)]
    owners = [number for number, part in enumerate(parts) for _ in part]
    split = build.reshape(terms, [size for part in parts for size in part])
    result = build.reduce(operation, split, [number for number, owner in enumerate(owners) if owner in axes])
    return build.reshape(result, [1 if number in axes else size for number, size in enumerate(shape)])
