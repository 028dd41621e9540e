"""From what a caller passes to plain arrays and numbers, on one device, with their variables locked."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from inloco._base.errors import DeviceError, InlocoError, ShapeError
from inloco._base.symbolic import Shape
from inloco._devices.device import AnyArray, Device, DeviceArray
from inloco._dispatch.calls import Misfit
from inloco._dispatch.placement import Placement, place, settled
from inloco._dispatch.variants import Variants
from inloco._runtime.arrays import adopted, as_buffer, is_dask_array
from inloco._tracing.arguments import PLAIN_KINDS, PLAIN_TYPES, is_dynamic, is_plain, normalised
from inloco._tracing.composites import Composite, Unpacking
from inloco._tracing.trace import operating
from inloco._tracing.traced import Static
from inloco._tracing.variable import Captures, Locks, Variable

_USUAL_KINDS = PLAIN_KINDS | {ndarray}
_NEVER_ADOPTED = (ndarray, DeviceArray, Variable, Composite, int, float, complex)


class Adapted(NamedTuple):
    """Goes with arguments that have been made plain."""

    originals: Sequence[Any]
    captured: tuple[Variable, ...]
    variables: Sequence[Variable]
    outs: Sequence[Any]
    placement: Placement


class Adapter:
    """The half of a `Dispatcher` that repeated calls on plain arrays never need.

    `flat` makes the dispatcher for a function, and its names, that takes composite arguments in parts.
    """

    __call__: Callable[..., Any]

    def __init__(self, variants: Variants, flat: Callable[..., Any]) -> None:
        self.variants, self.title, self.names = variants, variants.title, variants.names
        # The variables that the function has been seen to use; each call passes them after its arguments.
        self.captured: tuple[Variable, ...] = ()
        self._unpacking = Unpacking(variants.function, variants.names, flat, self._device_for)

    def adapt(
        self, arguments: Sequence[Any], out: Any, proceed: Callable[..., Any], device: Device | None = None
    ) -> Any:
        """Calls `proceed` with plain arguments and outputs, variables locked and dynamic outputs resized.

        With a `device`, the call runs there.
        """
        if not _USUAL_KINDS.issuperset(map(type, arguments)):
            if any(isinstance(value, Composite) for value in arguments):
                return self._unpacking(arguments, out)
            if any(map(is_dask_array, arguments)):
                return self.lazily(self.variants.function, arguments, out)
        given = () if out is None else out if isinstance(out, tuple | list) else (out,)
        targets = (
            [each if type(each) is ndarray else self._adopted(each, "out=") for each in given]
            if given
            else ()
        )
        while True:
            captured = self.captured
            originals = (*arguments, *captured)
            names = self.variants.names_with(captured)
            ready = [*map(self._plain, originals, names), *targets]
            locks = Locks(ready)
            context = (originals, captured, locks.variables, given)
            try:
                result = locks.around(self._placed, proceed, ready, names, context, device, out is not None)
                return out if out is not None and proceed is self else result
            except Captures as found:
                self.capture(found)

    def _placed(
        self,
        proceed: Callable[..., Any],
        values: list[Any],
        names: Sequence[str],
        context: tuple[Sequence[Any], tuple[Variable, ...], Sequence[Variable], Sequence[Any]],
        device: Device | None,
        has_outs: bool,
    ) -> Any:
        """The rest of `adapt`, once the locks are held. `values` are the arguments, then the outputs."""
        placement = self._placement(values, names) if device is None else Placement(device, True, False)
        adapted = Adapted(*context, placement)
        if adapted.variables:
            values = settled(values, placement.device)
        if not has_outs:
            return proceed(values, None, adapted)
        return self._fitting(proceed, values[: len(names)], values[len(names) :], adapted)

    def lazily(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        out: Any,
        declared: Sequence[Shape] | None = None,
    ) -> Any:
        """A call on Dask arrays. That layer lies above this one, and is imported only when needed."""
        mapping = importlib.import_module("inloco._dask.mapping")
        return mapping.map_chunks(self, function, arguments, out, declared)

    def _placement(self, values: Sequence[Any], names: Sequence[str]) -> Placement:
        try:
            return place(self.variants.options.device, values, names)
        except DeviceError:
            with operating(self.title):
                raise

    def _device_for(self, arguments: Sequence[Any], out: Any) -> Device | None:
        """Where a call will run whose composite arguments are still whole."""
        outs = out if isinstance(out, tuple | list) else (out,)
        values = [*map(self._adopted, arguments, self.names), *(self._adopted(each, "out=") for each in outs)]
        return self._placement(values, self.names).device

    def _adopted(self, value: Any, name: str) -> Any:
        if value is None or isinstance(value, _NEVER_ADOPTED):
            return value
        try:
            array = adopted(value, name)
        except InlocoError:
            with operating(self.title):
                raise
        return value if array is None else array

    def capture(self, found: Captures) -> None:
        known = set(map(id, self.captured))
        self.captured += tuple(each for each in found.variables if id(each) not in known)

    def _plain(self, value: Any, name: str) -> Any:
        # Finding the caller's line is slow, so only values that may be refused pay for it.
        if is_plain(value) or isinstance(value, Variable):
            return value
        if value is None or type(value) is bool:
            return Static(value)
        if type(array := self._adopted(value, name)) is DeviceArray:
            return array
        with operating(self.title):
            return normalised(value, name)

    def _fitting(
        self, proceed: Callable[..., Any], arguments: list[Any], outs: Sequence[Any], adapted: Adapted
    ) -> Any:
        states = {number: each._state() for number, each in enumerate(outs) if is_dynamic(each)}
        try:
            for number in states:
                outs[number]._resize(outs[number].shape)
            result = proceed(arguments, self.views_of(outs), adapted)
            if type(result) is Misfit and states:
                for number in states:
                    outs[number]._resize(result.shapes[number])
                result = proceed(arguments, self.views_of(outs), adapted)
            if type(result) is Misfit:
                with operating(self.title):
                    raise ShapeError(result.reason)
            return result
        except BaseException:
            for number, state in states.items():
                outs[number]._restore(state)
            raise

    def views_of(self, outs: Sequence[Any]) -> list[AnyArray]:
        views = [each._array if type(each) is Variable else each for each in outs]
        for each in views:
            if type(each) is not DeviceArray and not (type(each) is ndarray and each.dtype in PLAIN_TYPES):
                break
        else:
            return views
        # A list of numbers is not a list of arrays, and is refused entry by entry.
        with operating(self.title):
            return [each._array if isinstance(each, Variable) else as_buffer(each, "out=") for each in outs]
