"""Scalar code for the rare lanes that a vector formula cannot serve."""

from collections.abc import Callable, Sequence

from inloco._kernel.ir import Value


def repair_lanes(
    suspect: Value,
    operands: Sequence[Value],
    results: Sequence[Value],
    applies: Callable[..., Value],
    compute: Callable[..., Sequence[Value]],
) -> list[Value]:
    """`results`, but from `compute` in each lane whose operands satisfy `applies`.

    `suspect` is a cheap mask that covers those lanes. All values have one type. The lanes go through
    memory, which keeps the code the same size for any lane count.
    """
    builder, dtype, lanes = suspect.builder, results[0].dtype, results[0].lanes
    size = lanes * dtype.itemsize
    starts = range(0, (len(operands) + len(results)) * size, size)
    operand_starts, result_starts = starts[: len(operands)], starts[len(operands) :]
    variables = [builder.variable(result) for result in results]
    with builder.when(builder.any(suspect), rare=True):
        staging = builder.scratch(starts.stop)
        for start, value in zip(starts, (*operands, *results), strict=True):
            builder.store(staging, start, value)
        with builder.loop(0, size, dtype.itemsize) as offset:
            scalars = [builder.load(staging, offset + start, dtype) for start in operand_starts]
            with builder.when(applies(*scalars)):
                for start, value in zip(result_starts, compute(*scalars), strict=True):
                    builder.store(staging, offset + start, value)
        for start, variable in zip(result_starts, variables, strict=True):
            variable.set(builder.load(staging, start, dtype, lanes))
    return [variable.get() for variable in variables]
