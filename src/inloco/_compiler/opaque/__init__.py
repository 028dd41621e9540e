"""For each primitive that is not fused: what it reads, the term that stands for it, and its schedule."""

from __future__ import annotations

from inloco._compiler.opaque import (
    attention,
    block_matmul,
    convolution,
    fourier,
    loops,
    matmul,
    sequences,
    sparse,
)
from inloco._compiler.opaque.rule import Rule
from inloco._graph.nodes import Node

RULES: dict[type[Node], Rule] = {
    **attention.RULES,
    **block_matmul.RULES,
    **convolution.RULES,
    **fourier.RULES,
    **matmul.RULES,
    **loops.RULES,
    **sequences.RULES,
    **sparse.RULES,
}
