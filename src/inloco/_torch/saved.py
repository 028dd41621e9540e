"""The layout of the tensors that the forward graph saves for the backward one.

No user sees those, so the images among them keep their channels innermost, as a convolution gives them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch.partitioners import default_partition

from inloco._torch.nodes import example, is_member, is_view, operator_name, root
from inloco._torch.partition import why_eager

aten = torch.ops.aten
# With fewer, a convolution keeps its rows innermost.
_MANY_CHANNELS = 8
# Parts of the names of operators that read images, beside the element-wise ones.
_IMAGE_OPERATORS = ("convolution", "batch_norm", "_pool", "aten.mean.", "aten.sum.", "aten.cat.")


def split_joint_graph(joint: Any, inputs: Any, *, num_fwd_outputs: int, **keywords: Any) -> tuple[Any, Any]:
    forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **keywords)
    (output,) = forward.graph.find_nodes(op="output")
    results, saved = set(output.args[0][:num_fwd_outputs]), set(output.args[0][num_fwd_outputs:])
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for image in _images(forward.graph):
        aliases = list(_aliases(image))
        names = [each.name for each in aliases if each in saved]
        if not names or not results.isdisjoint(aliases) or not placeholders.keys() >= set(names):
            continue
        received = [each for name in names for each in _aliases(placeholders[name])]
        readers = {user for each in (*aliases, *received) for user in each.users}
        if all(map(_takes_any_strides, readers - {output, *aliases, *received})):
            value = example(image)
            value = value.new_empty((value.shape[0], *value.shape[2:], value.shape[1])).movedim(-1, 1)
            for each in aliases:
                each.meta["val"] = value
    return forward, backward


def _images(graph: Any) -> list[Any]:
    """The results of convolutions, and what is computed from them in the same rank."""
    found: dict[Any, None] = {}
    for node in graph.nodes:
        maker = node.args[0] if is_member(node) else node
        if not (
            isinstance(value := example(node), torch.Tensor) and value.ndim > 2 and _takes_any_strides(maker)
        ):
            continue
        sources = (example(each) for each in map(root, maker.all_input_nodes) if each in found)
        is_image = maker.target is aten.convolution.default or any(
            each.ndim == value.ndim for each in sources
        )
        if is_image and not (isinstance(value.shape[1], int) and value.shape[1] < _MANY_CHANNELS):
            found[node] = None
    return list(found)


def _aliases(node: Any) -> Iterator[Any]:
    yield node
    for user in node.users:
        if user.target in (aten.alias.default, aten.detach.default):
            yield from _aliases(user)


def _takes_any_strides(node: Any) -> bool:
    """Eager PyTorch would refuse some views, or pass the strides on to its result."""
    if not isinstance(node.target, torch._ops.OpOverload) or is_view(node) or why_eager(node):
        return False
    return torch.Tag.pointwise in node.target.tags or any(
        each in operator_name(node) for each in _IMAGE_OPERATORS
    )
