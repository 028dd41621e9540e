"""Reading the shapes, axes and choices that steer an operator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from inloco._base import guards
from inloco._base.dtypes import INT64, is_float
from inloco._base.errors import ModelError, ShapeError
from inloco._base.symbolic import Integer, product
from inloco._graph import build, nodes
from inloco._graph.counts import size_symbols
from inloco._graph.scan_loop import Placeholder
from inloco._tracing.number import size_number
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import NeedsInputs, current_trace

Converter: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
# Many lists were attributes in older opsets, and are inputs in newer ones.
Integers: TypeAlias = Tensor | Sequence[int]
_Choice = TypeVar("_Choice")


def integers(value: Integers) -> list[Integer]:
    if not isinstance(value, Tensor):
        return list(value)
    if isinstance(value.node, nodes.Constant):
        return [int(each) for each in value.node.values.flat]
    return current_trace().integers(value.node)


def fixed_integers(value: Integers) -> list[int]:
    return [guards.specialise(each) for each in integers(value)]


def size_numbers(sizes: Sequence[Integer]) -> list[Any]:
    """Sizes as the public operators take them."""
    return [size_number(size) for size in sizes]


def checked_axis(axis: int, rank: int) -> int:
    """Ranks do not change with the caller's sizes, so a bad axis is the model's fault."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def checked_axes(value: Integers, rank: int) -> list[int]:
    axes = [checked_axis(axis, rank) for axis in fixed_integers(value)]
    if len(set(axes)) < len(axes):
        raise ModelError(f"axes {tuple(axes)} name one axis twice")
    return axes


def scalar(x: Tensor, name: str) -> Tensor:
    """Exporters often give a scalar the shape (1,)."""
    if not guards.must_equal(product(x.sizes), 1):
        raise ShapeError(f"{name} must be a single value, not of shape {guards.spell(x.sizes)}")
    return Tensor(build.reshape(x.node, ()))


def is_fed(value: Tensor) -> bool:
    """Whether it depends on the elements of inputs, or on a loop's iteration."""
    return any(isinstance(each, nodes.Input | Placeholder) for each in nodes.ancestors([value.node]))


def is_data(value: Tensor | None) -> bool:
    """Whether kernels must compute it. After a graph break for its sake, they have."""
    trace = current_trace()
    return value is not None and not trace.answers and trace.known(value.node) is None and is_fed(value)


def is_true(condition: Tensor) -> bool:
    """The trace then serves only calls that take the same branch."""
    # Sizes that we have invented could lead into a branch that no real call takes.
    if current_trace().guards.invented and any(map(size_symbols, nodes.ancestors([condition.node]))):
        raise NeedsInputs
    return integers(scalar(condition, "the condition")) != [0]


def scalar_value(x: Tensor, name: str) -> float:
    """The value now. The trace then serves only calls that share it."""
    return float(current_trace().values(scalar(x, name).node))


def one_integer(x: Tensor, name: str) -> Integer:
    """A count or an axis. A float is truncated."""
    return integers(as_tensor(scalar(x, name), INT64) if is_float(x.dtype) else scalar(x, name))[0]


def check_together(**operands: Tensor | None) -> None:
    if len({each is None for each in operands.values()}) > 1:
        raise ModelError(f"its inputs {' and '.join(operands)} must be given together")


def chosen(name: str, value: Any, choices: Mapping[Any, _Choice]) -> _Choice:
    if value not in choices:
        raise ModelError(f"attribute {name!r} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[value]
