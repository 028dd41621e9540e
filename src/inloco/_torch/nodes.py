"""Questions about the nodes of an FX graph."""

import operator
from collections.abc import Iterator
from typing import Any

import torch

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def example(node: Any) -> Any:
    """Its value as PyTorch traced it: a fake tensor, a number, or a sequence of those."""
    return node.meta.get("val")


def example_tensors(node: Any, key: str = "val") -> Iterator[Any]:
    value = node.meta.get(key)
    members = value if isinstance(value, list | tuple) else [value]
    return (each for each in members if isinstance(each, torch.Tensor))


def is_number(node: Any) -> bool:
    return isinstance(example(node), _NUMBERS)


def is_member(node: Any) -> bool:
    """Whether it picks one of an operator's several results."""
    return node.target is operator.getitem


def is_view(node: Any) -> bool:
    """Whether it shows the memory of its first operand."""
    if is_member(node):
        return is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target.is_view)


def root(node: Any) -> Any:
    """The node whose memory it shows."""
    while is_view(node):
        node = node.args[0]
    return node


def is_write_back(node: Any) -> bool:
    """Whether it stores the last version of a mutated input, as AOTAutograd's graphs do at their end."""
    return node.target is torch.ops.aten.copy_.default and node.args[0].op == "placeholder"


def is_random(node: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    # The attention operators have the tag for the sake of their dropout.
    names = [each.name for each in node.target._schema.arguments] if hasattr(node.target, "_schema") else []
    arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
    return "dropout_p" not in names or arguments.get("dropout_p", 0) != 0


def operator_name(node: Any) -> str:
    """As "aten.add.Tensor"."""
    return str(node.target if isinstance(node.target, torch._ops.OpOverload) else node.target.__name__)
