"""A program tied to its buffers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from inloco._base.errors import ArgumentError
from inloco._devices.device import AnyArray, DeviceArray
from inloco._runtime.device_run import DeviceRun
from inloco._runtime.executable import new_arena
from inloco._tracing.calls import Call
from inloco._tracing.dispatcher import Dispatcher
from inloco._tracing.explain import explain
from inloco._tracing.transactions import Locks, Undo
from inloco._tracing.variable import Variable


class Binding:
    """Made by `Program.bind`. It keeps its buffers alive, and serves one thread at a time."""

    def __init__(
        self, call: Call, arguments: Sequence[Any], outs: Sequence[AnyArray], variables: Sequence[Variable]
    ) -> None:
        inputs = [each for each in arguments if isinstance(each, np.ndarray | DeviceArray)]
        self._call, self._locks, self._undo = call, Locks(variables), Undo(call, variables, inputs, outs)
        # Views of our own, so that reshaping the caller's objects in place changes nothing here.
        self._inputs = [each.view() for each in inputs]
        scalars = call.traced.scalar_arrays(arguments, call.sizes) or []
        arrays = [*self._inputs, *scalars, *(each.view() for each in outs)]
        self._run = (
            call.run.bound(call.words, arrays, range(len(inputs), len(inputs) + len(scalars)))
            if isinstance(call.run, DeviceRun)
            else partial(call.run, call.words, new_arena(call.scratch_bytes), *arrays)
        )
        self._places = [(each._residence, each._residence.mirror) for each in variables]
        self._is_plain = not (variables or call.fixed_arrays)

    @property
    def scratch_bytes(self) -> int:
        return self._call.scratch_bytes

    def explain(self) -> str:
        """As `Program.explain`, for these buffers."""
        return explain(self._call.executable.plan)

    def dispatch(self) -> None:
        """Runs the program on what the buffers hold now."""
        status = self._run() if self._is_plain else self._run_guarded()
        if status is not None:
            raise self._call.error(status)

    def _run_guarded(self) -> bytes | None:
        with self._locks:
            for residence, mirror in self._places:
                if residence.mirror is not mirror:
                    residence.move_to(None if mirror is None else mirror.device)
            if not self._call.has_values_of(self._inputs):
                raise ArgumentError(
                    "an input that sets a shape, an axis or a branch has changed since bind; bind again"
                )
            self._undo.save()
            status = self._run()
            if status is not None:
                self._undo.restore()
            return status


class SegmentedBinding(Binding):
    """For a program with sizes or branches that depend on data. Each dispatch is an ordinary call."""

    def __init__(
        self, call: Call, dispatcher: Dispatcher, arguments: Sequence[Any], outs: Sequence[Any]
    ) -> None:
        self._call, self._dispatcher = call, dispatcher
        self._arguments, self._outs = (
            [each.view() if isinstance(each, np.ndarray | DeviceArray) else each for each in values]
            for values in (arguments, outs)
        )

    def explain(self) -> str:
        return explain(*(each.plan for each in self._dispatcher.latest))

    def dispatch(self) -> None:
        self._dispatcher(self._arguments, self._outs)
