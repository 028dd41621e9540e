"""Objects made of several arrays, such as sparse matrices, as arguments and results of compiled code."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from inloco._base.dtypes import Array
from inloco._devices import transfers
from inloco._devices.device import Device


class Composite:
    """Marks a type that has an entry in `ADAPTERS`."""

    __slots__ = ()


class Form(Hashable, Protocol):
    """What is fixed about a composite argument when compiling."""

    @property
    def labels(self) -> Sequence[str]:
        """A name for each of its arrays."""

    def assemble(self, tensors: Sequence[Any], number: int) -> Composite:
        """Its stand-in as argument `number` of a traced function."""


class Adapter(Protocol):
    def split(self, value: Any, is_extended: bool) -> tuple[Form, Sequence[Array]]:
        """`is_extended` asks also for the arrays that are made only on demand."""

    def result(self, value: Any) -> tuple[Any, Callable[[Array], Any]]:
        """The tensor that a run must compute, and what makes the caller's object, or an `Awaiting`, of it."""


ADAPTERS: dict[type, Adapter] = {}


class NeedsExtension(Exception):
    """The function needs the arrays of argument `number` that are made only on demand."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass(frozen=True, slots=True)
class Awaiting:
    """A result that is completed by parts of the call's arguments."""

    finish: Callable[[Sequence[Any]], Any]


class Unpacking:
    """Calls a function with its composite arguments taken apart, through dispatchers that `make` gives.

    Their arrays never change, so they stay on the device that `device_for` finds for a call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        names: Sequence[str],
        make: Callable[[Any, Sequence[str]], Any],
        device_for: Callable[[Sequence[Any], Any], Device | None],
    ) -> None:
        self._function, self._names, self._make, self._device_for = function, names, make, device_for
        self._extended: set[int] = set()
        self.dispatchers: dict[tuple[Form | None, ...], Any] = {}

    def __call__(self, arguments: Sequence[Any], out: Any) -> Any:
        forms: list[Form | None] = []
        flat: list[Any] = []
        device = self._device_for(arguments, out)
        for number, value in enumerate(arguments):
            if isinstance(value, Composite):
                form, parts = ADAPTERS[type(value)].split(value, number in self._extended)
                forms.append(form)
                flat += parts if device is None else [transfers.mirror_of(device, each) for each in parts]
            else:
                forms.append(None)
                flat.append(value)
        try:
            result = (self.dispatchers.get(tuple(forms)) or self._dispatcher(tuple(forms)))(flat, out)
        except NeedsExtension as need:
            self._extended.add(need.number)
            return self(arguments, out)
        if type(result) is tuple:
            return tuple(each.finish(arguments) if type(each) is Awaiting else each for each in result)
        return result.finish(arguments) if type(result) is Awaiting else result

    def _dispatcher(self, forms: tuple[Form | None, ...]) -> Any:
        whole = self._function

        def function(*flat: Any) -> Any:
            values = iter(flat)
            return whole(
                *(
                    form.assemble(list(islice(values, len(form.labels))), number) if form else next(values)
                    for number, form in enumerate(forms)
                )
            )

        names = [
            f"{name}.{label}" if form else name
            for name, form in zip(self._names, forms, strict=True)
            for label in (form.labels if form else [""])
        ]
        return self.dispatchers.setdefault(forms, self._make(function, names))
