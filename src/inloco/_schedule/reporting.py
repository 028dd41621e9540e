"""The code of a kernel's tests: a cheap one for every vector, and a rare path that reports."""

from collections.abc import Callable, Sequence

from inloco._artifact.checks import SAW_MINUS_INF, SAW_NAN, SAW_PLUS_INF
from inloco._base import dtypes
from inloco._base.dtypes import INT64, UINT8, DType
from inloco._graph.origin import INF, NAN
from inloco._kernel import conversion
from inloco._kernel.ir import Buffer, Value


def is_suspect(value: Value, kinds: int) -> Value:
    """Whether some lane may be of those kinds. An overflow here is a false alarm, and only costs time."""
    builder = value.builder
    lanes = min(value.lanes, builder.machine.vector_bytes // value.dtype.itemsize)
    total, *rest = (
        [builder.shuffle([value], range(first, first + lanes)) for first in range(0, value.lanes, lanes)]
        if value.lanes > lanes
        else [value]
    )
    while rest:
        # A multiply-add takes in two registers at once. But Inf times 0 would be a NaN.
        is_pair = len(rest) > 1 and kinds != NAN
        total = builder.fma(rest.pop(), rest.pop(), total) if is_pair else total + rest.pop()
    return builder.any(total.differs(total) if kinds == NAN else builder.is_not_finite(total))


def is_made(value: Value, worst_given: Value, kinds: int) -> Value:
    """The lanes that are of a forbidden kind which no operand had."""
    made = value.builder.constant(False, dtypes.BOOL)
    if kinds & NAN:
        made = made | (value.differs(value) & (worst_given < NAN))
    if kinds & INF:
        made = made | (abs(value).equals(float("inf")) & worst_given.equals(0))
    return made


def examine(
    status: Buffer,
    site: Value,
    kinds: int,
    value: Value,
    worst_given: Callable[[], Value],
    live: Callable[[Value], Value],
    details: Callable[[], Sequence[Value]],
) -> None:
    """The rare path of a check. `live` clears idle lanes; `details` are the position and the operands."""
    builder = site.builder

    def values() -> list[Value]:
        position, *operands = details()
        return [position, value, *operands]

    # Once something earlier is to blame, all that follows is spoilt, and not worth a look.
    blamed = builder.load(status, 0, INT64)
    with builder.when(blamed.equals(0) | (blamed >= site) | (kinds == 0)):
        report_lanes(status, site, live(is_made(value, worst_given(), kinds)), values, _numerics_words)


def report_lanes(
    status: Buffer,
    site: Value,
    wrong: Value,
    values: Callable[[], Sequence[Value]],
    words: Callable[..., Sequence[Value]],
) -> None:
    """Reports `words` of each wrong lane's `values`: the index, what was seen, and any details."""
    builder = site.builder
    with builder.when(builder.any(wrong), rare=True):
        flags, vectors = wrong.convert(UINT8), values()
        with builder.loop(0, wrong.lanes) as lane, builder.when(builder.extract(flags, lane).differs(0)):
            builder.report(status, site, *words(*(builder.extract(vector, lane) for vector in vectors)))


def _numerics_words(position: Value, value: Value, *operands: Value) -> list[Value]:
    builder = value.builder
    infinite = builder.select(value > 0, builder.constant(SAW_PLUS_INF), SAW_MINUS_INF)
    seen = builder.select(value.differs(value), SAW_NAN, infinite)
    return [position, seen, seen, *map(_bits, operands)]


def _bits(value: Value) -> Value:
    stored = conversion.to_memory(value)
    unsigned: DType = dtypes.unsigned_like(stored.dtype)
    return stored.bitcast(unsigned).convert(INT64)
