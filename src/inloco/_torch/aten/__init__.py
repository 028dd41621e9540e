"""The tables from ATen's operators to ours.

A key is an overload, as "sum.dim_IntList". A bare name stands for the overloads `default`, `Tensor` and
`Scalar`, and one outside ATen has its namespace, as "prims::iota". What is here is never decomposed.

A converter takes the schema's arguments by position, and its keyword-only ones by name, with the defaults
filled in. Element types are ours, and a symbolic int is a `Number`, as in a traced tensor's `shape`. It need
not name `layout`, `device`, `pin_memory`, `memory_format` or `non_blocking`. It may also ask for these:

- `result_type` and `result_shape`: those that PyTorch gives the result, or the first of several.
- `wanted`: for each of several results, whether anything reads it.
- `node`: the FX node.

It gives a tensor, or a sequence of them with None allowed for unwanted ones, and the walk casts each to
PyTorch's type. It never writes to an operand. The node runs in eager PyTorch if the converter raises
`UnsupportedError`, or leaves out an argument that is not at its default.
"""

from collections.abc import Callable
from typing import Any

from inloco._torch.aten import (
    activations,
    attention,
    convolutions,
    creation,
    elementwise,
    embeddings,
    indexing,
    losses,
    matmuls,
    moving,
    norms,
    pools,
    reducing,
)

CONVERTERS: dict[str, Callable[..., Any]] = {
    **elementwise.CONVERTERS,
    **activations.CONVERTERS,
    **creation.CONVERTERS,
    **indexing.CONVERTERS,
    **moving.CONVERTERS,
    **reducing.CONVERTERS,
    **matmuls.CONVERTERS,
    **convolutions.CONVERTERS,
    **pools.CONVERTERS,
    **norms.CONVERTERS,
    **attention.CONVERTERS,
    **embeddings.CONVERTERS,
    **losses.CONVERTERS,
}
