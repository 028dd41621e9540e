"""An array that NumPy has made, and into which the function will write a traced value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import Array
from inloco._graph import build
from inloco._graph.nodes import Node
from inloco._tracing.capture import kinds
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.strides import Given, Placed
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace

_Flags = type(np.empty(0).flags)


class Promoted(Tensor):
    """Until that write NumPy goes on working with its `values`, so Python may fill it and look at it."""

    __slots__ = ("_initial", "values")

    def __init__(self, array: Array) -> None:
        self.values = np.array(array, dtypes.as_dtype(array.dtype), order="C")
        self._initial = _node_of(self.values)
        super().__init__(self._initial)
        if not array.flags.c_contiguous:
            # NumPy's views of the copy would differ.
            self.layout, self.values.flags.writeable = Given(array.shape, array=Placed.of(array)), False

    @property
    def node(self) -> Node:
        # The graph has the values from now on.
        self.values.flags.writeable = False
        return super().node

    @property
    def is_known(self) -> bool:
        return self._node is self._initial and self.body is current_trace().body and not self.rivals

    def note_writes(self) -> None:
        """A constant shares the memory of the values, while a uniform fill does not."""
        if self.values.flags.writeable and self._node.operands:
            self._node = self._initial = _node_of(self.values)


def promoted(array: Array) -> Tensor:
    if not dtypes.is_complex(array.dtype):
        return Promoted(array)
    tensor = ComplexTensor(*(Tensor(_node_of(each.copy())) for each in (array.real, array.imag)))
    tensor.layout = Given(array.shape, array=Placed.of(array))
    return tensor


def _node_of(values: Array) -> Node:
    bits = values.reshape(-1, 1).view(np.uint8)
    is_uniform = values.size > 1 and (bits == bits[0]).all()
    return build.full(values.shape, values.flat[0], values.dtype) if is_uniform else build.constant(values)


def owner_of(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def with_numpy(
    function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], call: Callable[..., Any]
) -> Any:
    """Makes the call on the values, if all are known and it keeps none. Else `NotImplemented`."""
    given = [*arguments, *keywords.values()]
    tensors = {id(each.values): each for each in given if isinstance(each, Promoted) and each.is_known}
    if not tensors or kinds.package_of(function) == "inloco":
        return NotImplemented
    values = [each.values if isinstance(each, Promoted) and each.is_known else each for each in given]
    if any(True for _ in kinds.stand_ins_in(values)):
        return NotImplemented
    try:
        result = call(function, *kinds.split_keywords(values, keywords))
    except ValueError as error:
        if "read-only" in str(error):
            return NotImplemented
        raise
    finally:
        for each in tensors.values():
            each.note_writes()
    if id(result) in tensors:
        return tensors[id(result)]
    if type(result) is BuiltinMethodType and id(result.__self__) in tensors:
        return MethodType(getattr(np.ndarray, result.__name__), tensors[id(result.__self__)])
    return result if _is_apart(result, tensors) else NotImplemented


def _is_apart(result: Any, owners: Mapping[int, Any]) -> bool:
    if isinstance(result, tuple | list):
        return all(_is_apart(each, owners) for each in result)
    if isinstance(result, np.ndarray):
        return id(owner := owner_of(result)) not in owners and owner.flags.owndata
    return kinds.is_atom(result) or isinstance(result, Tensor | _Flags)
