"""Models on batches that Dask spreads over its workers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import dask.array

from inloco._base.errors import ArgumentError
from inloco._dispatch.jitted import Jitted
from inloco._dispatch.program import Program
from inloco._runtime.arrays import as_input, is_array_like, is_dask_array
from inloco._tracing.trace import operating

__all__ = ["map_batches"]


def map_batches(model: Callable[..., Any], *inputs: Any, batch_size: int | None = None, axis: int = 0) -> Any:
    """The outputs of a program or jitted function as Dask arrays, with a task for each batch.

    The inputs are Dask's or NumPy's arrays, in order or in one dict by name; a program then gives a dict too.
    The first Dask array, or else the first array, is cut along `axis` into batches of `batch_size`, and so is
    every axis that the model ties to that one. Without a size, the chunks are the batches. A model that mixes
    the members of a batch raises `UnsupportedError`.
    """
    with operating("map_batches"):
        if not isinstance(getattr(model, "__func__", model), Program | Jitted):
            raise ArgumentError(f"it takes a program or a jitted function, not a {type(model).__name__}")
        if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
            raise ArgumentError(f"batch_size must be a whole number, 1 or more, not {batch_size!r}")
        if type(axis) is not int or axis < 0:
            raise ArgumentError(f"axis must be a whole number, 0 or more, not {axis!r}")
        if len(inputs) != 1 or not isinstance(inputs[0], Mapping):
            return model(*_batched(list(inputs), batch_size, axis))
        feeds = inputs[0]
        order = list(model.inputs) if isinstance(model, Program) else []
        names = sorted(feeds, key=lambda name: order.index(name) if name in order else len(order))
        feeds = dict(zip(names, _batched([feeds[name] for name in names], batch_size, axis), strict=True))
    return model.run(feeds) if isinstance(model, Program) else model(**feeds)


def _batched(values: list[Any], size: int | None, axis: int) -> list[Any]:
    if not any(map(is_dask_array, values)):
        if size is None:
            raise ArgumentError("no input is a Dask array, so it needs a batch_size")
        for number, value in enumerate(values):
            if is_array_like(value) and (array := as_input(value, "an input")).ndim > axis:
                values[number] = dask.array.from_array(array, _chunks(array, size, axis))
                break
    lengths = [each.shape[axis] for each in values if is_dask_array(each) and each.ndim > axis]
    if not lengths:
        raise ArgumentError(f"there is no array with an axis {axis} to cut into batches")
    for number, value in enumerate(values):
        # Comparing their spellings makes unknown lengths equal.
        if is_dask_array(value) and value.ndim > axis and str(value.shape[axis]) == str(lengths[0]):
            chunks = _chunks(value, size, axis)
            if any(math.isnan(value.shape[each]) for each in chunks):
                raise ArgumentError(
                    "a size that must be rechunked is unknown; call compute_chunk_sizes() first"
                )
            values[number] = value.rechunk(chunks)
    return values


def _chunks(array: Any, size: int | None, axis: int) -> dict[int, int]:
    whole = {number: -1 for number in range(array.ndim) if number != axis}
    return whole if size is None else whole | {axis: size}
