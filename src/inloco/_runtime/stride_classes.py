"""Classes of strides. Arrays of one class share their kernels, whatever their sizes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from inloco._base import guards
from inloco._base.dtypes import DType
from inloco._base.memory import SHUFFLE_SPACING, reach_of
from inloco._base.symbolic import Integer, Shape, Symbol, packed_strides
from inloco._devices import transfers
from inloco._devices.device import AnyArray, DeviceArray, Flags, is_packed

# For each axis: a stride in bytes; (axis, sign), the whole span of another axis; None, any stride; or
# "single" for an axis of one element, whose stride means nothing.
_Rule: TypeAlias = int | tuple[int, int] | Literal["single"] | None
StrideClass: TypeAlias = Literal["packed"] | tuple[_Rule, ...]


class Outline(NamedTuple):
    """How a host array lies once it is on a device."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def flags(self) -> Flags:
        return Flags(True, is_packed(self.shape, self.strides, self.itemsize))


Shaped: TypeAlias = AnyArray | Outline


def packed(shape: tuple[int, ...], dtype: DType, order: Sequence[int] = ()) -> Outline:
    """`order` has the axes, outermost first, unless they lie by rows."""
    order = order or range(len(shape))
    strides = transfers.packed_strides(tuple(shape[axis] for axis in order), dtype.itemsize)
    return Outline(shape, tuple(strides[order.index(axis)] for axis in range(len(shape))), dtype.itemsize)


def on_device(array: AnyArray) -> Shaped:
    if isinstance(array, DeviceArray):
        return array
    return Outline(array.shape, transfers.travelling_strides(array), array.itemsize)


def _moving_axes(array: Shaped) -> list[int]:
    """The innermost first."""
    moving = [axis for axis, size in enumerate(array.shape) if size > 1 and array.strides[axis]]
    return sorted(moving, key=lambda axis: abs(array.strides[axis]))


def classify(array: Shaped) -> StrideClass:
    if array.flags.c_contiguous:
        return "packed"
    rules: list[_Rule] = ["single" if size == 1 else 0 for size in array.shape]
    inner = None
    for axis in _moving_axes(array):
        stride = array.strides[axis]
        if inner is None:
            rules[axis] = stride if abs(stride) <= SHUFFLE_SPACING * array.itemsize else None
        else:
            span = array.strides[inner] * array.shape[inner]
            rules[axis] = (inner, stride // span) if abs(stride) == abs(span) else None
        inner = axis
    return tuple(rules)


def compact(array: AnyArray) -> Outline:
    """A layout of the array's class, which shares its kernels and so the order of its sums.

    Wide gaps are narrowed. Windows that overlap each other keep their strides, where that takes less memory.
    """
    kind, own = classify(array), Outline(array.shape, array.strides, array.itemsize)
    if kind == "packed":
        return own
    strides, span = [0] * array.ndim, SHUFFLE_SPACING * array.itemsize
    for axis in _moving_axes(array):
        rule = kind[axis]
        step = abs(rule) if isinstance(rule, int) else span + array.itemsize * (rule is None)
        strides[axis], span = -step if array.strides[axis] < 0 else step, step * array.shape[axis]
    low, high = reach_of(array)
    return own if high - low <= span else own._replace(strides=tuple(strides))


def with_open_sizes(kind: StrideClass) -> StrideClass:
    """The same strides, which do not fix the size of an axis that has one element."""
    return kind if kind == "packed" else tuple(0 if rule == "single" else rule for rule in kind)


def _stride_symbol(position: int, axis: int) -> Symbol:
    return Symbol(f"stride {position}.{axis}", None)


def free_strides(kind: StrideClass, array: Shaped, position: int) -> dict[Symbol, int]:
    """The strides that the class leaves to be passed at run time."""
    if kind == "packed":
        return {}
    return {
        _stride_symbol(position, axis): array.strides[axis] for axis, rule in enumerate(kind) if rule is None
    }


def symbolic_strides(kind: StrideClass, shape: Shape, itemsize: int, position: int) -> Shape:
    if kind == "packed":
        return packed_strides(shape, itemsize)

    def stride(axis: int) -> Integer:
        rule = kind[axis]
        if rule == "single":
            guards.specialise(shape[axis])
            return 0
        if isinstance(rule, tuple):
            return stride(rule[0]) * shape[rule[0]] * rule[1]
        return _stride_symbol(position, axis) if rule is None else rule

    return tuple(map(stride, range(len(shape))))
