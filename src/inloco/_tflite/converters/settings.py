"""Reading the tensors that steer an operator. No schema vouches for their types."""

from inloco._base import dtypes, guards
from inloco._base.errors import ModelError
from inloco._base.symbolic import Integer
from inloco._models import arguments
from inloco._tracing.tensor import Tensor


def integers(x: Tensor) -> list[Integer]:
    if not dtypes.is_integer(x.dtype):
        raise ModelError(f"a shape, axis or count must be an integer, not {x.dtype}")
    return arguments.integers(x)


def fixed_integers(x: Tensor) -> list[int]:
    return [guards.specialise(each) for each in integers(x)]


def one_size(x: Tensor) -> Integer:
    return integers(arguments.scalar(x, "an axis or count"))[0]


def one_integer(x: Tensor) -> int:
    return guards.specialise(one_size(x))
