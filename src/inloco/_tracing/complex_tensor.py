"""The stand-in for a complex array: two real tensors. No node is complex.

In memory a complex array is a real one with a last axis of two *pairs*. Only inputs, outputs and Fourier
transforms see that axis.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from inloco._base import dtypes
from inloco._base.dtypes import DType
from inloco._base.errors import DTypeError
from inloco._base.symbolic import Integer, Shape
from inloco._devices.device import AnyArray
from inloco._graph import build, pairs
from inloco._graph.nodes import Node
from inloco._tracing.protocols import forward
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace, operating


def _of_parts(name: str) -> Any:
    """An attribute that both parts have alike."""

    def assign(self: ComplexTensor, value: Any) -> None:
        for part in self.parts:
            setattr(part, name, value)

    return property(lambda self: getattr(self.parts[0], name), assign)


class ComplexTensor(Tensor):
    """Its parts have one type and shape. A view of it is a view of each, and a write goes to each."""

    __slots__ = ("_parts",)
    is_scalar, layout, owner, position = map(_of_parts, ("is_scalar", "layout", "owner", "position"))
    sizes, ndim, _trace = map(_of_parts, ("sizes", "ndim", "_trace"))

    def __init__(self, real: Tensor, imaginary: Tensor) -> None:
        self._parts = real, imaginary

    @staticmethod
    def of_pairs(node: Node, position: int | None = None, refusal: str | None = None) -> ComplexTensor:
        return ComplexTensor(*(Tensor(each, position, refusal) for each in pairs.parts_of(node)))

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self._parts

    @property
    def dtype(self) -> DType:
        return dtypes.complex_like(self._parts[0].dtype)

    @property
    def node(self) -> NoReturn:
        """So what knows only real tensors cannot compute on one part."""
        with operating("a complex tensor"):
            raise DTypeError(f"it does not take {self.dtype}; take .real, .imag or abs() first")

    def stored(self) -> Node:
        return pairs.interleaved(*(each.node for each in self._parts))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        real, imaginary = map(function, self._parts)
        return self if real is self._parts[0] else ComplexTensor(real, imaginary)

    def reshaped(self, shape: Sequence[Integer], needs_packed: bool = False) -> Tensor:
        return self.mapped(lambda part: part.reshaped(shape, needs_packed))

    def is_view(self) -> bool | None:
        return self._parts[0].is_view()

    def assign(self, value: Tensor) -> None:
        for part, new in zip(self._parts, value.parts, strict=True):
            part.assign(new)

    def __getitem__(self, key: Any) -> Tensor:
        return self.mapped(lambda part: part[key])

    __setitem__ = forward("assign_complex")


def input_tensor(dtype: DType, shape: Shape, example: AnyArray | None, name: str, *checking: Any) -> Tensor:
    """The stand-in for a new input. `checking` is as for `Trace.new_input`."""
    dtype, shape, trace = dtypes.as_dtype(dtype), build.within_limits(shape), current_trace()
    if not dtypes.is_complex(dtype):
        node = trace.new_input(dtype, shape, example, name, *checking)
        return Tensor(node, node.position)
    node = trace.new_input(dtypes.part_type(dtype), (*shape, 2), example, name, *checking)
    return ComplexTensor.of_pairs(node, node.position)
