"""How Python's and NumPy's spellings reach our operators, which register themselves here by name."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from inloco._base.errors import UnsupportedError
from inloco._tracing.trace import operating

if TYPE_CHECKING:
    from inloco._tracing.tensor import Tensor

Method = Callable[..., "Tensor"]
OPERATORS: dict[str, Callable[..., Any]] = {}

_NUMPY_NAMES = {"amax": "max", "amin": "min", "around": "round", "astype": "cast"}


def forward(name: str) -> Method:
    return lambda self, *arguments, **keywords: OPERATORS[name](self, *arguments, **keywords)


def spellings(name: str) -> tuple[Method, Method, Method]:
    """The methods behind `x + y`, `y + x` and `x += y`."""
    return (
        forward(name),
        lambda self, other: OPERATORS[name](other, self),
        lambda self, other: OPERATORS[name](self, other, out=self),
    )


def call_numpy(
    function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], method: str = "__call__"
) -> Any:
    """Traces a NumPy function or ufunc as our operator of that name."""
    name = function.__name__
    operator = OPERATORS.get(_NUMPY_NAMES.get(name, name))
    if (
        operator is None
        or method != "__call__"
        or getattr(function, "__module__", "numpy") not in ("numpy", None)
    ):
        with operating(name if method == "__call__" else f"{name}.{method}"):
            raise UnsupportedError("inloco has no such operator, so it cannot be applied to a traced value")
    if isinstance(keywords.get("out"), tuple):
        (keywords["out"],) = keywords["out"]
    return operator(*arguments, **keywords)
