"""A program tied to its buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.errors import ArgumentError
from inloco._devices.device import AnyArray, DeviceArray
from inloco._dispatch.calls import Call, Packing
from inloco._dispatch.dispatcher import Dispatcher
from inloco._dispatch.explain import explain
from inloco._dispatch.transactions import Transaction
from inloco._runtime.aliasing import Overlap, overlap
from inloco._runtime.arrays import is_on_device
from inloco._runtime.device_run import DeviceRun
from inloco._runtime.executable import new_arena
from inloco._tracing.arguments import is_dynamic
from inloco._tracing.draws import Drawing
from inloco._tracing.variable import Locks, Variable

_Bind = Callable[[Sequence[Any], Any], "Binding"]


class Binding:
    """Made by `Program.bind`. It keeps its buffers alive, and serves one thread at a time."""

    def __init__(
        self, call: Call, arguments: Sequence[Any], outs: Sequence[AnyArray], variables: Sequence[Variable]
    ) -> None:
        inputs = [each for each in arguments if isinstance(each, np.ndarray | DeviceArray)]
        self._call, self._locks = call, Locks(variables)
        self._inputs = _own_views(inputs)
        scalars = call.traced.scalar_arrays(arguments, call.sizes) or []
        self._arrays = arrays = [*self._inputs, *scalars, *_own_views(outs)]
        drawing = call.run if isinstance(call.run, Drawing) else None
        run = drawing.run if drawing else call.run
        self._run: Callable[[], bytes | None]
        if isinstance(run, DeviceRun):
            fixed = [at for at, each in enumerate(call.traced.scalars, len(inputs)) if each.stream is None]
            self._run = run.bound(call.words, arrays, fixed)
        else:
            run = run.bound(arrays) if isinstance(run, Packing) else run
            self._start = partial(run, call.words, new_arena(call.scratch_bytes))
            self._run = partial(self._start, *arrays)
        if drawing:
            self._run = partial(drawing.around, self._run, arrays)
        if variables and not call.is_atomic:
            self._run = partial(Transaction(call, variables, inputs, outs).run, self._run)
        self._places = [(each._residence, each._residence.mirror) for each in variables]
        self._is_plain = not (variables or call.fixed_arrays)

    @property
    def scratch_bytes(self) -> int:
        return self._call.scratch_bytes

    def explain(self) -> str:
        """As `Program.explain`, for these buffers."""
        return explain(self._call.executable.artifact)

    def dispatch(self) -> None:
        """Runs the program on what the buffers hold now."""
        status = self._run() if self._is_plain else self._locks.around(self._run_guarded)
        if status is not None:
            raise self._call.error(status)

    def _position_of(self, array: Array) -> int | None:
        """Its place among the bound arrays, if `_swap` can put another there."""
        call = self._call
        if not (self._is_plain and call.device is None) or isinstance(call.run, Drawing):
            return None
        found = [at for at, each in enumerate(self._arrays) if overlap(each, array) is not Overlap.NONE]
        return found[0] if len(found) == 1 and self._arrays[found[0]].shape == array.shape else None

    def _swap(self, at: int, new: Array) -> bool:
        """Takes another array in the place of one, if that needs no new plan, table or scratch memory."""
        call, arrays = self._call, self._arrays.copy()
        old, arrays[at] = arrays[at], new
        is_written = at in call.traced.mutated or at >= len(call.traced.inputs)
        if old.shape != new.shape or old.strides != new.strides or (is_written and not new.flags.writeable):
            return False
        for each in call.distances:
            if at in (each.one, each.other) and not each.holds(arrays[each.one], arrays[each.other]):
                return False
        self._arrays, self._run = arrays, partial(self._start, *arrays)
        return True

    def _run_guarded(self) -> bytes | None:
        for residence, mirror in self._places:
            if residence.mirror is not mirror:
                residence.move_to(None if mirror is None else mirror.device)
        if self._call.fixed_arrays and not self._call.has_values_of(self._inputs):
            raise ArgumentError(
                "an input that sets a shape, an axis or a branch has changed since bind; bind again"
            )
        return self._run()


class SegmentedBinding(Binding):
    """For a program with sizes or branches that depend on data. Each dispatch is an ordinary call."""

    def __init__(
        self, call: Call, dispatcher: Dispatcher, arguments: Sequence[Any], outs: Sequence[Any]
    ) -> None:
        self._call, self._dispatcher = call, dispatcher
        self._arguments, self._outs = _own_views(arguments), _own_views(outs)

    def explain(self) -> str:
        return explain(*(each.artifact for each in self._dispatcher.latest))

    def dispatch(self) -> None:
        self._dispatcher(self._arguments, self._outs)

    def _position_of(self, array: Array) -> None:
        return None


class FollowingBinding(Binding):
    """For buffers whose memory can be replaced. It binds again when that has happened."""

    def __init__(self, bind: _Bind, arrays: Sequence[Any], outs: Sequence[Any] | None) -> None:
        self._bind, self._arrays, self._outs = bind, _own_views(arrays), outs and _own_views(outs)
        self._renew()

    def _renew(self) -> None:
        # Resizing an output would lose its values, so one that is an input too must fit as it is.
        outs = self._outs and [
            np.asarray(each) if is_dynamic(each) and any(each is other for other in self._arrays) else each
            for each in self._outs
        ]
        self._bound = self._bind(self._arrays, outs)
        self._call = self._bound._call
        self._watches = list(filter(None, map(_watch, (*self._arrays, *(self._outs or ())))))

    def explain(self) -> str:
        return self._bound.explain()

    def dispatch(self) -> None:
        for watch in self._watches:
            if watch.has_moved() and not watch.follow(self._bound):
                self._renew()
                break
        self._bound.dispatch()


def following(bind: _Bind, arrays: Sequence[Any], out: Any) -> Binding:
    """`bind(arrays, out)`, kept up to date if some of these can move."""
    outs = out if out is None or isinstance(out, tuple | list) else [out]
    if any(map(_watch, (*arrays, *(outs or ())))):
        return FollowingBinding(bind, arrays, outs)
    return bind(arrays, out)


class _BufferWatch:
    def __init__(self, buffer: Any) -> None:
        self._buffer, self._store = buffer, buffer._state()
        self._position: int | None = None

    def has_moved(self) -> bool:
        return self._buffer._state() is not self._store

    def follow(self, binding: Binding) -> bool:
        """The short way, for a stream of frames."""
        store = self._buffer._state()
        if self._position is None:
            self._position = binding._position_of(self._store)
        if self._position is None or not binding._swap(self._position, store):
            return False
        self._store = store
        return True


class _TensorWatch:
    """For one of PyTorch's tensors on the host, which `resize_` and `set_` move."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self._place = tensor, (tensor.data_ptr(), tensor.shape)

    def has_moved(self) -> bool:
        return (self._tensor.data_ptr(), self._tensor.shape) != self._place

    def follow(self, binding: Binding) -> bool:
        return False


def _watch(value: Any) -> _BufferWatch | _TensorWatch | None:
    if hasattr(value, "_resize"):
        return _BufferWatch(value)
    return _TensorWatch(value) if hasattr(value, "data_ptr") and not is_on_device(value) else None


def _own_views(values: Sequence[Any]) -> list[Any]:
    """So that reshaping the caller's objects in place changes nothing here."""
    return [each.view() if isinstance(each, np.ndarray | DeviceArray) else each for each in values]
