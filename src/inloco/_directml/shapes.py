"""Tensors that DirectML lets have any number of leading axes of size 1."""

from inloco._base.errors import ShapeError
from inloco._directml.rows import Fields
from inloco._operators.views import reshape
from inloco._tracing.tensor import Tensor


def last_sizes(fields: Fields, name: str, rank: int) -> tuple[int, ...]:
    """The sizes of a tensor, brought to `rank` by dropping or adding leading 1s."""
    sizes = (1,) * rank + fields.sizes(name)
    if any(size != 1 for size in sizes[:-rank]):
        raise ShapeError(f"all but the last {rank} sizes of {name} must be 1, not {fields.sizes(name)}")
    return sizes[-rank:]


def as_shape(fields: Fields, name: str, *shape: int) -> Tensor:
    """An input that has `shape` but for leading 1s."""
    if last_sizes(fields, name, len(shape)) != shape:
        raise ShapeError(f"{name} must have shape {shape}, after any 1s, not {fields.sizes(name)}")
    x: Tensor = fields.values[name]
    return reshape(x, shape)


def as_declared(fields: Fields, name: str, result: Tensor) -> Tensor | None:
    """`result` with the leading 1s of the output `name`, if that is present."""
    return fields.aligned(name, result) if name in fields.declared else None
