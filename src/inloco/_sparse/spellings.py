"""Python's operators, for real and traced sparse matrices alike."""

from __future__ import annotations

from typing import Any, NoReturn

from inloco._base.errors import DTypeError
from inloco._tracing.composites import Composite
from inloco._tracing.protocols import OPERATORS


class Sparse(Composite):
    __slots__ = ()

    # This makes NumPy leave `array @ matrix` and `array * matrix` to us.
    __array_ufunc__ = None

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise DTypeError("a sparse matrix is not an array; use inloco.sparse's functions, or its to_dense()")

    @property
    def mT(self) -> Any:
        """The transpose of each member."""
        return OPERATORS["sparse.transpose"](self)

    T = mT

    def __matmul__(self, other: Any) -> Any:
        return OPERATORS["sparse.matmul"](self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return OPERATORS["sparse.right_matmul"](other, self)

    def __mul__(self, other: Any) -> Any:
        return OPERATORS["sparse.multiply"](self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return OPERATORS["sparse.divide"](self, other)

    def __neg__(self) -> Any:
        return self * -1

    def __add__(self, other: Any) -> Any:
        return OPERATORS["sparse.add"](self, other)

    def __sub__(self, other: Any) -> Any:
        return OPERATORS["sparse.add"](self, other, 1, -1)
