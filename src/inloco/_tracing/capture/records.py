"""The two things that can become of what a function reads: `jit` follows it, and `compile` keeps it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy as np

from inloco._base.errors import ArgumentError
from inloco._devices.device import on_host
from inloco._graph import nodes
from inloco._runtime.arrays import as_argument
from inloco._tracing.capture.kinds import is_array, is_atom, is_fixed, with_contents
from inloco._tracing.capture.reads import Check, Read, reader
from inloco._tracing.complex_tensor import input_tensor
from inloco._tracing.number import Number, example_of, lift
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace
from inloco._tracing.traced import Static, carried, frozen

# Bounds what is remembered of a function that reads ever new places.
_HISTORY_LIMIT = 1 << 16
Store = Callable[[Any, Any, Any], None]


def examples_of(value: Any) -> Any:
    """With the numbers of the call being traced, in place of their stand-ins."""
    if type(value) is tuple and not is_atom(value):
        return with_contents(value, list(map(examples_of, value)))
    return example_of(value)


class Record:
    """By itself it keeps nothing, and every value is a constant."""

    # A snapshot takes in containers whole, and has its own copies of arrays.
    is_snapshot = False

    def __init__(self) -> None:
        # The objects from outside, by identity, each with the first read that gave it.
        self.known: dict[int, tuple[Any, Read]] = {}
        self.checks: dict[Read, Check] = {}
        # False if the function has changed what it read, in a way that only running it can repeat.
        self.is_reusable = True
        # The arguments that are dicts, lists, tuples or dataclasses.
        self.trees: set[Read] = set()

    def is_in_tree(self, read: Read) -> bool:
        return read.root in self.trees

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
        trace = current_trace()
        for value in values:
            if isinstance(value, Tensor) and (steady := _steady(value)) is not None:
                trace.fresh.make_real(steady, trace.size_inputs)

    def take_shape(self, tensor: Tensor) -> None:
        """A new array is made in its likeness."""

    def repeat(self, store: Store, owner: Any, source: Read, key: Any, value: Any) -> bool:
        """Has each call make this write, if that can be done."""
        return False


class Snapshot(Record):
    """What was read once stays so, for all later traces of a program. Arrays are copied."""

    is_snapshot = True

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._reads: dict[str, Read] = {}
        self._values = {key: self._kept(value) for key, value in (stored or {}).items()}

    def value(self, read: Read, fetch: Callable[[], Any]) -> Any:
        key = str(read)
        # Two classes may have one name.
        while self._reads.setdefault(key, read) != read:
            key += "'"
        if key not in self._values:
            self._values[key] = self._kept(fetch())
        return self._values[key]

    def stand_in(self, read: Read, value: Any) -> Any:
        """A copy of another library's array."""
        if isinstance(value, np.ndarray) or not is_array(value):
            return None
        return self.value(read.through("array({})"), lambda: on_host(as_argument(value, read.label)))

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

    def stored(self, function: Any, arguments: Sequence[Any]) -> dict[str, Any]:
        """For a pickle. Other objects come with the function, unless they have since been replaced."""

        entries = {}
        for key, value in list(self._values.items()):
            if is_atom(value) or key not in self._reads:
                entries[key] = value
                continue
            (now,) = reader({}, [self._reads[key]])(function, arguments) or (None,)
            if isinstance(value, np.ndarray):
                # If the function's own array will do, the pickle has it only once.
                entries[key] = now if type(now) is type(value) and frozen(now) == frozen(value) else value
            elif now is not value and not (
                isinstance(value, MethodType | BuiltinMethodType) and now == value
            ):
                entries[key] = value
        return entries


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


class Extra(NamedTuple):
    """Something from outside that each call passes after the function's own arguments."""

    read: Read
    is_array: bool
    has_free_sizes: bool = False
    # Whether it comes from a list among the arguments, and so counts as an input in a checked run.
    is_argument: bool = False


