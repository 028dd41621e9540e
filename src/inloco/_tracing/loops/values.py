"""The numbers and arrays that a body hands on, and the containers that hold them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT64, INT64, DType
from inloco._base.symbolic import Shape
from inloco._graph.nodes import Node
from inloco._tracing import trees
from inloco._tracing.capture import kinds
from inloco._tracing.capture.lost import Lost
from inloco._tracing.capture.made import MadeArrays
from inloco._tracing.capture.rewriting import performer
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.number import Number, complex_number, data_number
from inloco._tracing.operands import (
    as_operand,
    as_tensor,
    is_complex,
    is_number,
    require_exact_as_float,
    type_of,
)
from inloco._tracing.strides import Made
from inloco._tracing.tensor import Tensor
from inloco._tracing.variable import Variable

# The place of each container among the items of the one around it.
Path = tuple[int, ...]
_PYTHON_TYPES = {BOOL: bool, INT64: int, FLOAT64: float}


class Kind(NamedTuple):
    """What must be the same in every turn. A "number" is Python's, and a "scalar" NumPy's."""

    form: Literal["number", "scalar", "array"]
    dtype: DType
    shape: Shape = ()

    def __str__(self) -> str:
        if self.form == "number":
            return f"a Python {_PYTHON_TYPES[self.dtype].__name__}"
        return f"{self.dtype} {guards.spell(self.shape)}"

    def stand_in(self, node: Node) -> Tensor | Number:
        if self.form == "number":
            return data_number(node)
        tensor = Tensor(node)
        tensor.is_scalar = self.form == "scalar"
        tensor.layout = Made(self.shape, order="unknown")
        return tensor

    def node_of(self, value: Any) -> Node:
        if self.dtype == FLOAT64:
            require_exact_as_float(value)
        return as_tensor(value, self.dtype).node

    def misfit(self, label: str, *values: Any) -> str | None:
        """The refusal, if this kind could do more than round a Python number among the values."""
        numbers = list(filter(is_number, values))
        if self.form != "scalar" or not numbers:
            return None
        if dtypes.is_float(self.dtype):
            constants = (each for each in numbers if isinstance(each, int | float) and abs(each) < math.inf)
            with np.errstate(over="ignore"):
                is_misfit = any(np.isinf(self.dtype.type(each)) for each in constants)
        else:
            # Everyday arithmetic wraps in these.
            is_misfit = self.dtype.kind == "u" or (self.dtype.kind == "i" and self.dtype.itemsize < 4)
        remedy = f"make it an np.{self.dtype} too, or use int() or float() on the other"
        return f"{label} is a Python number or {self.dtype}, as data decides; {remedy}" if is_misfit else None

    def matches(self, other: Kind) -> bool:
        if (self.form, self.dtype, len(self.shape)) != (other.form, other.dtype, len(other.shape)):
            return False
        try:
            return all(map(guards.is_equal, self.shape, other.shape))
        except guards.DependsOnData:
            return False

    def joined(self, other: Kind) -> Kind | None:
        """One that serves for both. Only Python's numbers are promoted."""
        if self.matches(other):
            return self
        if self.shape or other.shape:
            return None
        weak, strong = (self, other) if self.form == "number" else (other, self)
        if weak.form != "number":
            return Kind("scalar", self.dtype) if self.dtype == other.dtype else None
        if strong.form == "number":
            return Kind("number", dtypes.promote(self.dtype, other.dtype))
        is_held = dtypes.is_float(strong.dtype) or weak.dtype.kind == "b" or dtypes.is_integer(strong.dtype)
        is_held &= dtypes.is_float(strong.dtype) or weak.dtype != FLOAT64
        return Kind("scalar", strong.dtype if is_held else weak.dtype)


