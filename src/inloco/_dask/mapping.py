"""From a call to Dask arrays for its results."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask.array
import numpy as np
from dask.delayed import Delayed
from dask.layers import ArraySliceDep
from dask.task_spec import DataNode

from inloco._base.errors import ArgumentError, ShapeError, UnsupportedError
from inloco._base.symbolic import Shape, Symbol, key_of
from inloco._dask import proof
from inloco._dask.node_fields import symbols_in
from inloco._dask.payload import Payload, pack
from inloco._dask.split import Split
from inloco._dask.tasks import Job, pick
from inloco._dask.tracing import VARIABLE_REFUSAL, split_call
from inloco._dispatch.dispatcher import Dispatcher
from inloco._graph import nodes
from inloco._graph.nodes import Graph, Node
from inloco._graph.origin import current_origin
from inloco._runtime.arrays import as_input, is_dask_array
from inloco._tracing.arguments import normalised
from inloco._tracing.draws import draw
from inloco._tracing.trace import operating
from inloco._tracing.variable import Variable

# A larger payload is a task of its own, which Dask sends to each worker once, and makes again if it is lost.
_INLINE_BYTES = 16 << 10
_Chunks = tuple[Any, ...]


def map_chunks(
    dispatcher: Dispatcher,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    out: Any,
    declared: Sequence[Shape] | None,
) -> Any:
    with operating(dispatcher.title):
        if out is not None:
            raise ArgumentError("a call on Dask arrays is lazy, and takes no out=; use dask.array.store")
        arguments = list(map(_plain, arguments, dispatcher.names))
        split = split_call(dispatcher, function, arguments, declared)
        draw(split.traced, split.scalars)
        arrays = [each for each in arguments if hasattr(each, "shape")]
        chunks = {length: _common_chunks(split, length, arrays) for length in split.axes}
        results: dict[Node, Any] = {}
        for lengths, graph in _parts(split, chunks).items():
            own = {length: chunks[length] for length in lengths}
            results.update(zip(graph.outputs, _mapped(dispatcher, split, graph, arrays, own), strict=True))
    # An array object of its own for each, since Dask's item assignment changes the object.
    outputs = [copy.copy(results[node]) for node in split.traced.graph.outputs]
    return tuple(outputs) if split.traced.is_tuple else outputs[0]


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, Variable):
        raise UnsupportedError(f"{name} is a Variable, which cannot go with Dask arrays: {VARIABLE_REFUSAL}")
    if not is_dask_array(value):
        value = normalised(value, name)
        return as_input(value, name) if hasattr(value, "shape") else value
    if np.ma.isMaskedArray(value._meta):
        as_input(value._meta, name)
    # Nothing is gained by splitting these, and a size of 1 may broadcast.
    short = {axis: -1 for axis, size in enumerate(value.shape) if size <= 1 and value.numblocks[axis] > 1}
    return value.rechunk(short) if short else value


def _common_chunks(split: Split, length: Symbol, arrays: Sequence[Any]) -> _Chunks:
    """With a boundary wherever one of the arrays has one, so that no chunk grows."""
    found = {
        array.chunks[shape.index(length)]
        for array, shape in zip(arrays, split.shapes, strict=True)
        if length in shape and is_dask_array(array)
    }
    if split.axes[length].is_unknown:
        if len(counts := sorted(set(map(len, found)))) > 1:
            raise ShapeError(
                f"axes of unknown size have {counts[0]} and {counts[1]} chunks, and must match; "
                "call compute_chunk_sizes() first"
            )
        return (math.nan,) * counts[0]
    if len(found) == 1:
        return tuple(found.pop())
    edges = sorted({edge for each in found for edge in accumulate(each, initial=0)})
    return tuple(stop - start for start, stop in pairwise(edges))


def _parts(split: Split, chunks: dict[Symbol, _Chunks]) -> dict[tuple[Symbol, ...], Graph]:
    """Results with the same chunked axes are computed together."""
    whole = split.traced.graph

    def lengths_of(*some: Node) -> tuple[Symbol, ...]:
        found = set(symbols_in(tuple(map(split.shape_of, some))))
        return tuple(length for length in chunks if length in found)

    groups: dict[tuple[Symbol, ...], tuple[list[Node], list[Node]]] = {}
    for node in dict.fromkeys(whole.outputs):
        groups.setdefault(lengths_of(node), ([], []))[0].append(node)
    for node in whole.effects:
        homes = [lengths for lengths in groups if set(lengths_of(node)) <= set(lengths)]
        if not homes:
            raise split.axes[lengths_of(node)[0]].refusal(node.origin, "checks what no result keeps of")
        for lengths in homes:
            groups[lengths][1].append(node)
    parts = {}
    for lengths, (outputs, effects) in groups.items():
        needed = set(nodes.ancestors([*outputs, *effects]))
        if lost := [each for each in lengths_of(*needed) if each not in lengths]:
            raise split.axes[lost[0]].refusal(outputs[0].origin, proof.COMBINES)
        for length in lengths:
            # Only a chunk can tell an unknown length.
            givers = [node for node in whole.inputs if length in lengths_of(node)]
            if split.axes[length].is_unknown and needed.isdisjoint(givers):
                needed.add(giver := min(givers, key=lambda node: len(lengths_of(node))))
                if not set(lengths_of(giver)) <= set(lengths):
                    raise split.axes[length].refusal(outputs[0].origin, proof.USES_SIZE)
        parts[lengths] = Graph.of([node for node in whole.inputs if node in needed], outputs, effects)
    return parts


def _mapped(
    dispatcher: Dispatcher, split: Split, graph: Graph, arrays: Sequence[Any], chunks: dict[Symbol, _Chunks]
) -> list[Any]:
    solved, options, origin = split.traced.guards.solved, dispatcher.variants.options, current_origin()
    assert origin is not None
    unknown = frozenset(length for length in chunks if split.axes[length].is_unknown)
    job = Job(
        origin,
        options.threads,
        options.device,
        {length: split.sizes[length] for length in chunks},
        unknown,
        {symbol: value for symbol, value in split.sizes.items() if symbol not in split.axes},
        [split.scalars[node.position - len(arrays)] for node in graph.inputs if node.position >= len(arrays)],
        math.prod(map(len, chunks.values())),
    )
    grid = [length.key for length in chunks]
    spans = ArraySliceDep(tuple((1,) * len(each) if key in unknown else each for key, each in chunks.items()))
    payload = pack(graph, solved)
    operands = _travelling(payload)
    inputs = []
    for position in (node.position for node in graph.inputs if node.position < len(arrays)):
        shape: Any = split.shapes[position]
        inputs.append(_chunked(arrays[position], [chunks.get(size, -1) for size in shape]))
        operands += [inputs[-1], _labels(shape, chunks, f"input {position}")]
    # Last, since the first operand with an axis gives the result its chunks.
    operands += [spans, grid] if grid else [(), None]
    title = dispatcher.title.strip("<>")

    def blockwise(title: str, node: Node, function: Callable[..., Any], *operands: Any) -> Any:
        shape = split.shape_of(node)
        labels = _labels(shape, chunks, "output")
        added = {label: size for label, size in zip(labels, shape, strict=True) if label not in grid}
        meta = np.empty((0,) * len(shape), node.dtype)
        return dask.array.blockwise(
            function, labels, *operands, token=title, new_axes=added, align_arrays=False, meta=meta
        )

    if len(graph.outputs) == 1:
        return [blockwise(title, graph.outputs[0], job, *operands)]
    meta = np.empty((0,) * len(grid), object)
    together = dask.array.blockwise(job, grid, *operands, token=title, align_arrays=False, meta=meta)
    return [
        blockwise(f"output_{number}-{title}", node, partial(pick, number), together, grid)
        for number, node in enumerate(graph.outputs)
    ]


def _labels(shape: Shape, chunks: dict[Symbol, _Chunks], owner: str) -> list[str]:
    """Dask matches the chunks of axes with one label."""
    return [key_of(size) if size in chunks else f"{owner}, {axis}" for axis, size in enumerate(shape)]


def _travelling(payload: Payload) -> list[Any]:
    """As an operand of `blockwise`, with its labels."""
    if sys.getsizeof(payload) < _INLINE_BYTES:
        return [payload, None]
    if dask.array.array_expr_enabled():
        # Query planning follows only arrays to their tasks, so the payload poses as one of rank 0.
        meta = np.empty((), object)
        return [
            dask.array.blockwise(_Giving(payload), (), token="weights", align_arrays=False, meta=meta),
            (),
        ]
    key = f"weights-{payload.digest}"
    return [Delayed(key, {key: DataNode(key, payload)}), None]


@dataclass(frozen=True)
class _Giving:
    payload: Payload

    def __call__(self) -> Payload:
        return self.payload

    def __dask_tokenize__(self) -> str:
        return self.payload.digest


def _chunked(array: Any, chunks: Sequence[Any]) -> Any:
    if not is_dask_array(array):
        # Dask copies it, so later writes do not change the result.
        return dask.array.from_array(array, tuple(chunks))
    changes = {
        axis: each
        for axis, each in enumerate(chunks)
        if each != -1 and not math.isnan(each[0]) and each != array.chunks[axis]
    }
    return array.rechunk(changes) if changes else array
