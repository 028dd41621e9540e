"""Running one node by itself. Weights are arguments, so like nodes share one program and its kernels."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from inloco._base.dtypes import Array
from inloco._base.errors import InlocoError
from inloco._base.symbolic import Symbol
from inloco._devices.device import AnyArray
from inloco._dispatch.dispatcher import Dispatcher
from inloco._models.blocks import Block, Node
from inloco._models.graph_breaks import Segments
from inloco._models.outline import Outline
from inloco._tracing.arguments import describe_freely
from inloco._tracing.options import Options
from inloco._tracing.traced import ArrayType


class Steps:
    def __init__(self, outline: Outline, options: Options) -> None:
        self._outline, self._options = outline, options
        self._shared: dict[Hashable, Dispatcher] = {}
        self._own: dict[Node, Dispatcher] = {}

    def run(self, node: Node, operands: Mapping[str, Array]) -> dict[str, Array]:
        """`operands` are in the order of `node.reads`. Raises an error that names the node."""
        try:
            return self.attempt(node, operands)
        except InlocoError:
            self._own[node] = self._program(node)
        return self.attempt(node, operands)

    def attempt(self, node: Node, operands: Mapping[str, Array]) -> dict[str, Array]:
        """The same, but an error may name another node of its kind."""
        if node not in self._own:
            wiring = tuple(name and node.inputs.index(name) for name in node.inputs)
            settings = node if node.blocks else self._outline.settings(node)
            key = node.operator, wiring, tuple(map(bool, node.outputs)), settings
            if key not in self._shared:
                self._shared[key] = self._program(node)
            self._own[node] = self._shared[key]
        results = self._own[node](list(operands.values()))
        made = results if isinstance(results, tuple) else [results]
        return dict(zip(filter(None, node.outputs), made, strict=True))

    def _program(self, node: Node) -> Dispatcher:
        inputs = list(dict.fromkeys(node.reads))
        block = Block([node], inputs, list(filter(None, node.outputs)), {})
        first = Segments(self._outline.convert, block).first
        describe = _describe_exactly if self._outline.needs_sizes(node) else describe_freely
        # A direct dispatcher keeps no scratch memory between calls.
        return Dispatcher(first, self._outline.title, inputs, self._options, describe, is_direct=True)


def _describe_exactly(arrays: Sequence[AnyArray]) -> tuple[list[ArrayType], dict[Symbol, int]]:
    return [ArrayType(each.dtype, each.shape) for each in arrays], {}
