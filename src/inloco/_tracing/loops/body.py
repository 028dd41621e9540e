"""One tracing of a loop's or a branch's body, and the tensors from before it that it uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from inloco._base import guards
from inloco._base.dtypes import DType
from inloco._base.errors import InlocoError, UnsupportedError
from inloco._base.symbolic import Integer, Symbol
from inloco._graph import nodes, scan_loop
from inloco._graph.counts import counts_used
from inloco._graph.in_place_loop import LoopTracing, State
from inloco._graph.nodes import Graph, Node
from inloco._graph.origin import Origin, originating_from
from inloco._tracing.capture.kinds import is_ours
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace


class Body:
    """A tensor from before it gets a placeholder when first used, and is a state if it is then written."""

    def __init__(self, origin: Origin, steps: Integer, start: Integer = 0, stride: Integer = 1) -> None:
        """`start` and `stride` give the index by which an error names a turn."""
        trace = current_trace()
        self.origin, self.steps, self._trace = origin, steps, trace
        self.parent: Body | None = trace.body
        self._number, self._writes = nodes.next_number(), trace.writes
        self._effects, self._inputs = len(trace.effects), set(trace.written_inputs)
        self._counts, self._local_counts = set(trace.guards.counts), trace.guards.local_counts
        self._lookups, self._selections = trace.lookups, trace.selections
        self._tracing = LoopTracing(steps, trace.effects, start, stride)
        # Whether a run that comes to it is sure to enter it.
        self.is_certain = False
        # By identity. Their states get a next value when the body closes.
        self._used: dict[int, tuple[Tensor, State]] = {}
        # Those that were read through a reshape which NumPy may or may not have copied.
        self.reshaped: list[Tensor] = []
        # An error of ours that the function has caught. A run could not take the same way.
        self.caught: BaseException | None = None
        # Whether the Python object of this identity existed before it.
        self.is_older: Callable[[int], bool] = lambda _: False
        trace.body, trace.lookups, trace.selections = self, [], dict(trace.selections)
        trace.depth += 1
        trace.writes += 1

    @property
    def counter(self) -> Symbol:
        return self._tracing.counter

    @property
    def own_counts(self) -> set[Symbol]:
        return self._trace.guards.counts.keys() - self._counts

    def placeholder(self, dtype: DType, shape: Sequence[Integer]) -> Node:
        return replace(scan_loop.placeholder(dtype, tuple(shape)), number=self._number)

    def contains(self, inner: Body | None) -> bool:
        return inner is not None and (inner is self or self.contains(inner.parent))

    def admit(self, tensor: Tensor) -> None:
        """For one that owns its memory, and belongs to a body around this one."""
        if self.parent is not None and tensor.body is not self.parent:
            self.parent.admit(tensor)
        placeholder = self.placeholder(tensor.dtype, tensor.sizes)
        self._used[id(tensor)] = tensor, State(placeholder, tensor._node, placeholder)
        tensor._node, tensor.body = placeholder, self

    def steady(self, node: Node) -> Node | None:
        """The node as it would be before this body and those around it; None if it varies."""
        firsts = {
            state.placeholder: state.first for each, state in self._used.values() if not self.writes(each)
        }
        (node,) = Graph.of((), [node], ()).rewritten(lambda each: firsts.get(each, each)).outputs
        if self.parent is not None:
            return self.parent.steady(node)
        is_varying = any(isinstance(each, scan_loop.Placeholder) for each in nodes.ancestors([node]))
        return None if is_varying or counts_used([node]) & self.own_counts else node

    def has_made(self, tensor: Tensor) -> bool:
        return self.contains(tensor.body) and not self.uses(tensor)

    def uses(self, tensor: Tensor) -> bool:
        return id(tensor) in self._used

    def writes(self, tensor: Tensor) -> bool:
        return tensor.written_at > self._writes

    def check_is_innermost(self) -> None:
        refuse_open_body(self)
        if self.caught is not None:
            raise self.caught

    def close(self, results: Sequence[Node]) -> None:
        """Gives the tensors from before it their old contents back. `results` are its other next values."""
        trace = self._trace
        with originating_from(self.origin):
            for tensor, _ in list(self._used.values()):
                # What it has been exchanged with ends here.
                tensor.identify()
                tensor.rivals = [each for each in tensor.rivals if not self.has_made(each)]
            for tensor in self.reshaped:
                tensor.refuse_reshape_if(self.writes(tensor))
            # The next turn would read what this one has put in doubt, so that is refused here.
            nexts = [tensor.node for tensor, _ in self._used.values()]
        trace.check_unused_lookups([*results, *nexts])
        for (key, (tensor, state)), node in zip(self._used.items(), nexts, strict=True):
            self._used[key] = tensor, state._replace(next=node)
            tensor._node, tensor.body = state.first, self.parent
        trace.body, trace.lookups, trace.selections = self.parent, self._lookups, self._selections
        trace.depth -= 1
        trace.writes += 1

    def discard(self) -> None:
        """Once closed, forgets that it was traced."""
        trace = self._trace
        del trace.effects[self._effects :]
        for count in self.own_counts:
            del trace.guards.counts[count], trace.guards.examples[count]
        trace.written_inputs, trace.guards.local_counts = self._inputs, self._local_counts

    def finish(self, states: Sequence[State], flag: Node | None) -> list[Node]:
        """Once closed, makes the loop. Gives the last values of these further states."""
        used = list(self._used.values())
        lasts = self._tracing.finish([*states, *(state for _, state in used)], flag)
        for (tensor, state), last in zip(used, lasts[len(states) :], strict=True):
            if state.next is not state.placeholder:
                tensor._replace(last)
        for tensor, _ in used:
            # A turn reads after the writes of the one before it.
            tensor.note_read()
        return lasts[: len(states)]

    def has_own_counts(self, values: Sequence[Integer]) -> bool:
        own = self.own_counts
        return any(not isinstance(each, int) and own & each.symbols for each in map(guards.resolve, values))


def note_caught(error: BaseException) -> BaseException:
    body = current_trace().body
    if body is not None and isinstance(error, InlocoError):
        body.caught = error
    return error


def refuse_raised(error: BaseException, around: Body | None) -> None:
    """For an error that ends the function. One from a body that may not run would pass for the data's."""
    body = current_trace().body
    while body is not None and body is not around and body.is_certain:
        body = body.parent
    if body is not None and body is not around and isinstance(error, Exception) and not is_ours(error):
        with originating_from(body.origin):
            raise UnsupportedError(
                f"its body raises {error!r} while it is traced, whether or not a run would come there; "
                "if data is to decide, return a flag and raise outside the jitted function"
            ) from error


def refuse_open_body(expected: Body | None) -> None:
    """Python leaves a `for` early without telling its iterator, so that shows only later."""
    body = current_trace().body
    if body is not None and body is not expected:
        with originating_from(body.origin):
            raise UnsupportedError(
                "a break, a return or an exception leaves its body, which is compiled only once; use "
                "il.while_loop for a loop that may end early, or Python's own range"
            )
