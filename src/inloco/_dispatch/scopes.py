"""The calls of a jitted function. Each goes to the traces that were made for what it would read now."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, compress
from typing import Any

from inloco._base import log
from inloco._base.errors import ArgumentError
from inloco._base.symbolic import Symbol
from inloco._devices.device import AnyArray
from inloco._dispatch import causes
from inloco._dispatch.dispatcher import Dispatcher
from inloco._runtime.arrays import is_dask_array
from inloco._tracing.arguments import describe_freely
from inloco._tracing.capture import kinds
from inloco._tracing.capture.forms import Form
from inloco._tracing.capture.frozen import Frozen
from inloco._tracing.capture.reads import Check, Read, Reader, argument, reader
from inloco._tracing.capture.records import MAILBOX, Extra, History, Recording, Snapshot, Unfollowed
from inloco._tracing.capture.watch import Watch
from inloco._tracing.capture.writes import Writes
from inloco._tracing.trace import operating
from inloco._tracing.traced import ArrayType
from inloco._tracing.trees import is_branch
from inloco._tracing.variable import Variable

# These bound the memory, and the search, of a function whose surroundings keep changing.
_SCOPE_LIMIT = 256
_BYTE_LIMIT = 64 << 20


@dataclass(eq=False)
class Scope:
    """Traces that hold for as long as some checks do. Once it has a reader, its checks never change."""

    checks: dict[Read, Check]
    # What the dispatcher is given for the function's own arguments, and what it is given after them.
    arguments: list[Read]
    extras: list[Extra]
    dispatcher: Dispatcher = field(init=False)
    read: Reader = field(init=False)
    is_reusable: bool = False
    is_listed: bool = False
    # Where its values have the `MAILBOX`, if any of its traces needs that.
    mailbox: int | None = None
    takes_out: bool = True

    def run(self, values: Sequence[Any], out: Any) -> Any:
        if self.mailbox is None:
            return self.dispatcher(values, out)
        self.check_out(out)
        result = self.dispatcher(values, out)
        if not (mailbox := values[self.mailbox].value):
            return result
        finish = mailbox[-1]
        # What it holds refers to it in turn, and would keep the caller's arrays until a collection.
        mailbox.clear()
        delivered = finish(result if isinstance(result, tuple | list) else [result])
        return delivered if out is None else out

    def check_out(self, out: Any) -> None:
        if out is not None and not self.takes_out:
            with operating(self.dispatcher.title):
                raise ArgumentError(
                    "out= needs a function that gives only an array or a sequence of new arrays; pass the "
                    "arrays to fill as arguments, and write into them"
                )


@dataclass
class _Attempt:
    """A call that needs a new trace. Of the runs of the function that this takes, only the last counts."""

    function: Any
    arguments: Sequence[Any]
    history: History
    scope: Scope
    values: dict[Extra, Any]
    # Those of its last run.
    writes: Writes | None = None
    out: Any = None


class _Untraced(Exception):
    """A scope must trace, and so needs the function and the arguments as they were given."""


class _Outgrown(BaseException):
    """A trace has read more than its scope checks or passes."""

    def __init__(self, recording: Recording) -> None:
        self.extras = list(recording.used)


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


class Scopes:
    """With `is_shared`, it serves the copies of a function that come from pickles."""

    def __init__(self, form: Form, is_shared: bool = False) -> None:
        self._form, self._is_shared = form, is_shared
        # The latest first. Threads replace the list, and never change it.
        self._scopes: list[Scope] = []
        self._history = History()
        # Whether the latest trace was of no use to later calls.
        self._is_restless = False

    def release(self) -> None:
        for scope in self._scopes:
            scope.dispatcher.release()

    def call(self, function: Any, arguments: Sequence[Any], out: Any) -> Any:
        for scope in self._scopes:
            values = scope.read(function, arguments)
            if values is not None:
                try:
                    return scope.dispatcher(values, out) if scope.mailbox is None else scope.run(values, out)
                except _Untraced:
                    extras = dict(zip(scope.extras, values[len(arguments) :], strict=True))
                    break
        else:
            if any(map(is_dask_array, arguments)):
                return self._lazily(function, arguments, out)
            scope, extras = self._blank(arguments), {}
            if log.is_on():
                scope.dispatcher.variants.cause = self._why(function, arguments)
        attempt = _Attempt(function, arguments, self._history.copy(), scope, extras, out=out)
        result = self._traced(attempt, out)
        self._is_restless = not attempt.scope.is_reusable
        return result

    def _why(self, function: Any, arguments: Sequence[Any]) -> str:
        if self._is_restless:
            return "it changes what it reads, in a way that only running it can repeat"
        for scope in self._scopes[:1]:
            return causes.changed_read(scope.checks, function, arguments, self._takes_copies(scope))
        return causes.FIRST_CALL

    def _takes_copies(self, scope: Scope) -> bool:
        return self._is_shared and not scope.dispatcher.variants.has_state

    def _blank(self, arguments: Sequence[Any]) -> Scope:
        checks, passed = {}, []
        for number, (name, value) in enumerate(zip(self._form.names, arguments, strict=True)):
            read = argument(number, name)
            checks[read.through("type({})")] = Check("is", type(value))
            if self._form.is_passed(name, value):
                passed.append(read)
            elif kinds.is_atom(value):
                if isinstance(value, tuple | frozenset | slice):
                    checks[read.through("is_atom({})")] = Check("is", True)
                passed.append(read.through("Static({})"))
            else:
                passed.append(Read("Static(None)"))
        return self._scope(checks, passed, [])

    def _scope(self, checks: dict[Read, Check], arguments: list[Read], extras: list[Extra]) -> Scope:
        scope, form = Scope(checks, arguments, extras), self._form
        if MAILBOX in extras:
            scope.mailbox = len(arguments) + extras.index(MAILBOX)
        names = [*form.names, *(each.read.label for each in extras)]
        scope.dispatcher = Dispatcher(
            partial(_run, form, id(scope)), form.title, names, form.options, partial(_describe, extras)
        )
        return scope

    def _traced(self, attempt: _Attempt, out: Any) -> Any:
        first, token = attempt.scope, _attempt.set(attempt)
        own = reader({}, first.arguments)(attempt.function, attempt.arguments) or ()
        try:
            while True:
                scope = attempt.scope
                try:
                    return scope.run([*own, *map(attempt.values.get, scope.extras)], out)
                except _Outgrown as found:
                    reads = {each.read for each in found.extras}
                    extras = [*(each for each in scope.extras if each.read not in reads), *found.extras]
                    attempt.scope = self._scope(dict(scope.checks), scope.arguments, extras)
                except Unfollowed:
                    attempt.scope = self._blank(attempt.arguments)
                attempt.scope.dispatcher.variants.cause = scope.dispatcher.variants.cause
        finally:
            _attempt.reset(token)
            if attempt.scope.is_reusable:
                self._history = attempt.history
                self._keep(attempt.scope, first)

    def _keep(self, scope: Scope, replaced: Scope) -> None:
        if not scope.is_listed:
            scope.read = reader(
                scope.checks,
                [*scope.arguments, *(each.read for each in scope.extras)],
                self._takes_copies(scope),
            )
            scope.is_listed = True
        others = [each for each in self._scopes if each is not scope and each is not replaced]
        for each in others:
            each.dispatcher.release()
        burdens = accumulate(sum(map(_burden, each.checks.items())) for each in others)
        self._scopes = [scope, *compress(others, (each <= _BYTE_LIMIT for each in burdens))][:_SCOPE_LIMIT]

    def _lazily(self, function: Any, arguments: Sequence[Any], out: Any) -> Any:
        """Dask computes later, from what the function reads now."""
        form = self._form
        named = dict(zip(form.names, arguments, strict=True))
        fixed = {name: value for name, value in named.items() if not form.is_passed(name, value)}
        passed = {name: value for name, value in named.items() if name not in fixed}
        frozen = Frozen(function, form, fixed, Snapshot())
        return Dispatcher(frozen, form.title, list(passed), form.options)(list(passed.values()), out)


def _run(form: Form, scope_id: int, *stand_ins: Any) -> Any:
    """What a scope's dispatcher traces."""
    attempt = _attempt.get()
    if attempt is None or id(scope := attempt.scope) != scope_id:
        raise _Untraced
    if attempt.writes is not None:
        attempt.writes.undo()
    count = len(form.names)
    recording = Recording(
        attempt.history, dict(zip(scope.extras, stand_ins[count:], strict=True)), attempt.values
    )
    watch, values = Watch(recording), list(stand_ins[:count])
    attempt.writes = watch.outside.writes
    for number, (name, passed, value) in enumerate(
        zip(form.names, scope.arguments, attempt.arguments, strict=True)
    ):
        read = argument(number, name)
        if passed == read:
            watch.argument(read, value, values[number])
        elif not passed.operands:
            if name in form.static:
                attempt.history.pinned.add(read)
            elif is_branch(value):
                recording.trees.add(read)
            values[number] = value
            watch.outside.meet(value, read)
    try:
        result = form.run(watch, attempt.function, values)
    except Exception:
        # A provisional stand-in may be the cause.
        _require_extras(scope, recording)
        raise
    if not all(check.agrees(scope.checks.get(read, check)) for read, check in recording.checks.items()):
        # Another thread has changed something meanwhile.
        raise Unfollowed
    _require_extras(scope, recording)
    if scope.is_listed and not (recording.is_reusable and recording.checks.keys() <= scope.checks.keys()):
        raise _Outgrown(recording)
    if not scope.is_listed:
        scope.checks |= recording.checks
    scope.is_reusable = recording.is_reusable
    scope.takes_out &= recording.takes_out
    scope.check_out(attempt.out)
    return result


def _require_extras(scope: Scope, recording: Recording) -> None:
    if not recording.used.keys() <= set(scope.extras):
        raise _Outgrown(recording) from None


def _burden(entry: tuple[Read, Check]) -> int:
    """The bytes that a check keeps alive or goes through; a guess for a program or a digest."""
    read, (relation, value) = entry
    if relation == "alike" or read.template.startswith("digest"):
        return _BYTE_LIMIT // 16
    return (
        value.size * value.dtype.itemsize
        if isinstance(value, Variable)
        else len(value)
        if isinstance(value, bytes)
        else 0
    )


def _describe(
    extras: Sequence[Extra], arrays: Sequence[AnyArray]
) -> tuple[list[ArrayType], dict[Symbol, int]]:
    types, sizes = describe_freely(arrays)
    for position, extra in zip(
        range(len(arrays) - 1, -1, -1), (each for each in extras[::-1] if each.is_array), strict=False
    ):
        shape = types[position].shape if extra.has_free_sizes else arrays[position].shape
        types[position] = ArrayType(types[position].dtype, shape, not extra.is_argument)
    used = {size for each in types for size in each.shape}
    return types, {symbol: size for symbol, size in sizes.items() if symbol in used}
