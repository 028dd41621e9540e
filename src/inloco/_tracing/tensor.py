"""The stand-in for an array inside a traced function.

Nodes never change; a tensor is a handle to its latest node. A view keeps a link to the tensor it
shows, so that a write through either is seen by both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, pairwise
from typing import Any, NoReturn

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import DType
from inloco._base.errors import (
    AliasingError,
    ArgumentError,
    DTypeError,
    ShapeError,
    UnsupportedError,
    private,
)
from inloco._base.symbolic import Integer, Quotient, Shape, atoms, product
from inloco._graph import build, nodes
from inloco._graph.nodes import Index, Node
from inloco._tracing.fills import overlaid
from inloco._tracing.number import as_int, complex_number, data_number, size_number
from inloco._tracing.protocols import OPERATORS, Arithmetic, call_numpy, forward
from inloco._tracing.strides import Given, Layout, Part, Reshaped, Viewed
from inloco._tracing.trace import active_trace, check_is_current, current_trace, operating

_RESHAPED = (
    "its values depend on whether NumPy would make a view or a copy in a reshape, which is not certain here; "
    "call copy() before the reshape for a view, or after it for a copy"
)
_REBOUND = (
    "a compiled loop or branch has bound a name to an array that may be an older one, and one of the two is "
    "written; bind the name to a copy()"
)
_MAYBE_CONSTANT = "a compiled loop or branch may have left a constant under this name; copy() that first"


def _refusing(use: str) -> Callable[..., NoReturn]:
    """A method that would need a tensor's values. `use` ends in the remedy."""

    def refuse(self: Tensor, *_: Any, **__: Any) -> NoReturn:
        check_is_current(self._trace)
        self._trace.unfollow([self])
        with operating("a traced tensor"):
            raise ArgumentError(f"it has no values until the compiled code runs, so it cannot serve {use}")

    return refuse


@private
class UnsupportedAttribute(UnsupportedError, AttributeError):
    pass