# A new list for each call, in which it finds what turns the arrays of its run into its result.
MAILBOX = Extra(Read("carried([])"), False)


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
        self._numbers: set[Read] = set()
        self._shapes: set[Read] = set()
        self.takes_out = True

    def deliver(self, finish: Callable[[Sequence[Any], Sequence[Any]], Any], takes_out: bool) -> None:
        """Has each call end in `finish`, which gets its arguments and numbers, and then its arrays."""
        slot, self.takes_out = self._passed(MAILBOX, carried([])), takes_out
        current_trace().repeats.append(
            lambda values: values[slot.number].value.append(partial(finish, values))
        )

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
        elif isinstance(value, int | float | complex | np.generic):
            return self._number(read, value) if history.varies(read, value) else None
        else:
            shape = as_argument(value, read.label).shape
            extra = Extra(read, True, self.is_in_tree(read) or history.varies(read.attribute("shape"), shape))
        tensor = self._passed(extra, value)
        self._inputs[current_trace().inputs[tensor.position]] = read
        return tensor

    def _number(self, read: Read, value: Any) -> Any:
        is_typed = isinstance(value, np.generic)
        extra = Extra(read.through("{}.item()") if is_typed else read, False)
        number = self._passed(extra, value.item() if is_typed else value)
        if isinstance(number, Number):
            number.is_captured = True
            self._numbers.add(read)
        return lift(type(value), number) if is_typed else number

    def take_shape(self, tensor: Tensor) -> None:
        self._shapes |= self._reads_behind(tensor)

    def _passed(self, extra: Extra, value: Any) -> Any:
        if extra not in self.used:
            self._values[extra] = value
            self.used[extra] = self._given[extra] if extra in self._given else _provisional(value)
        return self.used[extra]

    def unfollow(self, values: Iterable[Any]) -> None:
        super().unfollow(values := list(values))
        reads: set[Read] = set()
        for value in values:
            if isinstance(value, Tensor):
                steady = _steady(value)
                reads |= set() if steady is None else self._reads_behind(steady)
            elif value.is_captured:
                reads |= self._numbers
        if reads:
            self._history.pinned |= reads
            raise Unfollowed

    def repeat(self, store: Store, owner: Any, source: Read, key: Any, value: Any) -> bool:
        if (new := self.getter(value)) is None:
            return False
        target = self.carried(source, owner)
        current_trace().changes_state = True
        current_trace().repeats.append(lambda values: store(target(values), key, new(values)))
        return True

    def getter(self, value: Any) -> Callable[[Sequence[Any]], Any] | None:
        """What gives it from a call's arguments and numbers."""
        if isinstance(value, Number):
            return itemgetter(value.slot())
        if is_atom(value) or (is_fixed(value) and id(value) not in self.known):
            return lambda _: value
        if id(value) in self.known:
            return self.carried(self.known[id(value)][1], value)
        if type(value) is tuple and all(parts := list(map(self.getter, value))):
            return lambda values: tuple(each(values) for each in parts if each)
        return None

    def carried(self, read: Read, value: Any) -> Callable[[Sequence[Any]], Any]:
        slot = self._passed(Extra(read.through("carried({})"), False), carried(value))
        return lambda values: values[slot.number].value

    def _reads_behind(self, tensor: Tensor) -> set[Read]:
        """Empty if it also depends on the function's own arrays."""
        trace = current_trace()
        behind = [
            each
            for each in nodes.ancestors(part.node for part in tensor.parts)
            if isinstance(each, nodes.Input)
        ]
        arrays = [each for each in behind if each not in trace.scalar_inputs.values()]
        if not all(each in self._inputs for each in arrays):
            return set()
        return {self._inputs[each] for each in arrays} or self._numbers | self._shapes


def _steady(tensor: Tensor) -> Tensor | None:
    """As it would be outside the body of a compiled loop; None if it differs from turn to turn."""
    body = current_trace().body
    if body is None:
        return tensor
    found = {id(part): node for part in tensor.parts if (node := body.steady(part.node)) is not None}
    return tensor.mapped(lambda part: Tensor(found[id(part)])) if len(found) == len(tensor.parts) else None


def _provisional(value: Any) -> Any:
    """Good enough to finish this trace, which is then repeated with the value as an argument."""
    if type(value) in (int, float, complex, Static):
        return value
    array = as_argument(value, "a captured value")
    return input_tensor(array.dtype, array.shape, array, "a captured value", 0)
