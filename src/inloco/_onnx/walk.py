"""Running a model's nodes on traced tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inloco._base.errors import ModelError, UnsupportedError
from inloco._graph import nodes
from inloco._graph.origin import Origin, originating_from, stamped
from inloco._onnx.blocks import Block, NeedsDriver
from inloco._onnx.converters import CONVERTERS
from inloco._onnx.converters.limits import check_sizes
from inloco._onnx.definitions import body_of
from inloco._onnx.nodes import Node, check_types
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
    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self._origins: dict[Origin, Origin] = {}

    def enter(self, block: Block) -> Frame:
        for name, (label, array) in block.weights.items():
            if name not in self.values:
                with originating_from(stamped(Origin("constant", f"initializer {label!r}", label))):
                    self.values[name] = constant(array)
        return Frame(block, 0)

    def call(self, block: Block, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.values.update(zip(block.inputs, inputs, strict=True))
        # Each iteration is a use of its own of every operator, which checked runs tell apart by identity.
        outer, self._origins = self._origins, {}
        try:
            results = self.run([self.enter(block)])
        finally:
            self._origins = outer
        if isinstance(results, Stop):
            raise NeedsValues
        return results

    def run(self, start: Sequence[Frame], answers: Sequence[nodes.Node] = ()) -> list[Tensor] | Stop:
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
                trace.inquiries, trace.answers, answers = [], answers, ()
                if node.origin not in self._origins:
                    self._origins[node.origin] = stamped(node.origin)
                try:
                    with originating_from(self._origins[node.origin]):
                        results = self._convert(node)
                except NeedsValues as need:
                    return Stop(tuple(frames), need)
                finally:
                    trace.answers = ()
                if isinstance(results, Block):
                    frames.append(self.enter(results))
                    continue
            made = [results] if isinstance(results, Tensor) else results
            self.values.update(zip(block.nodes[number].outputs, made, strict=False))
            frames[-1] = Frame(block, number + 1)

    def _convert(self, node: Node) -> Tensor | Sequence[Tensor] | Block:
        """A block stands for the node: the branch that is taken, or the operator's definition."""
        operands = [self.values[name] if name else None for name in node.inputs]
        check_types(node.schema, [None if each is None else each.dtype for each in operands])
        parameters = node.schema.parameters
        if parameters is None:
            return body_of(node, operands)
        context = {"opset": node.opset, "output_count": len(node.outputs), "scope": self}
        keywords: Mapping[str, Any] = {**node.attributes, **context}
        results = CONVERTERS[node.operator](
            *operands, **{name: value for name, value in keywords.items() if name in parameters}
        )
        if isinstance(results, Sequence) and any(node.outputs[len(results) :]):
            raise ModelError(f"it has {len(node.outputs)} outputs, and gives only {len(results)} here")
        if not isinstance(results, Block):
            check_sizes(node.operator, [results] if isinstance(results, Tensor) else results)
        return results


def trace_whole(block: Block, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
    """For a model that is called inside a jitted function, which cannot be cut."""
    walk = Walk()
    walk.values.update(zip(block.inputs, inputs, strict=True))
    results = walk.run([walk.enter(block)])
    if isinstance(results, Stop):
        assert isinstance(results.need, NeedsDriver)
        last = results.frames[-1]
        with originating_from(last.block.nodes[last.number].origin):
            raise UnsupportedError(
                "its iterations depend on data, or change shapes. "
                "A model can run so by itself, but not inside a jitted function"
            )
    return as_returned(results)


def as_returned(results: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    # Handles of their own, so that a jitted caller who writes to one changes no input and no other output.
    own = tuple(Tensor(each.node) for each in results)
    return own[0] if len(own) == 1 else own