def operand_of(value: Any) -> Any:
    """The stand-in of an array, also of one from outside. Anything else stays what it is."""
    is_array = isinstance(value, np.number | np.bool_ | Variable) or kinds.is_array(value)
    if isinstance(value, np.ndarray):
        performer.get()(MadeArrays.make_traced, value)
    if is_array or isinstance(value, Number):
        operand = performer.get()(as_operand, value)
        return as_operand(value) if operand is value else operand
    return value


def kind_of(value: Any) -> Kind | None:
    """None for what one state of a loop cannot hold."""
    operand: Any = None if _is_complex(value) else operand_of(value)
    if isinstance(operand, Tensor):
        is_scalar = operand.is_scalar or isinstance(value, Number)
        return Kind("scalar" if is_scalar else "array", operand.dtype, operand.sizes)
    return Kind("number", type_of([operand])) if type(operand) in (bool, int, float, Number) else None


def described(value: Any) -> str:
    if _is_complex(value) or isinstance(value, Lost):
        return "unbound" if isinstance(value, Lost) else "complex"
    kind = kind_of(value)
    return str(kind) if kind else repr(value) if kinds.is_atom(value) else f"a {type(value).__name__}"


def _is_complex(value: Any) -> bool:
    return is_complex(value) or (isinstance(value, np.ndarray) and value.dtype.kind == "c")


def _items(value: Any) -> Sequence[Any]:
    """A complex value counts as a container of its two parts."""
    if trees.is_branch(value):
        return trees.children_of(value)[0]
    operand = operand_of(value)
    return operand.parts if isinstance(operand, Tensor) else (operand.real, operand.imag)


def _rebuilt(value: Any, items: Sequence[Any]) -> Any:
    if trees.is_branch(value):
        return trees.children_of(value)[1].rebuild(items)
    if not any(isinstance(each, Tensor) for each in items):
        return complex_number(*items)
    return ComplexTensor(*(as_tensor(each, type_of(items)) for each in items))


def _are_alike(one: Any, other: Any, is_whole: Callable[[Any], bool]) -> bool:
    if _is_complex(one) or _is_complex(other):
        return all(_is_complex(each) or is_number(each) for each in (one, other))
    are_open = trees.is_branch(one) and trees.is_branch(other) and not is_whole(other)
    return are_open and trees.children_of(one)[1] == trees.children_of(other)[1]


def is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    return type(one) is type(other) and kinds.is_atom((one, other)) and repr(one) == repr(other)


def differences(
    one: Any, other: Any, is_whole: Callable[[Any], bool], path: Path = ()
) -> Iterator[tuple[Path, Any, Any]]:
    """The smallest parts in which two values differ. `is_whole` keeps a container of `other` in one piece."""
    if is_same(one, other):
        return
    if not _are_alike(one, other, is_whole):
        yield path, one, other
        return
    for place, (first, second) in enumerate(zip(_items(one), _items(other), strict=True)):
        yield from differences(first, second, is_whole, (*path, place))


def leaves(value: Any, is_whole: Callable[[Any], bool]) -> Iterator[tuple[Path, Any]]:
    if not _is_complex(value) and (not trees.is_branch(value) or is_whole(value)):
        yield (), value
        return
    for place, item in enumerate(_items(value)):
        yield from (((place, *path), leaf) for path, leaf in leaves(item, is_whole))


def part_at(value: Any, path: Path) -> Any:
    return part_at(_items(value)[path[0]], path[1:]) if path else value


def containers(value: Any, paths: Iterable[Path]) -> dict[Path, Any]:
    """Those on the way to these parts that can be changed."""
    found = {path[:end]: part_at(value, path[:end]) for path in paths for end in range(len(path))}
    return {
        path: each for path, each in found.items() if trees.is_branch(each) and not isinstance(each, tuple)
    }


def replaced(value: Any, parts: Mapping[Path, Any]) -> Any:
    """Only the containers on the way to these parts are new."""
    if not parts or () in parts:
        return parts.get((), value)
    items = [
        replaced(item, {path[1:]: part for path, part in parts.items() if path[0] == place})
        for place, item in enumerate(_items(value))
    ]
    return _rebuilt(value, items)
