"""The public functions on sparse matrices. Each runs at once on real ones, and traces on traced ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from inloco._base.dtypes import DType
from inloco._base.errors import ArgumentError, DTypeError, UnsupportedError
from inloco._dispatch.dispatcher import Dispatcher
from inloco._runtime.arrays import as_input, is_on_device
from inloco._sparse import kernels, structure
from inloco._sparse.matrix import CSRMatrix
from inloco._sparse.traced import TracedMatrix, as_traced
from inloco._tracing.operands import as_operand, as_tensor, is_traced, write_out
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import active_trace, operating

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _public(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    OPERATORS[f"sparse.{function.__name__}"] = function
    return function


def _is_traced(*values: Any) -> bool:
    return active_trace.get() is not None and any(
        isinstance(each, TracedMatrix) or is_traced(each) for each in values
    )


def _kernel(name: str, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a function on a traced matrix, with compile-time flags after the operands `names`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def trace(a: Any, *others: Any) -> Any:
            with operating(name):
                return function(as_traced(a), *others)

        labels = [*names, *["a flag"] * (function.__code__.co_argcount - len(names))]
        dispatcher = Dispatcher(trace, name, labels, is_direct=True)

        @wraps(function)
        def call(*arguments: Any, out: Any = None) -> Any:
            if not _is_traced(*arguments, out):
                return dispatcher(arguments, out)
            with operating(name):
                result = trace(*arguments)
                return result if out is None else write_out(result, out)

        return call

    return decorate


@_kernel("sparse.matmul", "a", "b")
def _product(a: TracedMatrix, b: Any, flips: tuple[bool, ...], conjugates: tuple[bool, ...]) -> Tensor:
    """The flags are for `a`, `b` and the result."""

    def oriented(x: Tensor, number: int) -> Tensor:
        x = x.conj() if conjugates[number] else x
        return x.mT if flips[number] and b.ndim > 1 else x

    b = as_tensor(b)
    return oriented(kernels.product(a.oriented(flips[0], conjugates[0]), oriented(b, 1)), 2).detached()


@_kernel("sparse.sampled_matmul", "pattern", "a", "b")
def _sampled(pattern: TracedMatrix, a: Any, b: Any) -> TracedMatrix:
    return kernels.sampled(pattern, as_tensor(a), as_tensor(b))


_softmax = _kernel("sparse.softmax", "a")(kernels.softmax)


@_kernel("sparse.multiply", "a", "b")
def _scaled(a: TracedMatrix, b: Any) -> TracedMatrix:
    return kernels.scaled(a, as_operand(b), False)


@_kernel("sparse.divide", "a", "b")
def _divided(a: TracedMatrix, b: Any) -> TracedMatrix:
    return kernels.scaled(a, as_operand(b), True)


def _advice(value: Any) -> str:
    return "; CSRMatrix.from_scipy converts SciPy's matrices" if hasattr(value, "tocsr") else ""


def _check_sparse(name: str, **values: Any) -> None:
    for label, value in values.items():
        if not isinstance(value, CSRMatrix | TracedMatrix):
            with operating(name):
                raise DTypeError(f"{label} must be a CSRMatrix, not a {type(value).__name__}{_advice(value)}")


def _dense(name: str, label: str, value: Any) -> Any:
    if (
        type(value) is np.ndarray
        or is_traced(value)
        or type(value) in (int, float, complex)
        or is_on_device(value)
    ):
        return value
    with operating(name):
        if isinstance(value, CSRMatrix | TracedMatrix) or hasattr(value, "tocsr"):
            raise DTypeError(f"{label} must be dense here, not a {type(value).__name__}{_advice(value)}")
        return as_input(value, label)


def _promoted(a: Any, b: Any) -> list[CSRMatrix]:
    if _is_traced(a, b):
        raise UnsupportedError("it makes a new pattern, which compiled code cannot; call it outside jit")
    dtype: DType = np.promote_types(a.dtype, b.dtype)
    return [CSRMatrix._of(each._pattern, each._values.astype(dtype, copy=False)) for each in (a, b)]


@_public
def matmul(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    transpose_output: bool = False,
    conjugate_output: bool = False,
    out: Any = None,
) -> Any:
    """`a @ b` for a sparse `a`. A dense `b`, which may be a vector, gives an array; a sparse one, a matrix.

    An adjoint is a conjugate transpose. A single matrix or a batch of 1 broadcasts. Missing entries are
    skipped, so they make no NaN of an Inf in `b`, and entries that cancel stay as stored zeros.
    """
    name = "sparse.matmul"
    _check_sparse(name, a=a)
    if (transpose_a and adjoint_a) or (transpose_b and adjoint_b):
        with operating(name):
            label = "a" if transpose_a and adjoint_a else "b"
            raise ArgumentError(f"only one of transpose_{label} and adjoint_{label} can be set")
    flips = bool(transpose_a or adjoint_a), bool(transpose_b or adjoint_b), bool(transpose_output)
    if isinstance(b, CSRMatrix | TracedMatrix):
        with operating(name):
            if out is not None:
                raise ArgumentError("a sparse result is always new, so it takes no out=")
            a, b = _promoted(a, b)
            result = structure.product(_oriented(a, flips[0], adjoint_a), _oriented(b, flips[1], adjoint_b))
            return _oriented(result, flips[2], conjugate_output)
    return _product(
        a, _dense(name, "b", b), flips, tuple(map(bool, (adjoint_a, adjoint_b, conjugate_output))), out=out
    )


def _oriented(a: CSRMatrix, flips: bool, conjugates: bool) -> CSRMatrix:
    if flips:
        return structure.transposed(a, conjugates)
    return CSRMatrix._of(a._pattern, a._values.conj()) if conjugates and a.dtype.kind == "c" else a


@_public
def right_matmul(x: Any, a: Any) -> Any:
    """`x @ a` for a dense `x`."""
    return matmul(a, x, transpose_a=True, transpose_b=True, transpose_output=True)


@_public
def sampled_matmul(pattern: Any, a: Any, b: Any) -> Any:
    """The dense product `a @ b`, computed only where the matrix `pattern` has entries.

    The values of `pattern` play no part. A single pattern serves a whole batch, such as attention's heads.
    """
    name = "sparse.sampled_matmul"
    _check_sparse(name, pattern=pattern)
    return _sampled(pattern, _dense(name, "a", a), _dense(name, "b", b))


@_public
def softmax(a: Any) -> Any:
    """The softmax of each row's stored entries. Missing ones count as -Inf, and an empty row stays empty."""
    _check_sparse("sparse.softmax", a=a)
    if a.dtype.kind == "c":
        with operating("sparse.softmax"):
            raise DTypeError(f"it takes a float32 or float64 matrix, not one of {a.dtype}")
    return _softmax(a)


