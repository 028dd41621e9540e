"""The stand-in for an array inside a traced function.

Nodes never change; a tensor is a handle to its latest node. A view keeps a link to the tensor it
shows, so that a write through either is seen by both.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NoReturn

from inloco._base import guards
from inloco._base.dtypes import DType
from inloco._base.errors import AliasingError, ArgumentError, ShapeError
from inloco._base.symbolic import (
    Integer,
    Quotient,
    Shape,
    Symbol,
    atoms,
    dot,
    loop_variable,
    packed_strides,
    product,
    slope,
)
from inloco._graph import build, nodes
from inloco._graph.nodes import Index, Node
from inloco._tracing.number import size_number
from inloco._tracing.protocols import OPERATORS, Arithmetic, call_numpy, forward
from inloco._tracing.trace import check_is_current, current_trace, operating


class Tensor(Arithmetic):
    __slots__ = ("_node", "_parent", "_position", "_refusal", "_trace", "_writes")

    def __init__(self, node: Node, position: int | None = None, refusal: str | None = None) -> None:
        """`position` is that of the input it stands for; `refusal` says why it may not be written."""
        self._trace = current_trace()
        self._node, self._position, self._refusal = node, position, refusal
        self._parent: Tensor | None = None
        self._writes = self._trace.writes

    # What operators use

    @property
    def node(self) -> Node:
        """The present contents."""
        trace = self._trace
        check_is_current(trace)
        if self._parent is not None and self._writes != trace.writes:
            root, *views = self._chain()
            node = root._node
            for view in views:
                old = view._node
                assert isinstance(old, nodes.View)
                if old.operands[0] is not node:
                    view._node = nodes.View(
                        old.dtype, old.shape, (node,), old.index, old.inverse, origin=old.origin
                    )
                node, view._writes = view._node, trace.writes
        if self._position is not None:
            trace.late_reads.update((self._position, written) for written in trace.written_inputs)
        return self._node

    @property
    def sizes(self) -> Shape:
        check_is_current(self._trace)
        return build.shape_of(self._node)

    def view(self, node: Node, refusal: str | None = None) -> Tensor:
        """A tensor for `node`, which `build` has made as a view of `self.node`."""
        if node is self._node:
            return self
        result = Tensor(node, self._position, refusal or self._refusal)
        if isinstance(node, nodes.View):
            result._parent = self
        else:
            result._position = None
        return result

    def assign(self, value: Tensor) -> None:
        """Replaces the contents by those of `value`, which has the same type and shape."""
        node = value.node
        root, *views = chain = self._writable_chain()
        index = _composed(chain)
        other = value._chain()
        # `x[i] += 1` ends by assigning a view to itself.
        if other[0] is root and value.sizes == self.sizes and _composed(other) == index:
            return
        steps = [view._node for view in views]
        if all(isinstance(step, nodes.View) and step.inverse is not None for step in steps):
            for step in reversed(steps):
                assert isinstance(step, nodes.View) and step.inverse is not None
                node = build.view(node, step.operands[0].shape, step.inverse, step.index)
        else:
            node = build.update(root._node, node, index)
        root._replace(node)

    def scatter(self, value: Node, index: Sequence[Integer | Node]) -> None:
        """Writes each element of `value` where a gather with this `index` would have read it."""
        chain = self._writable_chain()
        positions = {axis: entry for axis, entry in enumerate(index) if isinstance(entry, Node)}
        later_axes = map(nodes.axis, count(len(value.shape)))
        formulas = tuple(next(later_axes) if isinstance(entry, Node) else entry for entry in index)
        limits = tuple(self.sizes[axis] for axis in positions)
        chain[0]._replace(
            build.update(chain[0]._node, value, _composed(chain, formulas), [*positions.values()], limits)
        )

    def _writable_chain(self) -> list[Tensor]:
        check_is_current(self._trace)
        if self._refusal:
            raise AliasingError(f"{self._refusal}, so it cannot be written")
        return self._chain()

    def _replace(self, node: Node) -> None:
        self._node = node
        self._trace.writes += 1
        if self._position is not None:
            self._trace.written_inputs.add(self._position)

    def _chain(self) -> list[Tensor]:
        """From the owner of the memory down to this view."""
        chain = [self]
        while chain[-1]._parent is not None:
            chain.append(chain[-1]._parent)
        chain.reverse()
        first = 0
        for number, view in enumerate(chain[1:], 1):
            # Where no strides can express a reshape, NumPy makes a copy. It matters only once
            # something is written, so this is when we find out.
            if _merges_axes(view._node) and not _has_strides(chain[first : number + 1]):
                view._parent = None
                for owned in chain[number:]:
                    owned._position = None
                first = number
        return chain[first:]

    # What a user's function sees

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_number, self.sizes))

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def size(self) -> Any:
        return size_number(product(self.sizes))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: Any, **keywords: Any) -> Tensor:
        result: Tensor = OPERATORS["reshape"](self, shape[0] if len(shape) == 1 else shape, **keywords)
        return result

    def transpose(self, *axes: Any) -> Tensor:
        result: Tensor = OPERATORS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)
        return result

    def flatten(self, order: str = "C") -> Tensor:
        return self.ravel(order).copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    def __len__(self) -> int:
        if not self.ndim:
            with operating("len"):
                raise ShapeError("a tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced tensor, {self.dtype} {self._node.shape}>"

    def _refuse_value(self, *_: Any, **__: Any) -> NoReturn:
        check_is_current(self._trace)
        with operating("a traced tensor"):
            raise ArgumentError(
                "Python cannot look at its values, which exist only when the compiled code runs; "
                "use where() for a condition, or pass a plain value and name it in static="
            )

    __bool__ = __int__ = __float__ = __index__ = __array__ = item = tolist = _refuse_value

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        return call_numpy(ufunc, arguments, keywords, method)

    def __array_function__(
        self, function: Any, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if function.__name__ in ("shape", "ndim", "size") and len(arguments) == 1 and not keywords:
            return getattr(self, function.__name__)
        return call_numpy(function, arguments, keywords)

    __getitem__, __setitem__ = forward("index"), forward("assign")
    astype, copy, clip, round, dot, take = map(forward, ("cast", "copy", "clip", "round", "dot", "take"))
    ravel, squeeze, swapaxes = map(forward, ("ravel", "squeeze", "swapaxes"))
    sum, prod, mean, var, std = map(forward, ("sum", "prod", "mean", "var", "std"))
    cumsum, cumprod, argsort = map(forward, ("cumsum", "cumprod", "argsort"))
    max, min, argmax, argmin, any, all = map(forward, ("max", "min", "argmax", "argmin", "any", "all"))


def _composed(chain: list[Tensor], index: Index | None = None) -> Index:
    """Where the last tensor's element at `index`, by default any, lies in the first."""
    index = nodes.axes(chain[-1].ndim) if index is None else index
    for view in reversed(chain[1:]):
        assert isinstance(view._node, nodes.View)
        index = nodes.at(view._node.index, index)
    return tuple(map(guards.resolve, index))


def _merges_axes(node: Node) -> bool:
    assert isinstance(node, nodes.View)
    return any(isinstance(atom, Quotient) for entry in node.index for atom in atoms(entry))


def _has_strides(chain: list[Tensor]) -> bool:
    """Whether the last tensor steps evenly through the first, which is taken to be packed."""
    index = tuple(
        0 if size == 1 else loop_variable(f"p{axis}", size) for axis, size in enumerate(chain[-1].sizes)
    )
    offset = dot(_composed(chain, index), packed_strides(chain[0].sizes))
    return all(slope(offset, entry) is not None for entry in index if isinstance(entry, Symbol))
