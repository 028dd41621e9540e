"""Variables: tensors that programs update in place, and that a failed call leaves as they were."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import Array, DType
from inloco._base.errors import ArgumentError, ShapeError
from inloco._base.memory import aligned_empty
from inloco._devices.device import AnyArray, DeviceArray, on_host
from inloco._pickles import reduced
from inloco._runtime.arrays import as_argument, refuse_lazy
from inloco._runtime.residence import Residence
from inloco._tracing.augmented import Augmentation, is_augmenting
from inloco._tracing.protocols import OPERATORS, Arithmetic, call_numpy, register_operators
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import active_trace, call_site, operating

_LOCK = type(threading.RLock())
_Result = TypeVar("_Result")


class Variable(Arithmetic):
    """Owns a copy of `initial`, whose shape, type and address never change.

    `v[index] = value` and `v += x` follow NumPy, directly and inside `jit`. Each call that uses a
    variable has it to itself, so concurrent calls lose no update. It lies on the device of the
    last call that used it.
    """

    def __init__(self, initial: Any) -> None:
        register_operators()
        with operating("Variable"):
            if active_trace.get() is not None:
                raise ArgumentError(
                    "it would be made only once, when tracing; make it outside the jitted function"
                )
            values = (
                initial.read() if isinstance(initial, Variable) else as_argument(initial, "the initial value")
            )
            dtype = dtypes.as_real_dtype(values.dtype)
        self._array = aligned_empty(values.shape, dtype)
        self._array[...] = on_host(values)
        self._residence = Residence(self._array)
        if isinstance(values, DeviceArray):
            self._residence.move_to(values.memory.device)
        # What messages call it where it is captured, and so has no parameter's name.
        self._label = f"the Variable made at {call_site()}"

    @staticmethod
    def _of_model(name: str, initial: Array) -> Variable:
        variable = Variable(initial)
        variable._label = name
        return variable

    def _showing(self, view: Array) -> Variable:
        """A variable for a part of this one's memory."""
        part = object.__new__(Variable)
        part._array, part._residence, part._label = view, self._residence, self._label
        return part

    def _is(self, array: AnyArray) -> bool:
        """Whether a call's array stands for this variable."""
        return array is self._array or (
            isinstance(array, DeviceArray) and array.memory is self._residence.mirror
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)

    @property
    def dtype(self) -> DType:
        return dtypes.as_dtype(self._array.dtype)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

    def __getattr__(self, name: str) -> Any:
        """A tensor's other members, such as `T` and `sum`. Outside `jit` they work on the live view."""
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a Variable has no attribute {name!r}")
        return getattr(np.asarray(self) if active_trace.get() is None else self[...], name)

    def read(self) -> Any:
        """A snapshot, which later writes do not change."""
        return OPERATORS["copy"](self)

    def assign(self, value: Any) -> Variable:
        """Replaces the whole value, as `v[...] = value` does."""
        self[...] = value
        return self

    def fill(self, value: Any) -> None:
        self[...] = value

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __getitem__(self, key: Any) -> Any:
        if active_trace.get() is None and is_augmenting(sys._getframe(1)):
            return Augmentation()
        return OPERATORS["index_variable"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(value) is Augmentation:
            locks = Locks([self, value.operand, *(key if type(key) is tuple else [key])])
            locks.around(lambda: self.__setitem__(key, value.function(self[key], value.operand)))
        else:
            OPERATORS["assign_variable"](self, key, value)

    def __len__(self) -> int:
        if not self.ndim:
            raise ShapeError("a variable of rank 0 has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A live view that cannot be written."""
        if active_trace.get() is not None:
            with operating("Variable"):
                raise ArgumentError(
                    "an array made of it while tracing would never change; use the variable itself"
                )
        return np.array(self._residence.window(self._array), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        if active_trace.get() is not None or any(
            isinstance(each, Variable) for each in keywords.get("out", ())
        ):
            return call_numpy(ufunc, arguments, keywords, method)
        return getattr(ufunc, method)(*_arrays(arguments), **keywords)

    def __array_function__(
        self, function: Any, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if active_trace.get() is not None and function.__name__ not in ("shape", "ndim", "size"):
            return call_numpy(function, arguments, keywords)
        with operating(function.__name__):
            refuse_lazy([*arguments, *keywords.values()], "an argument")
        # NumPy's own code then sees the variable through `__array__`.
        return function._implementation(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._residence.lock:
            return reduced("Variable", np.array(self._residence.window(self._array)))

    def __repr__(self) -> str:
        return f"Variable({self._residence.window(self._array)!r})"

    # Equality is element-wise, but a variable is one object for all its life.
    __hash__ = object.__hash__


def _arrays(values: tuple[Any, ...]) -> list[Any]:
    return [np.asarray(each) if isinstance(each, Variable) else each for each in values]


class Locks:
    """Holds the variables among some values. All callers take locks in one order, so none waits in a ring."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.variables: list[Variable] = []
        self._residences: list[Residence] = []
        for each in values:
            if isinstance(each, Variable):
                self.variables.append(each)
                self._residences.append(each._residence)
        if len(self._residences) > 1:
            self._residences = sorted(set(self._residences), key=id)

    def around(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Ctrl-C can come between any two lines of Python, so built-ins take, note and release the locks."""
        residences = self._residences
        if not residences:
            return work(*arguments)
        if len(residences) == 1:
            with residences[0].lock:
                return _keeping_live(residences, work, arguments)
        taken: list[Any] = []
        releases = map(_LOCK.release, taken)
        try:
            taken.extend(filter(_LOCK.acquire, [each.lock for each in residences]))
            return _keeping_live(residences, work, arguments)
        finally:
            list(releases)


def _keeping_live(
    residences: list[Residence], work: Callable[..., _Result], arguments: tuple[Any, ...]
) -> _Result:
    try:
        return work(*arguments)
    finally:
        for residence in residences:
            if residence.mirror is not None:
                residence.keep_live()


class Captures(Exception):
    """A traced function used variables that are not among its arguments. It is traced again with them."""

    def __init__(self, variables: tuple[Variable, ...]) -> None:
        self.variables = variables


def snapshots(variables: Sequence[Variable]) -> list[Array]:
    """Copies on the host, all from one moment."""
    return Locks(variables).around(
        lambda: [np.array(each._residence.window(each._array)) for each in variables]
    )
