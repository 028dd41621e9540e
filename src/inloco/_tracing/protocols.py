"""How Python's and NumPy's spellings reach our operators, which register themselves here by name."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy._core import umath

from inloco._base.errors import UnsupportedError
from inloco._base.forks import imported
from inloco._tracing.composites import Composite
from inloco._tracing.trace import operating

if TYPE_CHECKING:
    from inloco._tracing.tensor import Tensor

Method = Callable[..., "Tensor"]
OPERATORS: dict[str, Callable[..., Any]] = {}

# Python's binary operators, with the names of their special methods.
ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"}
ARITHMETIC |= {"@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift"}
_NUMPY_NAMES = {"amax": "max", "amin": "min", "around": "round", "astype": "cast", "asanyarray": "asarray"}
# Ours scales images, which NumPy's does not.
_NUMPY_NAMES["resize"] = "np.resize"


def register_operators() -> None:
    """Before any look into `OPERATORS`. A process that only runs models from the cache never needs them."""
    imported("inloco._operators")


def forward(name: str) -> Method:
    return lambda self, *arguments, **keywords: OPERATORS[name](self, *arguments, **keywords)


def spellings(name: str) -> tuple[Method, Method, Method]:
    """The methods behind `x + y`, `y + x` and `x += y`."""
    return (
        # A sparse matrix has its own method for this.
        lambda self, other: NotImplemented if isinstance(other, Composite) else OPERATORS[name](self, other),
        lambda self, other: OPERATORS[name](other, self),
        # Python then makes a new scalar with the plain method.
        lambda self, other: NotImplemented if self.is_scalar else OPERATORS[name](self, other, out=self),
    )


class Arithmetic:
    """Python's operators, for tensors and variables."""

    __slots__ = ()
    is_scalar = False

    __neg__, __pos__, __abs__, __invert__ = map(forward, ("negative", "positive", "absolute", "invert"))
    __lt__, __le__, __gt__, __ge__ = map(forward, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = forward("equal"), forward("not_equal")  # type: ignore[assignment]
    __add__, __radd__, __iadd__ = spellings("add")
    __sub__, __rsub__, __isub__ = spellings("subtract")
    __mul__, __rmul__, __imul__ = spellings("multiply")
    __truediv__, __rtruediv__, __itruediv__ = spellings("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = spellings("floor_divide")
    __mod__, __rmod__, __imod__ = spellings("remainder")
    __divmod__, __rdivmod__ = spellings("divmod")[:2]
    __pow__, __rpow__, __ipow__ = spellings("power")
    __matmul__, __rmatmul__, __imatmul__ = spellings("matmul")
    __and__, __rand__, __iand__ = spellings("bitwise_and")
    __or__, __ror__, __ior__ = spellings("bitwise_or")
    __xor__, __rxor__, __ixor__ = spellings("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = spellings("left_shift")
    __rshift__, __rrshift__, __irshift__ = spellings("right_shift")


def numpy_name(function: Any) -> str:
    """Its key in `OPERATORS`, which as a rule is its path below `numpy`, such as "linalg.norm"."""
    if isinstance(function, np.ufunc) and getattr(umath, function.__name__, None) is not function:
        # Another library's, as from `numba.vectorize`, may have an operator's name and differ from it.
        is_scipys = getattr(sys.modules.get("scipy.special"), function.__name__, None) is function
        return f"{'scipy.special.' if is_scipys else 'the ufunc '}{function.__name__}"
    name = f"{getattr(function, '__module__', None) or 'numpy'}.{function.__name__}".removeprefix("numpy.")
    return _NUMPY_NAMES.get(name, name)


def call_numpy(
    function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], method: str = "__call__"
) -> Any:
    """Traces a NumPy function or ufunc as our operator of that name."""
    name = numpy_name(function) + ("" if method == "__call__" else f".{method}")
    operator = OPERATORS.get(name)
    if operator is None:
        with operating(name):
            raise UnsupportedError(
                "inloco has no such operator, so it cannot be applied to a traced value; call it before or "
                "after the jitted function"
            )
    if isinstance(keywords.get("out"), tuple) and len(keywords["out"]) == 1:
        (keywords["out"],) = keywords["out"]
    return operator(*arguments, **keywords)
