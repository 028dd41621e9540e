"""A decoder's past, whose length may be 0 within one trace.

Any other empty axis is a variant of its own. But a tensor that is only measured and concatenated is read by
nothing but a copy, which does not run when it has no elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from inloco._onnx.nodes import Node


def pasts_of(nodes: Sequence[Node], inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, int]:
    """The inputs that are only extended into an output, each with the axis."""
    joins = _joins(nodes, outputs)
    return {
        name: joins[name].attributes["axis"]
        for name in inputs
        if name in joins and joins[name].outputs[0] in outputs
    }


def with_blocks_marked(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    """Tells each ConstantOfShape that is only concatenated the axis. Exporters widen masks so."""
    joins = _joins(nodes, outputs)
    return [
        replace(
            node, attributes={**node.attributes, "joined_along": joins[node.outputs[0]].attributes["axis"]}
        )
        if node.operator == "ConstantOfShape" and node.outputs[0] in joins
        else node
        for node in nodes
    ]


def _joins(nodes: Sequence[Node], outputs: Sequence[str]) -> dict[str, Node]:
    """The tensors whose elements only one Concat reads, with that node."""
    readers: dict[str, list[Node]] = {}
    for node in nodes:
        for name in node.reads if node.operator != "Shape" else ():
            readers.setdefault(name, []).append(node)
    return {
        name: first
        for name, (first, *others) in readers.items()
        if first.operator == "Concat" and "axis" in first.attributes and not others and name not in outputs
    }