@_public
def multiply(a: Any, b: Any) -> Any:
    """`a` times a scalar, or times an array of shape `(batch, 1, 1)`. The pattern stays, also for 0."""
    return _times("sparse.multiply", a, b, False)


@_public
def divide(a: Any, b: Any) -> Any:
    """`a / b`, for the same `b` as `multiply` takes."""
    return _times("sparse.divide", a, b, True)


def _times(name: str, a: Any, b: Any, divides: bool) -> Any:
    _check_sparse(name, a=a)
    return (_divided if divides else _scaled)(a, _dense(name, "b", b))


@_public
def transpose(a: Any, conjugate: bool = False) -> Any:
    """`a` with its last two axes swapped. The new pattern is worked out once for each old one."""
    _check_sparse("sparse.transpose", a=a)
    with operating("sparse.transpose"):
        return (
            a.oriented(True, bool(conjugate))
            if isinstance(a, TracedMatrix)
            else structure.transposed(a, bool(conjugate))
        )


@_public
def add(a: Any, b: Any, alpha: Any = 1, beta: Any = 1) -> CSRMatrix:
    """`alpha * a + beta * b` on the union of the patterns. A single matrix or a batch of 1 broadcasts."""
    _check_sparse("sparse.add", a=a, b=b)
    with operating("sparse.add"):
        a, b = _promoted(a, b)
        return structure.added(a, b, alpha, beta)
