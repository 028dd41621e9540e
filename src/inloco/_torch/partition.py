"""Cuts an FX graph into parts for our kernels, with the nodes that eager PyTorch runs between them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from inloco._torch.conversion import converter_for
from inloco._torch.nodes import (
    example,
    example_tensors,
    is_member,
    is_number,
    is_random,
    is_view,
    is_write_back,
    root,
)
from inloco._torch.sizes import can_evaluate, expression, memory_order, symbols_in
from inloco._torch.tensors import why_foreign


@dataclass(frozen=True)
class Part:
    """Nodes that are compiled together. It reads the tensors of `inputs`, and stores those of `outputs`."""

    nodes: Sequence[Any]
    inputs: Sequence[Any]
    outputs: Sequence[Any]


def why_eager(node: Any) -> str | None:
    """None if the node's converter is to be tried."""
    if converter_for(node.target) is None and not is_write_back(node):
        return "it has no converter"
    if is_random(node):
        return "it draws from PyTorch's generator"
    if node.meta.get("unbacked_bindings") or not any(True for _ in example_tensors(node)):
        return "it gives a number or a size that depends on data"
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in example_tensors(each)]
    if reason := next(filter(None, map(why_foreign, tensors)), None):
        return reason
    numbers = [example(each) for each in node.all_input_nodes if is_number(each)]
    numbers += [size for each in tensors for size in (*each.shape, *each.stride())]
    return None if all(map(can_evaluate, numbers)) else "one of its symbolic numbers is not supported"


def has_effect(node: Any) -> bool:
    """Whether it must run, and keep its place among others of its kind, though nothing reads it."""
    if is_member(node) or is_view(node):
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return is_random(node) or node.is_impure() or node.target.namespace not in ("aten", "prims")
    return not is_number(node)


def partition(
    nodes: Sequence[Any], given: Iterable[Any], wanted: Collection[Any], declined: Collection[Any]
) -> list[Any]:
    """The steps that compute the `wanted` values: parts, and single nodes for eager PyTorch."""
    symbols = {expression(example(node)) for node in given if is_number(node)}
    ours: set[Any] = set()
    for node in nodes:
        if node.args[0] in ours if is_member(node) else node not in declined and not why_eager(node):
            ours.add(node)
    stages = _stages(nodes, ours)
    # Views and fills cost nothing, so each part that reads one traces it again.
    repeated: set[Any] = set()
    for node in filter(ours.__contains__, nodes):
        if is_view(node) or (not is_member(node) and all(map(is_number, node.all_input_nodes))):
            repeated.add(node)

    by_stage = defaultdict(list)
    for node in nodes:
        by_stage[stages[node]].append(node)
    # From last to first, so that all that is asked of a stage is known when it is reached.
    needed = set(wanted)
    steps: list[Any] = []
    for stage in sorted(by_stage, reverse=True):
        members = by_stage[stage]
        if stage % 2 == 0:
            steps += _eager_steps(reversed(members), needed)
            continue
        outputs = _lone_views(members, needed)
        views = (node for node in reversed(members) if is_view(node) and node not in outputs)
        steps += _eager_steps(views, needed)
        outputs += [node for node in members if node in needed and not is_view(node)]
        if ends := [*outputs, *filter(is_write_back, members)]:
            part = _part(nodes, ends, {*members, *repeated}, outputs)
            # A part works out numbers for itself, if it has their symbols.
            numbers = (each for node in part.nodes for each in node.all_input_nodes if is_number(each))
            needed.update(part.inputs, (each for each in numbers if symbols_in(example(each)) - symbols))
            steps.append(part)
    return steps[::-1]


def _stages(nodes: Sequence[Any], ours: Collection[Any]) -> dict[Any, int]:
    """The earliest for each node, which makes the fewest cuts. Ours are odd, and eager PyTorch's even."""
    stages: dict[Any, int] = {}
    last_effect = last = 0
    for node in nodes:
        stage = max((stages.get(each, 0) for each in node.all_input_nodes), default=0)
        is_write = is_write_back(node) or (node not in ours and _is_mutating(node))
        stage = max(stage, last if is_write else 0, last_effect if has_effect(node) else 0)
        # Either side can make a view of ours.
        if node not in ours or not is_view(node):
            stage += stage % 2 != (node in ours)
        stages[node] = stage
        last = max(last, stage)
        if has_effect(node):
            last_effect = stage
    return stages


def _is_mutating(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target._schema.is_mutable)


def _eager_steps(last_first: Iterable[Any], needed: set[Any]) -> list[Any]:
    steps = []
    for node in last_first:
        if node in needed or has_effect(node):
            needed.update(node.all_input_nodes)
            steps.append(node)
    return steps


def _lone_views(members: Sequence[Any], needed: Collection[Any]) -> list[Any]:
    """The needed views that may be stored in place of what they show, as nothing else needs that memory.

    Any other is made by eager PyTorch, so that it shares memory as it does there.
    """
    own, sharers = set(members), defaultdict(list)
    for node in members:
        if node in needed and root(node) in own and not _is_input_version(root(node)):
            sharers[root(node)].append(node)
    lone = (views[0] for views in sharers.values() if len(views) == 1 and is_view(views[0]))
    return [node for node in lone if _is_dense(example(node)) and not any(map(_reads_storage, node.users))]


def _is_input_version(node: Any) -> bool:
    return any(map(is_write_back, (node, *node.users)))


def _is_dense(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and memory_order(tensor) is not None


def _reads_storage(node: Any) -> bool:
    return "as_strided" in str(node.target) or (is_view(node) and any(map(_reads_storage, node.users)))


def _part(nodes: Sequence[Any], ends: Sequence[Any], allowed: Collection[Any], outputs: list[Any]) -> Part:
    reached, inside = dict.fromkeys(ends), []
    for node in reversed(nodes):
        if node in reached and node in allowed:
            del reached[node]
            reached |= {each: None for each in node.all_input_nodes if not is_number(each)}
            inside.append(node)
    return Part(inside[::-1], list(reached)[::-1], outputs)
