"""The two things that can become of what a function reads: `jit` follows it, and `compile` keeps it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.errors import ArgumentError
from inloco._graph import nodes
from inloco._runtime.arrays import as_argument
from inloco._tracing.capture.kinds import is_atom
from inloco._tracing.capture.reads import Check, Read
from inloco._tracing.number import Number
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace
from inloco._tracing.traced import frozen

# Bounds what is remembered of a function that reads ever new places.
_HISTORY_LIMIT = 1 << 16


class Record:
    """By itself it keeps nothing, and every value is a constant."""

    def __init__(self) -> None:
        # The objects from outside, by identity, each with the first read that gave it.
        self.known: dict[int, tuple[Any, Read]] = {}
        self.checks: dict[Read, Check] = {}

    def value(self, read: Read, fetch: Callable[[], Any]) -> Any:
        return fetch()

    def pin(self, read: Read, digest: Any) -> None:
        """The trace depends on all that an object holds."""
        self.checks[read] = Check("==", digest)

    def stand_in(self, read: Read, value: Any) -> Any:
        """For an array, a number or a list of numbers; None if the trace is to take its value as it is."""
        return None

    def unfollow(self, values: Iterable[Any]) -> None:
        """Python needs what these stand for. If that can be had in another trace, this one ends."""


class Snapshot(Record):
    """What was read once stays so, for all later traces of a program. Arrays are copied."""

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._values = {key: self._kept(value) for key, value in (stored or {}).items()}

    def value(self, read: Read, fetch: Callable[[], Any]) -> Any:
        key = str(read)
        if key not in self._values:
            self._values[key] = self._kept(fetch())
        return self._values[key]

    def pin(self, read: Read, digest: Any) -> None:
        if self.value(read, lambda: digest) != digest:
            raise ArgumentError(
                f"{read.label} has changed since the program was compiled, and no copy of it could be kept; "
                "compile again"
            )

    def _kept(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if id(value) not in self._copies:
            copy = value.copy()
            copy.flags.writeable = False
            self._copies[id(value)] = value, copy
        return self._copies[id(value)][1]

    def end_trace(self) -> None:
        """The originals may now change, or be freed."""
        self._copies.clear()
        self.checks.clear()

    def stored(self) -> dict[str, Any]:
        """For a pickle. Other objects come with the function."""
        return {
            key: each for key, each in self._values.items() if is_atom(each) or isinstance(each, np.ndarray)
        }


@dataclass
class History:
    """What the traces of a function have shown about the things that it reads."""

    # The last number, list or shape that each read gave.
    latest: dict[Read, Any] = field(default_factory=dict)
    varying: set[Read] = field(default_factory=set)
    # Those whose values Python needs.
    pinned: set[Read] = field(default_factory=set)

    def copy(self) -> History:
        if len(self.latest) > _HISTORY_LIMIT:
            return History()
        return History(dict(self.latest), set(self.varying), set(self.pinned))

    def varies(self, read: Read, value: Any) -> bool:
        key = frozen(value)
        if self.latest.setdefault(read, key) != key:
            self.varying.add(read)
        return read in self.varying


@dataclass(frozen=True)
class Extra:
    """Something from outside that each call passes after the function's own arguments."""

    read: Read
    is_array: bool
    has_free_sizes: bool = False
    # Whether it comes from a list among the arguments, and so counts as an input in a checked run.
    is_argument: bool = False


class Unfollowed(BaseException):
    """Ends a trace, which is to be made again with more things pinned. The user's handlers let it pass."""


class Recording(Record):
    """Arrays become inputs. So do numbers, and the sizes of arrays, once they have been seen to change."""

    def __init__(self, history: History, stand_ins: Mapping[Extra, Any], values: dict[Extra, Any]) -> None:
        """`values` gets those of the extras that have no stand-in yet."""
        super().__init__()
        self._history, self._given, self._values = history, stand_ins, values
        self.used: dict[Extra, Any] = {}
        self._inputs: dict[nodes.Node, Read] = {}
        self._numbers: dict[Read, type] = {}

    def stand_in(self, read: Read, value: Any) -> Any:
        history = self._history
        if read in history.pinned:
            return None
        if isinstance(value, list):
            if not (read.is_argument or history.varies(read, value)):
                return None
            extra, value = (
                Extra(read.through("array({})"), True, True, read.is_argument),
                as_argument(value, read.label),
            )
        elif isinstance(value, int | float | np.generic):
            if not history.varies(read, value):
                return None
            extra = Extra(read, isinstance(value, np.generic))
        else:
            shape = as_argument(value, read.label).shape
            extra = Extra(read, True, history.varies(read.attribute("shape"), shape))
        if extra not in self.used:
            self._values[extra] = value
            stand_in = self.used[extra] = self._given[extra] if extra in self._given else _provisional(value)
            if isinstance(stand_in, Tensor) and stand_in.position is not None:
                stand_in.is_scalar = isinstance(value, np.generic)
                self._inputs[current_trace().inputs[stand_in.position]] = read
            elif isinstance(stand_in, Number):
                self._numbers[read] = type(value)
        return self.used[extra]

    def unfollow(self, values: Iterable[Any]) -> None:
        values = list(values)
        reads = {read for each in values if isinstance(each, Tensor) for read in self._reads_behind(each)}
        if not reads and any(isinstance(each, Tensor) or not each.is_size for each in values):
            # Ints come first: they are the ones that serve as axes, counts and keys.
            reads = {read for read, kind in self._numbers.items() if kind is int} or set(self._numbers)
        if reads:
            self._history.pinned |= reads
            raise Unfollowed

    def _reads_behind(self, tensor: Tensor) -> list[Read]:
        """Empty if it also depends on the function's own arrays."""
        trace = current_trace()
        behind = [each for each in nodes.ancestors([tensor.node]) if isinstance(each, nodes.Input)]
        arrays = [each for each in behind if each not in trace.scalar_inputs.values()]
        return [self._inputs[each] for each in arrays] if all(each in self._inputs for each in arrays) else []


def _provisional(value: Any) -> Any:
    """Good enough to finish this trace, which is then repeated with the value as an argument."""
    if type(value) in (int, float):
        return value
    array, trace = as_argument(value, "a captured value"), current_trace()
    node = trace.new_input(dtypes.as_dtype(array.dtype), array.shape, array, "a captured value", 0)
    return Tensor(node, node.position)
