"""Which tensors the forward graph saves for the backward one, and in what layout.

No user sees those, so the images among them keep their channels innermost, as a convolution gives them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from inloco._torch.nodes import example, is_member, is_number, is_view, is_write_back, operator_name, root
from inloco._torch.partition import why_eager

aten = torch.ops.aten
# With fewer, a convolution keeps its rows innermost.
_MANY_CHANNELS = 8
# Parts of the names of operators that read images, beside the element-wise ones.
_IMAGE_OPERATORS = ("convolution", "batch_norm", "_pool", "aten.mean.", "aten.sum.", "aten.cat.")


def split_joint_graph(joint: Any, inputs: Any, *, num_fwd_outputs: int, **keywords: Any) -> tuple[Any, Any]:
    _keep_reads_of_written_inputs(joint.graph)
    forward, backward = _min_cut(joint, inputs, num_fwd_outputs=num_fwd_outputs, **keywords)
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
            _save_as_pixels(aliases, output, [placeholders[name] for name in names])
    forward.recompile()
    backward.recompile()
    return forward, backward


def _keep_reads_of_written_inputs(joint: Any) -> None:
    """The backward graph would compute them again from the input's new contents."""
    written = {node.args[0] for node in joint.nodes if is_write_back(node)}
    for node in joint.nodes:
        is_forward = node.op == "call_function" and node.meta.get("partitioner_tag") != "is_backward"
        computes = not (is_view(node) or is_write_back(node) or is_number(node))
        if is_forward and computes and not written.isdisjoint(map(root, node.all_input_nodes)):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _min_cut(*arguments: Any, **keywords: Any) -> tuple[Any, Any]:
    """The backward graph computes again what is cheaper to fuse than to save."""
    # PyTorch's search for common subexpressions takes some pairs of random draws for one.
    with config.patch(cse=False):
        forward, backward = min_cut_rematerialization_partition(*arguments, **keywords)
    # Each graph has kept all the draws whose operands it has, also the other's.
    forward.graph.eliminate_dead_code(
        lambda node: node.is_impure(impure_random=node.meta.get("partitioner_tag") != "is_backward")
    )
    backward.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    return forward, backward


def _save_as_pixels(aliases: list[Any], output: Any, placeholders: list[Any]) -> None:
    """It travels as (batch, *space, channels), which also tells the backward graph's compiler its layout."""
    image, (batch, channels, *space) = aliases[0], example(aliases[0]).shape
    pixels, rank = example(image).new_empty((batch, *space, channels)), len(space) + 2
    planes = pixels.movedim(-1, 1)
    with output.graph.inserting_before(output):
        sent = output.graph.call_function(aten.permute.default, (image, [0, *range(2, rank), 1]))
    sent.meta = {**image.meta, "val": pixels}
    for each in aliases:
        each.meta["val"] = planes
        output.replace_input_with(each, sent)
    for each in placeholders:
        graph, readers = each.graph, list(each.users)
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            received = graph.call_function(aten.permute.default, (each, [0, rank - 1, *range(1, rank - 1)]))
        for reader in readers:
            reader.replace_input_with(each, received)
        received.meta, each.meta["val"] = dict(each.meta), pixels
        for alias in _aliases(received):
            alias.meta["val"] = planes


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
