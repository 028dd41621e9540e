"""Keeping variables whole through a failure, Ctrl-C or a fork.

A run that can stop halfway first saves what it may write. Any other saves nothing, and is left to finish.
That includes one which only its inputs could fail, as an assignment, once they have been tested.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from inloco._artifact.checks import NumericsCheck
from inloco._base.dtypes import Array, is_float
from inloco._base.errors import NumericsError
from inloco._base.interrupts import deferring_ctrl_c
from inloco._base.symbolic import evaluate
from inloco._devices import transfers
from inloco._devices.device import AnyArray, DeviceArray, on_host
from inloco._dispatch.calls import Call
from inloco._dispatch.footprints import hull_of, slice_of, updates_of
from inloco._graph import nodes
from inloco._graph.interpreter import interpret, written_index
from inloco._tracing.input_symbols import inputs_on_host
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.traced import NO_GRAPH
from inloco._tracing.variable import Variable

# The transactions that may be writing now, with their threads.
_running: dict[Transaction, int] = {}
# The threads that are about to fork. It is no lock, since Ctrl-C could leave one held.
_forking: set[int] = set()
_POLL_SECONDS = 0.001


class Transaction:
    """Runs a call on variables, whose locks must be held, so that all its writes happen or none."""

    def __init__(
        self, call: Call, variables: Sequence[Variable], inputs: Sequence[AnyArray], outs: Sequence[AnyArray]
    ) -> None:
        self._inputs, self._sizes = inputs, call.sizes
        self._scatters: list[tuple[AnyArray, nodes.Update]] = []
        self._scattered: list[tuple[AnyArray, tuple[Array, ...], Any]] = []
        self._parts: list[AnyArray] = []
        self._slices: list[tuple[AnyArray, AnyArray]] = []
        # On a GPU a run is many calls of the driver, and Ctrl-C could come between any two.
        self._is_divisible = call.device is not None
        self.can_stop = call.executable.artifact.can_stop
        self._suspects: list[AnyArray] | None = None
        if self.can_stop:
            self._find_written(call, variables, outs)
            self._suspects = self._find_suspects(call)

    def run(self, run: Callable[..., bytes | None], *arguments: Any) -> bytes | None:
        """The status that `run(*arguments)` gives."""
        if self._suspects is not None:
            self.can_stop = not _are_finite(self._suspects)
        if self.can_stop:
            self._save()
        try:
            _running[self] = thread = threading.get_ident()
            if self.can_stop:
                return self._run_or_restore(run, arguments)
            while _forking and thread not in _forking:
                del _running[self]
                time.sleep(_POLL_SECONDS)
                _running[self] = thread
            if self._is_divisible:
                with deferring_ctrl_c():
                    return run(*arguments)
            return run(*arguments)
        finally:
            _running.pop(self, None)

    def _run_or_restore(self, run: Callable[..., bytes | None], arguments: Sequence[Any]) -> bytes | None:
        try:
            status = run(*arguments)
            if status:
                self.restore()
        except BaseException:
            with deferring_ctrl_c():
                self.restore()
            raise
        return status

    def _find_written(self, call: Call, variables: Sequence[Variable], outs: Sequence[AnyArray]) -> None:
        inputs = self._inputs
        owned = {id(array) for array in (*inputs, *outs) for variable in variables if variable._is(array)}
        parts = [array for array in outs if id(array) in owned]
        for position in call.traced.mutated:
            array = inputs[position]
            if id(array) not in owned:
                continue
            updates = updates_of(call.traced, position)
            if updates is not None and call.traced.guards.counts:
                parts += hull_of(array, updates, call.traced.guards, call.sizes)
            elif updates is None or not array.flags.c_contiguous or not all(map(self._can_foresee, updates)):
                parts.append(array)
            else:
                parts += [slice_of(array, update, call.sizes) for update in updates if not update.limits]
                self._scatters += [(array, update) for update in updates if update.limits]
        self._parts = parts

    def _find_suspects(self, call: Call) -> list[AnyArray] | None:
        """The inputs that are checked, if nothing else can stop the run and testing them beats saving."""
        graph, checks = call.traced.graph, call.executable.artifact.checks
        if (
            self._is_divisible
            or graph is NO_GRAPH
            or any(isinstance(each, nodes.Loop) for each in graph.nodes)
        ):
            return None
        arrays = {id(node.origin): array for node, array in zip(graph.inputs, self._inputs, strict=False)}
        if not all(isinstance(each, NumericsCheck) and id(each.origin) in arrays for each in checks):
            return None
        suspects = [arrays[origin] for origin in dict.fromkeys(id(each.origin) for each in checks)]
        # Saving reads and writes.
        is_cheaper = sum(each.nbytes for each in suspects) <= 2 * sum(each.nbytes for each in self._parts)
        return suspects if is_cheaper else None

    def _can_foresee(self, update: nodes.Update) -> bool:
        """Whether its positions follow from the call's arrays by plain integer arithmetic."""
        return all(
            not is_float(node.dtype)
            and isinstance(node, nodes.Map | nodes.View | nodes.Constant | nodes.Formula | nodes.Input)
            and getattr(node, "position", 0) < len(self._inputs)
            for node in nodes.ancestors(update.operands[2:])
        )

    def _save(self) -> None:
        self._slices = self._slices or [(part, _empty_like(part)) for part in self._parts]
        for part, saved in self._slices:
            OPERATORS["copy"](part, out=saved)
        self._scattered.clear()
        for array, update in self._scatters:
            inputs = inputs_on_host(nodes.ancestors(update.operands[2:]), self._inputs)
            given = interpret(update.operands[2:], inputs, self._sizes)
            limits = [evaluate(limit, self._sizes) for limit in update.limits]
            # A kernel that meets a position out of range uses 0 in its place.
            positions = [
                np.where((-limit <= each) & (each < limit), each % limit, 0)
                for each, limit in zip(given, limits, strict=True)
            ]
            index = written_index(update, positions, self._sizes)
            saved = (
                OPERATORS["gather_array"](array, index) if isinstance(array, DeviceArray) else array[index]
            )
            self._scattered.append((array, index, saved))

    def restore(self, on_devices: bool = True) -> None:
        # All were saved before the first write, so the order does not matter.
        for part, saved in self._slices:
            if not isinstance(part, DeviceArray):
                np.copyto(part, on_host(saved))
            elif on_devices:
                OPERATORS["copy"](saved, out=part)
        for array, index, saved in self._scattered:
            if not isinstance(array, DeviceArray):
                array[index] = saved
            elif on_devices:
                OPERATORS["scatter_array"](array, index, saved)


