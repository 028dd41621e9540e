"""The traces and plans of one function, each reused for as long as its guards hold."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from inloco._base import log
from inloco._base.capacity import allocating
from inloco._base.fingerprint import fingerprint
from inloco._base.guards import Guards
from inloco._base.recent import Recent
from inloco._base.symbolic import Symbol
from inloco._base.target import Target
from inloco._devices.device import AnyArray, Device
from inloco._dispatch import causes
from inloco._dispatch.plans import Compiled, PlanKey, compile_trace
from inloco._graph.origin import Checking, checked_as
from inloco._tracing.draws import has_seeds
from inloco._tracing.options import Options
from inloco._tracing.trace import call_site
from inloco._tracing.traced import NO_GRAPH, ArrayType, Static, Traced, trace_function
from inloco._tracing.variable import Variable

# Bounds the memory of a function that specialises on ever new sizes or values.
VARIANT_LIMIT = 64
_SIGNATURE_LIMIT = 256
_COVER_LIMIT = 16
_SUSPICIOUS_COUNT = 16

# By the types of the arguments, the latest first. Threads replace a list, and never change it.
Traces: TypeAlias = dict[Hashable, list[Traced]]


@dataclass(frozen=True)
class Copied:
    """A function that came from a pickle, and so may come again, with every task of a computation."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def _add(traces: Traces, key: Hashable, traced: Traced) -> None:
    if len(traces) >= _SIGNATURE_LIMIT:
        traces.clear()
    traces[key] = [traced, *traces.get(key, ())][:VARIANT_LIMIT]


class _SharedTraces(Traces):
    """Unlike a dict, it can be referred to weakly."""


# Those of copied functions, by all that a function could read when it was traced.
_shared: Recent[_SharedTraces] = Recent(16)


