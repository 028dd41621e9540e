"""Random operators draw from PyTorch's generator, in their order, so they give eager PyTorch's values.

Most take nothing from their operand but its shape and strides. They are made independent of it here, so that
they run ahead of our kernels and cut no graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from inloco._torch.nodes import example, is_member, is_random
from inloco._torch.origins import called_name
from inloco._torch.symbols import Hoister
from inloco._torch.tensors import why_foreign

# AOTAutograd puts these in place of methods such as `uniform_`.
_FILLS = frozenset(
    {"random", "uniform", "normal_functional", "log_normal", "exponential", "cauchy", "geometric"}
    | {"bernoulli.p", "bernoulli.Tensor"}
)
_SHAPED_LIKE_OPERAND = _FILLS | {"rand_like", "randn_like", "randint_like"}


class _Draw:
    """The target of a node: calls `function` on an unfilled tensor of the given shape and strides."""

    tags = (torch.Tag.nondeterministic_seeded,)

    def __init__(self, name: str, function: Callable[..., Any], dtype: Any) -> None:
        self.__name__, self._function, self._dtype = name, function, dtype

    def __call__(self, shape: Any, strides: Any, *arguments: Any, **keywords: Any) -> Any:
        operand = torch.empty_strided(shape, strides, dtype=self._dtype, device="cpu")
        return self._function(operand, *arguments, **keywords)


def hoist_draws(graph: Any) -> None:
    hoister = Hoister(graph)
    for node in list(filter(is_random, graph.nodes)):
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        name = str(node.target).removeprefix("aten.")
        is_dropout = name == "native_dropout.default" and type(node.args[1]) in (int, float)
        is_dropout = is_dropout and node.args[2] is not False
        names = {name, name.split(".")[0]}
        if not (is_dropout or names & _SHAPED_LIKE_OPERAND):
            continue
        operand = example(node.args[0])
        if why_foreign(operand) or not hoister.knows([*operand.shape, *operand.stride()]):
            continue
        with graph.inserting_before(node):
            layout = [[hoister.node_for(each) for each in them] for them in (operand.shape, operand.stride())]
            if is_dropout:
                _expand_dropout(node, layout)
            else:
                was_in_place = names & _FILLS and called_name(node) not in names
                function = partial(_filled, node.target) if was_in_place else node.target
                node.target = _Draw(str(node.target), function, operand.dtype)
                node.args = (*layout, *node.args[1:])


def _filled(target: Any, operand: Any, *arguments: Any, **keywords: Any) -> Any:
    """The method's values depend on the operand's strides. The result has the strides that `target` gives."""
    method = getattr(operand, target.overloadpacket.__name__.removesuffix("_functional") + "_")
    method(*arguments, **keywords)
    return operand.contiguous() if target is torch.ops.aten.bernoulli.p else operand.clone()


def _expand_dropout(node: Any, layout: list[Any]) -> None:
    (operand, rate, _), (result, mask) = node.args, example(node)

    def added(target: Any, arguments: tuple[Any, ...], value: Any) -> Any:
        new = node.graph.call_function(target, arguments)
        new.meta = {**node.meta, "val": value}
        return new

    multiply = torch.ops.aten.mul.Tensor
    kept = added(_Draw(str(node.target), partial(_kept, 1 - rate), torch.bool), tuple(layout), mask)
    scale = 1 / (1 - rate) if rate < 1 else 0
    scaled = added(multiply, (added(multiply, (operand, kept), result), scale), result)
    for user in list(filter(is_member, node.users)):
        user.replace_all_uses_with((scaled, kept)[user.args[1]])
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def _kept(chance: float, operand: Any) -> Any:
    """As eager dropout draws its noise: in the order of the operand's memory, and not at all for rate 1."""
    mask = torch.empty_like(operand)
    return mask.bernoulli_(chance) if chance else mask.zero_()
