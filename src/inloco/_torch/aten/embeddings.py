"""Look-ups in a table, and their gradient."""

from collections.abc import Callable
from typing import Any

from inloco._graph import build, nodes
from inloco._operators.indexing import from_start, take
from inloco._operators.logic import where
from inloco._operators.scattering import Places, scatter
from inloco._operators.types import ones_like
from inloco._operators.views import expand_dims
from inloco._tracing.number import as_size
from inloco._tracing.operands import as_tensor, stretch, widened
from inloco._tracing.tensor import Tensor


def embedding(
    table: Tensor, indices: Tensor, padding_idx: Any, scales_by_count: bool, sparse: bool
) -> Tensor:
    return take(table, from_start(indices), 0)


def embedding_backward(
    incoming: Tensor, indices: Tensor, rows: Any, padding_idx: Any, scales_by_count: bool
) -> Tensor:
    positions, incoming = from_start(indices), widened(incoming)
    if scales_by_count:
        nothing = Tensor(build.full([as_size(rows)], 0, positions.dtype))
        counts = take(scatter(nothing, [positions.node], ones_like(positions), "add"), positions)
        incoming = incoming / as_tensor(expand_dims(counts, -1), incoming.dtype)
    positions = expand_dims(positions, -1)
    zeros = Tensor(build.full((as_size(rows), incoming.sizes[-1]), 0, incoming.dtype))
    places: Places = [stretch(positions, incoming.sizes), nodes.axis(indices.ndim)]
    return scatter(zeros, places, where(positions == padding_idx, 0, incoming), "add")


CONVERTERS: dict[str, Callable[..., Any]] = {
    "embedding": embedding,
    "embedding_dense_backward": embedding_backward,
}