@contextmanager
def restoring(variables: Sequence[Variable]) -> Iterator[None]:
    """For work of several runs, of which a later one may fail. The variables' locks must be held."""
    saved = [each.read() for each in variables]
    try:
        yield
    except BaseException:
        with deferring_ctrl_c():
            for variable, values in zip(variables, saved, strict=True):
                variable.assign(values)
        raise


def _of_other_threads() -> list[Transaction]:
    return [each for each, thread in _running.copy().items() if thread != threading.get_ident()]


def _before_fork() -> None:
    _forking.add(threading.get_ident())
    while not all(each.can_stop for each in _of_other_threads()):
        time.sleep(_POLL_SECONDS)


def _after_fork_in_parent() -> None:
    _forking.discard(threading.get_ident())


def _after_fork_in_child() -> None:
    _forking.clear()
    for transaction in _of_other_threads():
        del _running[transaction]
        # A child cannot use the driver, and so never sees what lies on a device.
        transaction.restore(on_devices=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )


def _are_finite(arrays: Sequence[AnyArray]) -> bool:
    try:
        for array in arrays:
            OPERATORS["check_numerics"](array, "")
    except NumericsError:
        return False
    return True


def _empty_like(array: AnyArray) -> AnyArray:
    if isinstance(array, DeviceArray):
        return transfers.empty(array.memory.device, array.shape, array.dtype)
    return np.empty_like(array)
