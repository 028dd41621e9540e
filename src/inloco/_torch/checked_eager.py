"""A node that eager PyTorch runs in a checked run."""

from functools import reduce
from operator import or_
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from inloco._graph.origin import INF, NAN
from inloco._torch.blame import Failure, first_bad, kinds_of, made
from inloco._torch.checked_parts import check_input
from inloco._torch.eager import EagerStep
from inloco._torch.nodes import example_tensors, is_member, is_view, is_write_back
from inloco._torch.origins import Origins, short_name
from inloco._torch.partition import why_eager


def computes(node: Any) -> bool:
    """Whether it gives tensors of its own making."""
    is_passive = is_member(node) or is_view(node) or is_write_back(node) or "empty" in short_name(node)
    return not is_passive and any(True for _ in example_tensors(node))


class CheckedEagerStep:
    def __init__(self, step: EagerStep, origins: Origins) -> None:
        self.node, self.reads, self._step, self._origins = step.node, step.reads, step, origins
        self._operator = origins.operators[step.node]
        self.position = origins.positions[self._operator.nodes[0]]
        self._is_inner = bool(step.node.users) and self._stays_inside(step.node)

    def _stays_inside(self, node: Any) -> bool:
        """Whether only later eager steps of the same operator read it. They may discard its NaN."""
        return all(
            user in self._operator.nodes and (why_eager(user) if computes(user) else self._stays_inside(user))
            for user in node.users
        )

    def __call__(self, values: dict[Any, Any]) -> None:
        node, operator = self.node, self._operator
        for each in self.reads:
            check_input(self._origins, each, values[each])
        self._step(values)
        for result in tree_leaves(values[node]):
            if not (wrong := kinds_of(result) & operator.origin.forbidden):
                continue
            operands = tree_leaves(map_arg((node.args, node.kwargs), values.__getitem__))
            given = reduce(or_, map(kinds_of, operands), 0)
            # A NaN among the operands excuses either kind, and an Inf only an Inf.
            if wrong := wrong & ~(NAN | INF if given & NAN else given):
                index, spelling = first_bad(result, wrong)
                error = made(operator, index, spelling, _elements(node, operands, result, index))
                values.setdefault(operator, Failure(error, self.position))
            if operator in values and not self._is_inner:
                raise values[operator]


def _elements(node: Any, operands: list[Any], result: Any, index: tuple[int, ...]) -> list[Any]:
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()) or result.layout != torch.strided:
        return []
    return [
        each.expand(result.shape)[index].item() if isinstance(each, torch.Tensor) else each
        for each in operands
        if isinstance(each, torch.Tensor | int | float | complex)
    ]