class Variants:
    """`names` are those of the function's positional arguments, and `title` its own."""

    def __init__(
        self, function: Callable[..., Any], title: str, names: Sequence[str], options: Options
    ) -> None:
        self.function, self.title, self.names, self.options = function, title, names, options
        # For the log: why its latest trace was needed, or its first will be.
        self.cause = causes.FIRST_CALL
        self.traces: Traces = {}
        # What `prepare` has found for its latest ranges. Threads replace it, and never change it.
        self.covers: dict[Hashable, Any] = {}
        # Whether a trace uses variables or seeds that it was not passed.
        self.has_state = False
        # Whether host arrays with gaps are copied, so that no layout needs a plan of its own.
        self.packs_inputs = False
        # The `Entry` of the cache that keeps these.
        self.entry: Any = None
        # A stored trace that ends in a graph break leads only to stored segments, which cannot be traced.
        # So once one of those has lacked something, each break is traced again when it is first met.
        self.follows_stored_breaks = False

    def names_with(self, captured: Sequence[Variable]) -> Sequence[str]:
        return [*self.names, *(each._label for each in captured)] if captured else self.names

    def traced(
        self,
        arguments: Sequence[Any],
        arrays: Sequence[AnyArray],
        types: Sequence[ArrayType],
        guards: Guards,
        duplicates: Mapping[int, int],
        captured: Sequence[Variable],
        needs_graph: bool = False,
    ) -> Traced:
        """One that serves the call. `guards` have its sizes for examples, and take a new trace's answers."""
        for traced in self.traces.get(_signature(arguments, types, duplicates), ()):
            is_enough = traced.graph is not NO_GRAPH or (
                not needs_graph and (traced.continuation is None or self.follows_stored_breaks)
            )
            if is_enough and traced.serves(arguments, arrays, guards.examples):
                return traced
        return self._trace(arguments, arrays, types, guards, duplicates, captured)

    def _trace(
        self,
        arguments: Sequence[Any],
        arrays: Sequence[AnyArray],
        types: Sequence[ArrayType],
        guards: Guards,
        duplicates: Mapping[int, int],
        captured: Sequence[Variable],
    ) -> Traced:
        key, shared = _signature(arguments, types, duplicates), None
        if isinstance(self.function, Copied) and not captured:
            statics = [each.value for each in arguments if isinstance(each, Static)]
            likeness = fingerprint(
                (self.function.function, self.names, self.options, statics, guards.invented)
            )
            shared = None if likeness is None else _shared.get(likeness, _SharedTraces)
        # The statics are in the likeness, which tells copies of one object to be equal.
        kinds = _signature(
            [None if isinstance(each, Static) else each for each in arguments], types, duplicates
        )
        for traced in shared.get(kinds, ()) if shared else ():
            if traced.serves(arguments, (), guards.examples):
                break
        else:
            names = self.names_with(captured)
            with (
                log.timed("traced", self.title, partial(self._why, key, arguments, names, arrays, guards)),
                checked_as(self.options.checking or Checking()),
                allocating("its constants"),
            ):
                traced = trace_function(self.function, arguments, names, types, guards, duplicates, captured)
            is_general = not (
                traced.input_symbols or traced.fixed_inputs or traced.reshapes or has_seeds(traced)
            )
            if shared is not None and is_general:
                _add(shared, kinds, traced)
        self.has_state |= bool(captured) or has_seeds(traced)
        for twin in self.traces.get(key, ()):
            if twin.graph is NO_GRAPH and twin.adopt(traced):
                return twin
        if len(earlier := self.traces.get(key, [])) == _SUSPICIOUS_COUNT:
            self._warn_of_numbers(earlier[0], arguments, guards)
        _add(self.traces, key, traced)
        self._note_change()
        return traced

    def _warn_of_numbers(self, latest: Traced, arguments: Sequence[Any], guards: Guards) -> None:
        """If they are why the latest trace did not serve."""
        sizes = guards.examples
        if latest.watched or not latest.guards.hold_for(sizes):
            return
        if latest.steps and latest.scalar_arrays(arguments, sizes) is None:
            warnings.warn(
                f"{self.title}, called at {call_site()}, is traced anew for each value of a number, which is "
                "slow; loop over il.range in place of range, and index an array in place of a list",
                RuntimeWarning,
                stacklevel=1,
            )

    def compiled(
        self, traced: Traced, key: PlanKey, sizes: dict[Symbol, int], target: Target, device: Device | None
    ) -> Compiled | None:
        """None if it has to be compiled, and the trace has no graph."""
        found: Sequence[Compiled] = traced.plans.get(key, ())
        for compiled in found:
            if compiled.guards.hold_for(sizes):
                return compiled
        if traced.graph is NO_GRAPH:
            return None
        conditions = traced.guards.extended(dict(sizes))
        with log.timed("compiled", self.title, partial(causes.new_plan, traced, key, self.names, sizes)):
            compiled = Compiled(conditions, compile_trace(traced, key, conditions, target))
            if device is not None:
                # The driver compiles too.
                compiled.on(device)
        traced.plans[key] = [compiled, *traced.plans.get(key, ())][:VARIANT_LIMIT]
        self._note_change()
        return compiled

    def keeps(self, wanted: Iterable[Compiled]) -> bool:
        """False if later ones have taken the place of any."""
        traces = [traced for found in list(self.traces.values()) for traced in found]
        return set(wanted) <= {each for it in traces for found in list(it.plans.values()) for each in found}

    def note_cover(self, key: Hashable, cover: Any) -> None:
        self.covers = dict([(key, cover), *self.covers.items()][:_COVER_LIMIT])
        self._note_change()

    def _note_change(self) -> None:
        if self.entry is not None:
            self.entry.is_stale = True

    def _why(
        self,
        key: Any,
        arguments: Sequence[Any],
        names: Sequence[str],
        arrays: Sequence[AnyArray],
        guards: Guards,
    ) -> str:
        traces = dict(self.traces)
        if guards.invented:
            return "a new program"
        if any(each.serves(arguments, arrays, guards.examples) for each in traces.get(key, ())):
            self.cause = "the cache lacks something that this call needs"
        elif key in traces:
            self.cause = causes.unserved(traces[key][0], arguments, names, arrays, guards.examples)
        elif traces:
            self.cause = causes.new_signature(key, reversed(traces), arguments, names, guards.examples)
        return self.cause


def _signature(arguments: Sequence[Any], types: Sequence[ArrayType], duplicates: Mapping[int, int]) -> Any:
    kinds = tuple(
        (each.key,)
        if isinstance(each, Static)
        else type(each)
        if isinstance(each, int | float | complex)
        else None
        for each in arguments
    )
    return kinds, tuple(types), tuple(duplicates.items())
