"""The rewrites that a graph goes through before fusion, in order."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base.symbolic import Shape
from inloco._compiler import passes
from inloco._compiler.attention import recognise_attention
from inloco._compiler.int8_matmul import use_int8_matmul
from inloco._compiler.memory_formats import arrange_operands
from inloco._compiler.quantised import use_integer_matmuls
from inloco._compiler.scales import fold_scales
from inloco._graph.nodes import Graph
from inloco._kernel.machine import Machine


def prepared(graph: Graph, input_strides: Sequence[Shape], mutated: Sequence[int], machine: Machine) -> Graph:
    graph = passes.resolve_sizes(graph)
    graph = use_integer_matmuls(graph)
    graph = passes.fold_constants(graph)
    graph = fold_scales(graph)
    graph = use_int8_matmul(graph, machine)
    graph = recognise_attention(graph)
    graph = arrange_operands(graph, input_strides)
    graph = passes.fold_constants(graph)
    return passes.copy_on_write(graph, mutated)
