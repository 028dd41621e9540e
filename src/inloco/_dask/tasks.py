"""What a worker does for one chunk."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from inloco._artifact.checks import NumericsCheck
from inloco._base.dtypes import Array
from inloco._base.errors import DTypeError, InlocoError, ShapeError
from inloco._base.guards import Guards
from inloco._base.recent import Recent
from inloco._base.symbolic import Shape, Symbol, evaluate
from inloco._dask.node_fields import substituted
from inloco._dask.payload import Payload, unpack
from inloco._dask.proof import prove
from inloco._dask.threads import threads_for
from inloco._dispatch.calls import Call, prepare
from inloco._dispatch.dispatcher import Dispatcher
from inloco._dispatch.placement import place
from inloco._dispatch.variants import Variants
from inloco._graph.nodes import Graph
from inloco._graph.origin import Origin, originating_from
from inloco._graph.scan_loop import with_bodies
from inloco._runtime.arrays import as_input
from inloco._runtime.failures import error_of
from inloco._tracing.options import Options
from inloco._tracing.traced import ArrayType, Traced


@dataclass(frozen=True, eq=False)
class Job:
    """One call. Its tasks differ only in their chunks."""

    origin: Origin
    threads: int | None
    device: str | None
    # The lengths of the chunked axes; those of `unknown` are only examples.
    lengths: Mapping[Symbol, int]
    unknown: frozenset[Symbol]
    # The values of all other symbols.
    sizes: Mapping[Symbol, int]
    # The last inputs of the graph.
    scalars: Sequence[Array]
    chunk_count: int

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        scalars = [each.tobytes() for each in self.scalars]
        return str(self.origin), self.threads, self.device, str(self.lengths), str(self.sizes), scalars

    def __call__(self, payload: Payload, *operands: Any) -> Any:
        """After the chunks come their slices along each of `lengths`. An unknown one counts chunks."""
        *chunks, spans = operands
        key = payload.digest, self.device
        runner = payload.opened = _runners.get(key, lambda: _Runner(unpack(payload), self))
        graph, placed = runner.graph, dict(zip(self.lengths, spans, strict=True))
        sizes = dict(self.sizes)
        sizes |= {each: span.stop - span.start for each, span in placed.items() if each not in self.unknown}
        with originating_from(self.origin):
            arrays = [*(as_input(_unwrapped(each), "a chunk") for each in chunks), *self.scalars]
            _check_and_learn(graph, arrays, sizes)
            if all(sizes[each] for each in self.lengths):
                results = runner.run(arrays, sizes, self, placed)
            else:
                # A size may be spelled as a quotient by the length, until the others are filled in.
                shapes = [_evaluated(substituted(each.shape, self.sizes), sizes) for each in graph.outputs]
                results = list(map(np.empty, shapes, (each.dtype for each in graph.outputs)))
        return results[0] if len(results) == 1 else tuple(results)


def pick(number: int, results: Sequence[Array]) -> Array:
    return results[number]


def _unwrapped(chunk: Any) -> Any:
    """Dask puts a list around a chunk for each axis that is taken whole."""
    while isinstance(chunk, list):
        (chunk,) = chunk
    return chunk


def _evaluated(shape: Shape, sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in shape)


def _check_and_learn(graph: Graph, arrays: Sequence[Array], sizes: dict[Symbol, int]) -> None:
    """A Dask array may declare any type and shape, whatever its tasks give. Adds the unknown lengths."""
    for node, array in zip(graph.inputs, arrays, strict=True):
        name = node.origin.name if node.origin else ""
        if array.dtype != node.dtype:
            raise DTypeError(
                f"the Dask array {name} is declared {node.dtype}, but has a chunk of {array.dtype}"
            )
        if array.ndim != len(node.shape):
            raise ShapeError(
                f"the Dask array {name} has rank {len(node.shape)}, but a chunk of shape {array.shape}"
            )
        for size, actual in zip(node.shape, array.shape, strict=True):
            if isinstance(size, Symbol):
                sizes.setdefault(size, actual)
        if array.shape != (shape := _evaluated(node.shape, sizes)):
            raise ShapeError(f"a chunk of {name} has shape {array.shape}, where {shape} is needed")


class _OneTrace(Variants):
    """The graph is right for a chunk of any length, so it has no guards."""

    def __init__(self, traced: Traced, variants: Variants) -> None:
        super().__init__(variants.function, variants.title, variants.names, variants.options)
        self._traced = traced

    def traced(self, *_: Any) -> Traced:
        return self._traced


class _Failure(InlocoError):
    def __init__(self, status: bytes) -> None:
        self.status = status


class _Runner(Dispatcher):
    def __init__(self, graph: Graph, job: Job) -> None:
        names = [f"input {number}" for number in range(len(graph.inputs))]
        super().__init__(graph.giving, job.origin.operator, names, Options(device=job.device))
        results = list(range(len(graph.outputs)))
        traced = Traced.of(graph, guards=Guards({}), results=results, is_tuple=True, output_origin=job.origin)
        self._planning = threading.Lock()
        self.graph, self.variants = graph, _OneTrace(traced, self.variants)

    def run(
        self, arrays: list[Any], sizes: dict[Symbol, int], job: Job, spans: Mapping[Symbol, slice]
    ) -> list[Array]:
        types = [ArrayType(each.dtype, each.shape) for each in self.graph.inputs]
        placement, threads = place(job.device, (), ()), threads_for(job.threads, job.chunk_count)
        # Threads that start together would each make the plan, and pack its weights.
        with self._planning:
            call = prepare(self.variants, lambda _: (types, sizes), arrays, (), None, placement, threads)
        assert isinstance(call, Call), "nothing is written, so nothing needs a copy"
        try:
            results = self._run(call, arrays, arrays, None, None)
        except _Failure as failure:
            locate = partial(_in_whole, self.graph, sizes, job, spans)
            raise error_of(failure.status, call.executable.artifact, sizes, None, locate) from None
        assert isinstance(results, list)
        return results

    def _error(self, call: Call, status: bytes) -> InlocoError:
        return _Failure(status)


_runners: Recent[_Runner] = Recent(4)


def _in_whole(
    graph: Graph,
    sizes: Mapping[Symbol, int],
    job: Job,
    spans: Mapping[Symbol, slice],
    check: NumericsCheck,
    position: tuple[int, ...],
) -> tuple[tuple[int, ...], str]:
    """The index that a run on the whole arrays would give, and a remark if that cannot be known."""
    index, remark, shape = list(position), "", _evaluated(check.shape, sizes)
    # Passes may have replaced the node that was tested, but not the shape in which the user knows it.
    node = max(
        (node for node in with_bodies(graph.nodes) if _evaluated(node.shape, sizes) == shape),
        key=lambda node: (node.shape == check.shape, node.origin is check.origin, node.number == check.order),
        default=None,
    )
    for length, span in spans.items():
        if node is None or (batch_axis := prove(graph, length, job.sizes).get(node)) is None:
            continue
        if length in job.unknown:
            remark += f"; along axis {batch_axis.axis} that counts from the start of chunk {span.start}"
            continue
        run = batch_axis.run or batch_axis.width
        outer, within = divmod(index[batch_axis.axis], sizes[length] * run)
        index[batch_axis.axis] = (outer * job.lengths[length] + span.start) * run + within
    return tuple(index), remark