class Tensor(Arithmetic):
    __slots__ = (
        "_doubt",
        "_node",
        "_parent",
        "_refusal",
        "_trace",
        "_writes",
        "body",
        "is_scalar",
        "layout",
        "owner",
        "position",
        "resolve",
        "rivals",
        "written_at",
    )

    def __init__(self, node: Node, position: int | None = None, refusal: str | None = None) -> None:
        """`position` is that of the input it stands for; `refusal` says why it may not be written."""
        if node.dtype.kind == "c":
            raise DTypeError(f"it cannot make a tensor of {node.dtype}")
        self._trace = current_trace()
        self._node, self.position, self._refusal = node, position, refusal
        self._parent: Tensor | None = None
        # The first of the parents, if there are any.
        self.owner: Tensor | None = None
        self._writes = self._trace.writes
        self.layout = Layout(node.shape) if position is None else Given(node.shape, array=position)
        # Whether NumPy would have one of its scalars here, which never change.
        self.is_scalar = False
        # Set if NumPy may or may not have written to it: why.
        self._doubt: str | None = None
        # The trace's count of writes at its own last one.
        self.written_at = 0
        # The body of a loop or a branch that its node belongs to.
        self.body = self._trace.body if position is None else None
        # Those that a loop or a branch may have put in the same memory, and what would tell which it did.
        self.rivals: list[Tensor] = []
        self.resolve: Callable[[], None] | None = None

    # What operators use

    @property
    def node(self) -> Node:
        """The present contents."""
        trace = self._trace
        check_is_current(trace)
        if self._writes != trace.writes:
            self._refresh()
        self.note_read()
        return self._node

    def note_read(self) -> None:
        if self.position is not None:
            self._trace.late_reads.update((self.position, written) for written in self._trace.written_inputs)

    @property
    def root(self) -> Tensor:
        """The owner of its memory."""
        return self._ancestry()[0]

    @property
    def sizes(self) -> Shape:
        check_is_current(self._trace)
        return build.shape_of(self._node)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The real tensors that hold its values: itself, unless it is complex."""
        return (self,)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of each part."""
        return function(self)

    def detached(self) -> Tensor:
        """A new array with the present contents."""
        return self.mapped(lambda part: Tensor(part.node))

    def as_scalar(self) -> Tensor:
        """The present contents of one of rank 0, as one of NumPy's scalars."""
        scalar = self.detached()
        scalar.is_scalar = True
        return scalar

    def stored(self) -> Node:
        """The present contents, as they lie in a caller's array."""
        return self.node

    def as_part(self) -> Tensor:
        """The view of a complex tensor's part that a user gets. It has gaps, where the other part lies."""
        view = self.detached() if build.is_empty(self.sizes) else self.viewed(self._shown_whole())
        view.layout = Part(self.sizes, (self.layout,))
        return view

    def viewed(self, node: Node, refusal: str | None = None) -> Tensor:
        """A tensor for `node`, which `build` has made as a view of `self.node`, or a gather at one place."""
        if node is self._node and refusal is None:
            return self
        node = self._shown_whole() if node is self._node else node
        result = Tensor(node, refusal=refusal)
        if isinstance(node, nodes.View | nodes.Gather) and not self.is_scalar:
            result._show(self, node.index)
        return result

    def _retyped(self, dtype: DType) -> Tensor:
        """A view of the stored bits as another type of the same width."""
        node = self.node
        node = self._shown_whole() if dtype == self.dtype else build.apply("bitcast", node, dtype=dtype)
        result = Tensor(node, refusal=None if dtype == self.dtype else "it is a view as another type")
        result.is_scalar = self.is_scalar
        if not (self.is_scalar or build.is_empty(self.sizes)):
            result._show(self, nodes.axes(self.ndim))
        return result

    def _show(self, parent: Tensor, index: Index) -> None:
        self._parent, self.position = parent, parent.position
        self.owner = parent if parent.owner is None else parent.owner
        self.layout = Viewed(self._node.shape, (parent.layout,), index=index)

    def reshaped(self, shape: Sequence[Integer], needs_packed: bool = False) -> Tensor:
        """A view or a copy, as NumPy would choose. With `needs_packed`, only packed elements give a view."""
        node = build.reshape(self.node, shape)
        if node is self._node and needs_packed:
            node = self._shown_whole()
        result = self.viewed(node)
        if result._parent is self and isinstance(node, nodes.View) and (needs_packed or _merges_axes(node)):
            result.layout = Reshaped(node.shape, (self.layout,), index=node.index, needs_packed=needs_packed)
        return result

    def is_view(self) -> bool | None:
        """Whether NumPy would have made a view of the parent; None if that cannot be foretold.

        The answer becomes a guard, so it is asked only when a write makes it matter.
        """
        return self._trace.is_view(self.layout) if isinstance(self.layout, Reshaped) else True

    def assign(self, value: Tensor) -> None:
        """Replaces the contents by those of `value`, which has the same type and shape."""
        node = value.node
        root, *views = chain = self._writable_chain()
        # `x[i] += 1` ends by assigning a view to itself.
        if value.sizes == self.sizes and _lies_alike(value, chain):
            return
        steps = [view._node for view in views]
        if all(isinstance(step, nodes.View) and step.inverse is not None for step in steps):
            for step in reversed(steps):
                assert isinstance(step, nodes.View) and step.inverse is not None
                node = build.view(node, step.operands[0].shape, step.inverse, step.index)
        else:
            index = _composed(chain)
            fused = None if self._trace.depth else overlaid(root._node, node, index)
            node = fused or build.update(root._node, node, index)
        root._replace(node)

    def scatter(self, value: Node, index: Sequence[Integer | Node]) -> None:
        """Writes each element of `value` where a gather with this `index` would have read it."""
        chain = self._writable_chain()
        # `x[k] += 1` ends by assigning a view to itself.
        if _is_gathered(value, self._node, index):
            return
        positions = {axis: entry for axis, entry in enumerate(index) if isinstance(entry, Node)}
        later_axes = map(nodes.axis, count(len(value.shape)))
        formulas = tuple(next(later_axes) if isinstance(entry, Node) else entry for entry in index)
        limits = tuple(self.sizes[axis] for axis in positions)
        chain[0]._replace(
            build.update(chain[0]._node, value, _composed(chain, formulas), [*positions.values()], limits)
        )

    def _shown_whole(self) -> Node:
        axes = nodes.axes(self.ndim)
        return nodes.View(self.dtype, self.sizes, (self.node,), axes, axes)

    def _ancestry(self) -> list[Tensor]:
        """From the owner of the memory down to this view."""
        chain = [self]
        while chain[-1]._parent is not None:
            chain.append(chain[-1]._parent)
        return chain[::-1]

    def _refresh(self) -> None:
        """Brings the writes since the last look down to this view."""
        body = self._trace.body
        if self.body is not None and not self.body.contains(body):
            raise AliasingError(f"it was made in the body of {self.body.origin}, and is used after that")
        if self.root.body is not body:
            self.root.identify()
        root = self.root._admitted()
        for parent, view in pairwise(self._ancestry()):
            old = view._node
            if old.operands[0] is parent._node and not parent._doubt:
                continue
            shares = view.is_view()
            if shares is False:
                view._detach()
                root = view._admitted()
            elif parent._doubt or (shares is None and root.written_at > view._writes):
                view._doubt = parent._doubt or _RESHAPED
            else:
                if shares is None and body is not None:
                    body.reshaped.append(root)
                source = (
                    build.readable(parent._node, old.shape) if isinstance(old, nodes.Gather) else parent._node
                )
                view._node = replace(old, operands=(source, *old.operands[1:]), number=nodes.next_number())
        if self._doubt:
            raise AliasingError(self._doubt)
        self._writes = self._trace.writes

    def _admitted(self) -> Tensor:
        body = self._trace.body
        if body is not None and body is not self.body and not (self.is_scalar or self._refusal):
            body.admit(self)
        return self

    def refuse_reshape_if(self, is_written: bool) -> None:
        if is_written:
            raise AliasingError(_RESHAPED)

    def rival(self, other: Tensor) -> None:
        """Notes that this result of a loop or a branch may lie in the other's memory."""
        self._refusal = self._refusal or (other._refusal and _MAYBE_CONSTANT)
        if not any(each is other for each in self.rivals):
            self.rivals.append(other)
            other.rivals.append(self)

    def doubt(self) -> None:
        """For a write that may or may not have gone to its memory."""
        self.identify()
        if self.position is not None:
            raise AliasingError(_REBOUND)
        self._doubt = _REBOUND
        self._trace.writes += 1

    def identify(self) -> None:
        """Has a loop that exchanged buffers tell which name has which."""
        if self.resolve is not None:
            self.resolve()

    def identified(self) -> Tensor:
        """Itself, or the tensor that it has become."""
        self.root.identify()
        node, parent = self._node, self._parent
        is_whole = isinstance(node, nodes.View) and node.index == nodes.axes(self.ndim)
        return parent if parent is not None and is_whole and parent.sizes == self.sizes else self

    def become(self, other: Tensor) -> None:
        """Turns into a view of the other, which has its values."""
        self._node, self._parent, self.position = other._shown_whole(), other, other.position
        self.owner = other.root
        self.layout = Viewed(self.sizes, (other.layout,), index=nodes.axes(self.ndim))
        self._trace.writes += 1

    def _detach(self) -> None:
        self._parent = self.position = None

    def _writable_chain(self) -> list[Tensor]:
        """Down to this view, from the owner of the memory or the last view whose place comes from data."""
        check_is_current(self._trace)
        if self.is_scalar:
            raise DTypeError("it is one of NumPy's scalars, which cannot be written")
        self.root.identify()
        self._refresh()
        chain = [self]
        while (view := chain[-1])._parent is not None and isinstance(view._node, nodes.View):
            shares = view.is_view()
            if shares is None:
                view._parent.root._doubt = _RESHAPED
            if not shares:
                view._detach()
                break
            chain.append(view._parent)
        for each in chain:
            if each._refusal:
                raise AliasingError(f"{each._refusal}, so it cannot be written")
        return chain[::-1]

    def _replace(self, node: Node) -> None:
        if self._parent is not None:
            old = self._node
            assert isinstance(old, nodes.Gather)
            places = dict(zip(old.looked_up, old.operands[1:], strict=True))
            self._parent.scatter(node, [places.get(axis, entry) for axis, entry in enumerate(old.index)])
            return
        if self.body is not self._trace.body:
            raise AliasingError(_RESHAPED)
        for rival in self.rivals:
            rival.doubt()
        self._node = node
        self.written_at = self._trace.writes = self._trace.writes + 1
        if self.position is not None:
            self._trace.written_inputs.add(self.position)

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
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        """NumPy's only one, wherever the call runs."""
        return "cpu"

    def to_device(self, device: Any, /, *, stream: Any = None) -> Tensor:
        if device != "cpu" or stream is not None:
            with operating("to_device"):
                raise ArgumentError("it takes only x.device; choose where a call runs with jit's device=")
        return self

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """NumPy itself, as for the array that this stands for."""
        return np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    real = property(forward("real"), lambda self, value: self.real.fill(value))
    imag = property(forward("imag"), lambda self, value: self.imag.fill(value))

    def conj(self) -> Tensor:
        """As with NumPy's method, a real array is its own conjugate, and no copy."""
        result: Tensor = OPERATORS["conjugate"](self) if dtypes.is_complex(self.dtype) else self
        return result

    conjugate = conj

    def reshape(self, *shape: Any, **keywords: Any) -> Tensor:
        result: Tensor = OPERATORS["reshape"](self, shape[0] if len(shape) == 1 else shape, **keywords)
        return result

    def transpose(self, *axes: Any) -> Tensor:
        result: Tensor = OPERATORS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)
        return result

    def flatten(self, order: str = "C") -> Tensor:
        return self.ravel(order).copy()

    def copy(self, order: str = "C") -> Tensor:
        result: Tensor = self if self.is_scalar else OPERATORS["copy"](self, order)
        return result

    def view(self, dtype: Any = None) -> Tensor:
        with operating("view"):
            dtype = self.dtype if dtype is None else dtypes.as_dtype(dtype)
            if dtype != self.dtype and (dtypes.is_complex(dtype) or dtypes.is_complex(self.dtype)):
                raise UnsupportedError(
                    f"{self.dtype} cannot be viewed as {dtype}; use .real and .imag, or pass the view in"
                )
            if dtypes.bit_width(dtype) != dtypes.bit_width(self.dtype):
                raise UnsupportedError(f"{self.dtype} and {dtype} differ in width")
            return self.mapped(lambda part: part._retyped(dtypes.part_type(dtype)))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced tensor has no attribute {name!r}")
        with operating(name):
            raise UnsupportedAttribute("NumPy's arrays have it, but traced tensors do not")

    def __copy__(self) -> Tensor:
        return self.copy("K")

    def __deepcopy__(self, _: Any) -> Tensor:
        return self.copy("K")

    def sort(self, axis: int = -1, *arguments: Any, **keywords: Any) -> None:
        self[...] = OPERATORS["sort"](self, as_int(axis), *arguments, **keywords)

    def item(self, *index: Any) -> Any:
        """A Python number that the compiled code holds."""
        if index:
            index = index[0] if len(index) == 1 and type(index[0]) is tuple else index
            return (self.ravel() if len(index) == 1 else self)[index].item()
        if self._trace.body is None:
            self._trace.unfollow([self])
        element = self.reshape(())[()]
        if self.dtype.kind == "c":
            return complex_number(*(each.item() for each in element.parts))
        if self.dtype.kind == "b":
            return data_number(element.node)
        return OPERATORS["function of numbers"](int if dtypes.is_integer(self.dtype) else float, element)

    def __round__(self, digits: int | None = None) -> Any:
        if not self.is_scalar:
            with operating("round"):
                raise DTypeError("Python's own takes a single number; use np.round for arrays")
        return round(self.item()) if digits is None else self.round(digits)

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
        shape = guards.spell(self.sizes) if active_trace.get() is self._trace else "from another call"
        return f"<traced tensor, {self.dtype} {shape}>"

    def __format__(self, spec: str) -> str:
        return _refusing("as formatted text; return it, and format the result")(self) if spec else repr(self)

    __bool__ = _refusing(
        "as a condition; use np.where() to choose elements, il.cond() for an if, il.while_loop() for a "
        "while, and &, | and ~ for and, or and not"
    )
    __index__ = _refusing(
        "as a count, a bound or an index of a list; loop with il.range(), index an array, or pass a Python "
        "int"
    )
    __int__ = __float__ = __complex__ = tolist = _refusing(
        "as plain Python numbers; compute with the tensor itself, or do this outside the jitted function"
    )
    __array__ = _refusing(
        "as a NumPy array, which the compiled code of SciPy and other libraries needs; call that before or "
        "after the jitted function"
    )

    flags = strides = base = data = ctypes = property(__array__)

    def __hash__(self) -> int:
        check_is_current(self._trace)
        self._trace.unfollow([self])
        raise TypeError("a traced tensor cannot be a key")

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        return call_numpy(ufunc, arguments, keywords, method)

    def __array_function__(
        self, function: Any, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if function.__name__ in ("shape", "ndim", "size") and len(arguments) == 1 and not keywords:
            return getattr(self, function.__name__)
        return call_numpy(function, arguments, keywords)

    __getitem__, __setitem__ = forward("index"), forward("assign")
    astype, clip, round, dot, take = map(forward, ("cast", "clip", "round", "dot", "take"))
    ravel, squeeze, swapaxes = map(forward, ("ravel", "squeeze", "swapaxes"))
    sum, prod, mean, var, std = map(forward, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin, any, all = map(forward, ("max", "min", "argmax", "argmin", "any", "all"))
    cumsum, cumprod, argsort, nonzero = map(forward, ("cumsum", "cumprod", "argsort", "nonzero"))
    repeat, searchsorted, diagonal, trace = map(forward, ("repeat", "searchsorted", "diagonal", "trace"))

    def compress(self, condition: Any, *arguments: Any, **keywords: Any) -> Any:
        return OPERATORS["compress"](condition, self, *arguments, **keywords)


def _composed(chain: list[Tensor], index: Index | None = None) -> Index:
    """Where the last tensor's element at `index`, by default any, lies in the first."""
    index = nodes.axes(chain[-1].ndim) if index is None else index
    for view in reversed(chain[1:]):
        assert isinstance(view._node, nodes.View)
        index = nodes.at(view._node.index, index)
    return tuple(map(guards.resolve, index))


def _lies_alike(tensor: Tensor, chain: list[Tensor]) -> bool:
    """Whether `tensor`, which is up to date, holds the very elements that the end of the chain shows."""
    own = [tensor]
    while own[-1] is not chain[0]:
        if own[-1]._parent is None or not isinstance(own[-1]._node, nodes.View):
            return False
        own.append(own[-1]._parent)
    return _composed(own[::-1]) == _composed(chain)


def _is_gathered(value: Node, source: Node, index: Sequence[Integer | Node]) -> bool:
    """Whether `value` is what `index` picks of `source`."""

    def spelled(entry: Integer | Node) -> object:
        return (entry.operands, entry.index) if isinstance(entry, nodes.View) else entry

    if not isinstance(value, nodes.Gather) or value.operands[0] is not source:
        return False
    own = dict(enumerate(value.index)) | dict(zip(value.looked_up, value.operands[1:], strict=True))
    return list(map(spelled, own.values())) == list(map(spelled, index))


def _merges_axes(node: nodes.View) -> bool:
    return any(isinstance(atom, Quotient) for entry in node.index for atom in atoms(entry))
