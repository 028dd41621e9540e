"""The error classes. Each derives from `InlocoError` and the built-in a caller would expect."""

from typing import Any, TypeVar

_Kind = TypeVar("_Kind", bound=type)
_PRIVATE: set[type] = set()
# Where messages send those who bring PyTorch code to `jit` or `load`.
TORCH_COMPILE = 'torch.compile(model, backend="inloco")'


class InlocoError(Exception):
    """Base of every error that inloco raises."""

    # Set once the message names an operator and its origin, so that outer layers add no second one.
    _located = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Our private subclasses are nothing to a caller, and may be gone when the pickle is read.
        kinds = (each for each in type(self).__mro__ if each not in _PRIVATE)
        public = next(each for each in kinds if not each.__module__.startswith("inloco."))
        return public, self.args, vars(self)


class ShapeError(InlocoError, ValueError):
    """Sizes or ranks do not fit together."""


class AliasingError(InlocoError, ValueError):
    """Buffers overlap in a way that cannot be run, or an output cannot be written."""


class ModelError(InlocoError, ValueError):
    """A model file is unreadable or invalid."""


class ArgumentError(InlocoError, ValueError):
    """An argument or option has a value that makes no sense."""


class DTypeError(InlocoError, TypeError):
    """An element type is unknown, or wrong for the operation."""


class BoundsError(InlocoError, IndexError):
    """An index lies outside its axis."""


class NumericsError(InlocoError, FloatingPointError):
    """A checked computation met a NaN or an infinity.

    `operator` made it, or is "input" or "constant"; `origin` is the source line, or the name of the
    node or input; `index` is the first such element; `kind` is "nan" or "inf"; and `operands` are the
    numbers that an element-wise operator made it from. `iterations` has the index of each compiled loop
    around the operator, from the outermost. Under `torch.compile`, `module` is the path of the operator's
    module, and `is_gradient` says whether it was the backward pass.
    """

    _located = True
    iterations: tuple[int, ...] = ()
    module: str = ""
    is_gradient: bool = False

    def __init__(
        self,
        message: str,
        operator: str = "",
        origin: str = "",
        index: tuple[int, ...] = (),
        kind: str = "",
        operands: tuple[float, ...] = (),
    ) -> None:
        super().__init__(message)
        self.operator, self.origin, self.index, self.kind, self.operands = (
            operator,
            origin,
            index,
            kind,
            operands,
        )


class UnsupportedError(InlocoError, NotImplementedError):
    """The request is valid, but inloco cannot run it."""


class DeviceError(InlocoError, RuntimeError):
    """A device is missing or cannot run the generated code, or an array is on the wrong one."""


# Tracebacks and pickles then name them as users do.
for _each in (InlocoError, *InlocoError.__subclasses__()):
    _each.__module__ = "inloco"


def private(kind: _Kind) -> _Kind:
    """For a subclass that only we tell apart. Tracebacks give it the name of its public base."""
    _PRIVATE.add(kind)
    kind.__module__, kind.__name__ = "inloco", kind.__bases__[0].__name__
    kind.__qualname__ = kind.__name__
    return kind


@private
class UnparsableModel(ModelError):
    """The data is not in the format of a model at all."""


def locate(error: InlocoError, place: str) -> None:
    """Put `place` before the message, unless an inner handler has named one."""
    if not error._located:
        error.args = (f"{place}: {error}",)
        error._located = True
