"""Running a model's nodes on traced tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from inloco._base.errors import InlocoError, UnsupportedError
from inloco._base.guards import DependsOnData, has_counts
from inloco._dispatch.containers import flattened
from inloco._graph import nodes
from inloco._graph.origin import Origin, originating_from, stamped
from inloco._models.blocks import Block, Convert, NeedsDriver, Node, Value, as_list
from inloco._models.counts import check_counts
from inloco._models.ends import Ends
from inloco._tracing.operands import constant
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import NeedsValues, current_trace


class Frame(NamedTuple):
    """A block, and the number of its node that is next, or that the frame after this one stands for."""

    block: Block
    number: int


class Stop(NamedTuple):
    """Where a walk met a need for computed values."""

    frames: tuple[Frame, ...]
    need: NeedsValues


class Walk:
    def __init__(self, convert: Convert) -> None:
        self._convert = convert
        self.values: dict[str, Value] = {}
        self._origins: dict[Origin, Origin] = {}

    def give(self, names: Iterable[str], values: Iterable[Value]) -> None:
        """With handles of their own: an input may be a variable that the model goes on to write."""
        for name, each in zip(names, values, strict=True):
            self.values[name] = Tensor(each.node) if isinstance(each, Tensor) else each

    def enter(self, block: Block) -> Frame:
        for name, (label, array) in block.weights.items():
            if name not in self.values:
                with originating_from(stamped(Origin("constant", f"initializer {label!r}", label))):
                    self.values[name] = constant(array)
        return Frame(block, 0)

    def call(self, block: Block, inputs: Sequence[Value]) -> list[Value]:
        self.give(block.inputs, inputs)
        # Each iteration is a use of its own of every operator, which checked runs tell apart by identity.
        outer, self._origins = self._origins, {}
        trace = current_trace()
        asked = trace.inquiries, trace.answers, trace.may_count
        trace.depth += 1
        try:
            results = self.run([self.enter(block)])
        finally:
            trace.depth -= 1
            self._origins, (trace.inquiries, trace.answers, trace.may_count) = outer, asked
        if isinstance(results, Stop):
            raise NeedsValues
        return results

    def run(self, start: Sequence[Frame], answers: Sequence[nodes.Node] = ()) -> list[Value] | Stop:
        """The outputs of the first frame's block. `answers` are for the first node."""
        frames, trace = list(start), current_trace()
        while True:
            block, number = frames[-1]
            if number == len(block.nodes):
                results: Any = [self.values[name] for name in frames.pop().block.outputs]
                if not frames:
                    return list(results)
                block, number = frames[-1]
            else:
                node = block.nodes[number]
                trace.answers, answers = answers, ()
                if node.origin not in self._origins:
                    self._origins[node.origin] = stamped(node.origin)
                operands = [self.values[name] if name else None for name in node.inputs]
                try:
                    with originating_from(self._origins[node.origin]):
                        results = self._converted(node, operands, trace.can_cut)
                except NeedsValues as need:
                    return Stop(tuple(frames), need)
                finally:
                    trace.answers = ()
                if isinstance(results, Block):
                    frames.append(self.enter(results))
                    continue
            self.values.update(zip(block.nodes[number].outputs, as_list(results), strict=False))
            frames[-1] = Frame(block, number + 1)

    def _converted(self, node: Node, operands: list[Value | None], may_count: bool) -> Any:
        """A node that cannot work on counts, or fails on them, is left until it can have real sizes."""
        trace, start = current_trace(), nodes.next_number()
        trace.inquiries, trace.may_count = [], may_count
        if not trace.may_break:
            return self._convert(node, operands, self)
        counts, effects = dict(trace.guards.counts), len(trace.effects)
        try:
            results = self._convert(node, operands, self)
            if isinstance(results, Block):
                # A cut within an operator's definition would part steps that must be seen together.
                given = flattened(each for each in operands if each is not None) if counts else ()
                if any(has_counts(size) for each in given for size in each.sizes):
                    raise DependsOnData
            elif trace.guards.counts:
                check_counts(flattened(as_list(results)), start)
            return results
        except InlocoError:
            if trace.depth or not trace.guards.counts:
                raise
        trace.inquiries, trace.guards.counts, trace.effects[effects:] = [], counts, []
        if counts:
            raise NeedsValues
        return self._converted(node, operands, False)


def trace_whole(convert: Convert, block: Block, ends: Ends, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
    """For a model that is called inside a jitted function, which cannot be cut."""
    walk = Walk(convert)
    walk.give(block.inputs, ends.inputs(inputs))
    results = walk.run([walk.enter(block)])
    if isinstance(results, Stop):
        assert isinstance(results.need, NeedsDriver)
        last = results.frames[-1]
        with originating_from(last.block.nodes[last.number].origin):
            raise UnsupportedError(
                "its iterations draw or change shapes, or stack outputs without a bound. "
                "A model can run so by itself, but not inside a jitted function"
            )
    return as_returned(ends.outputs(results))


def as_returned(results: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    # Handles of their own, so that a jitted caller who writes to one changes no input and no other output.
    own = tuple(Tensor(each.node) for each in results)
    return own[0] if len(own) == 1 else own
