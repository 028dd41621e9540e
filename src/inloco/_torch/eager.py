"""The nodes that eager PyTorch runs."""

from collections.abc import Callable
from typing import Any

from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from inloco._base import log
from inloco._base.errors import UnsupportedError
from inloco._torch.nodes import example_tensors, is_member, is_random, operator_name
from inloco._torch.partition import why_eager

_announced: set[str] = set()


class EagerStep:
    """`reason` is why its converter declined the node, if it did."""

    def __init__(self, node: Any, reason: str | None) -> None:
        self.node, self.reads = node, node.all_input_nodes
        self._target, self._rest = node.target, None
        # The usual form of a view, of which a training step has hundreds.
        if node.args[:1] == tuple(self.reads) and self.reads and not node.kwargs:
            self._rest = None if self.reads[0] in tree_leaves(node.args[1:]) else node.args[1:]
        computes = any(True for _ in example_tensors(node)) and not (is_member(node) or is_random(node))
        # None for what is no work left to eager: a draw, a number, or a view for the caller.
        self.reason = (reason or why_eager(node)) if computes else None
        if self.reason and log.is_on() and (name := operator_name(node)) not in _announced:
            _announced.add(name)
            log.note(f"{name} runs in eager PyTorch: {self.reason}")

    def __call__(self, values: dict[Any, Any]) -> None:
        node = self.node
        if self._rest is not None:
            values[node] = self._target(values[self.reads[0]], *self._rest)
        else:
            arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = self._target(*arguments, **keywords)


def eager_graph(module: Any, reason: str, is_checked: bool) -> Callable[..., Any]:
    """For a whole graph of Dynamo's."""
    if is_checked:
        raise UnsupportedError(f"a graph cannot be checked: {reason}")
    log.note(f"a graph runs in eager PyTorch: {reason}")
    forward: Callable[..., Any] = module.forward
    return forward
