"""The rewrites that a graph goes through before fusion, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from inloco._base import debug
from inloco._base.symbolic import Shape
from inloco._base.target import Machine
from inloco._compiler import passes
from inloco._compiler.attention import recognise_attention
from inloco._compiler.block_matmul import lower_block_matmuls
from inloco._compiler.branches import absorb_joins
from inloco._compiler.byte_tables import use_byte_tables
from inloco._compiler.concatenations import share_concatenations
from inloco._compiler.dequantised_weights import use_block_matmuls
from inloco._compiler.folding import fold_constants
from inloco._compiler.in_place_loops import trim_loops
from inloco._compiler.int8_matmul import use_int8_matmul
from inloco._compiler.long_reductions import split_long_reductions
from inloco._compiler.memory_formats import arrange_operands
from inloco._compiler.narrow import pack_weights
from inloco._compiler.opaque.fourier import decompose_transforms
from inloco._compiler.pads import absorb_pads
from inloco._compiler.planar_convolutions import use_planar_convolutions
from inloco._compiler.quantised import use_integer_matmuls
from inloco._compiler.repeats import share_repeats
from inloco._compiler.scales import fold_scales
from inloco._compiler.tied_tables import share_tied_tables
from inloco._graph.listing import listing
from inloco._graph.nodes import Graph


def prepared(graph: Graph, input_strides: Sequence[Shape], mutated: Sequence[int], machine: Machine) -> Graph:
    rewrites: list[tuple[Callable[..., Graph], *tuple[object, ...]]] = [
        (passes.resolve_sizes,),
        (absorb_joins,),
        (share_repeats,),
        (decompose_transforms, machine),
        (use_integer_matmuls,),
        (use_block_matmuls, machine),
        (fold_constants, True),
        (lower_block_matmuls, machine),
        (absorb_pads,),
        (share_concatenations,),
        (fold_scales,),
        (use_int8_matmul, machine),
        (use_byte_tables,),
        (use_planar_convolutions, machine),
        (recognise_attention, machine),
        (split_long_reductions, input_strides, machine),
        (arrange_operands, input_strides, machine),
        (fold_constants,),
        (pack_weights,),
        (share_tied_tables, machine),
        (trim_loops,),
        (passes.store_loop_operands,),
        (passes.copy_on_write, mutated),
    ]
    is_shown = "passes" in debug.steps()
    if is_shown:
        debug.show("graph as traced", listing(graph))
    for rewrite, *arguments in rewrites:
        before, graph = graph, rewrite(graph, *arguments)
        if is_shown:
            debug.show(f"graph after {rewrite.__name__}", "unchanged" if graph == before else listing(graph))
    return graph
