"""The arithmetic that a kernel does and the memory that it touches, at given sizes."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from inloco._base.dtypes import FLOAT32, FLOAT64, INT8, INT32, DType
from inloco._base.symbolic import Symbol, evaluate, extent_of, variables_of
from inloco._schedule.stage import Stage, Storage, Term, plain, walk

# These move or relabel a value.
_NOT_ARITHMETIC = frozenset(("bitcast", "cast", "copy", "where", "gate", "candidate", "seldom"))
# Other primitives that stay whole, such as scans and sorts, count one operation for each result.
_PRODUCTS = ("attention", "block matmul", "convolution", "depthwise", "matmul", "planar", "winograd")


class Tally(NamedTuple):
    # A multiply-add is two, and an elementary function one.
    operations: int
    # Each element read counts once, however often it is read; so does each one written.
    bytes: int
    # Those of `bytes` that are weights or other constants.
    constant_bytes: int
    # The type whose peak bounds the arithmetic.
    dtype: DType


def tally(
    stage: Stage, sizes: Mapping[Symbol, int], array_bytes: Sequence[int], kept: Container[Storage] = ()
) -> Tally:
    """`array_bytes` are the sizes of the call's arrays, by position. What a chain has `kept` is left out."""
    terms = walk(plain(stage.stores), operands=_usual_operands)
    # An index read from data takes no more values than there are places to read it from.
    sources = {each.bound[0]: each.operands[0].free for each in terms if each.kind == "lookup"}
    for each in terms:
        if each.kind == "store":
            sources |= {one: index.free for one, index in zip(each.bound, each.operands[1:], strict=False)}

    def points(variables: Iterable[Symbol]) -> int:
        return math.prod(map(values, variables))

    def values(variable: Symbol) -> int:
        extent = max(0, int(evaluate(extent_of(variable), sizes)))
        return min(extent, points(sources[variable] - {variable})) if variable in sources else extent

    def capacity(storage: Storage) -> int:
        if storage.constant is not None:
            return storage.constant.nbytes
        if storage.position is not None:
            return array_bytes[storage.position]
        return int(evaluate(storage.size, sizes))

    operations = 0
    touched: Counter[tuple[Storage, str]] = Counter()
    for each in terms:
        if each.kind in ("load", "store"):
            touched[each.detail, each.kind] += points(variables_of(each.integers)) * each.dtype.itemsize
        elif each.kind == "map" and each.detail not in _NOT_ARITHMETIC:
            operations += points(each.free)
        elif each.kind == "reduce":
            operations += points(each.free.union(each.bound))
        elif each.kind == "contract":
            operations += 2 * points(each.free.union(each.bound))
        elif each.kind == "opaque" and each.detail.name == "winograd":
            # It counts the products that it does, which are fewer than those of the direct sum.
            way, weights = each.detail.settings, each.operands[2].detail
            operations += 2 * points({*stage.variables, each.bound[1]}) * way.points // way.side**2
            touched[weights, "load"] += capacity(weights)
        elif each.kind == "opaque" and each.detail.name in _PRODUCTS:
            # The first bound variable runs over the sum; any others only address its operands.
            operations += 2 * points({*stage.variables, *each.bound[:1]})
        elif each.kind == "opaque":
            operations += points(stage.variables)
    counts = [
        (storage, min(count, capacity(storage)))
        for (storage, _), count in touched.items()
        if storage not in kept
    ]
    constant_bytes = sum(count for storage, count in counts if storage.constant is not None)
    return Tally(operations, sum(count for _, count in counts), constant_bytes, _peak_type(terms))


def _usual_operands(term: Term) -> Sequence[Term]:
    """A Winograd convolution reads the untransformed weights only after an Inf or NaN."""
    return term.operands[::2] if term.kind == "opaque" and term.detail.name == "winograd" else term.operands


def _peak_type(terms: Sequence[Term]) -> DType:
    for each in terms:
        if each.kind == "opaque" and each.detail.name in _PRODUCTS:
            if each.dtype == INT32 and each.operands[0].dtype.itemsize < INT32.itemsize:
                return INT8
            if each.detail.name == "block matmul" and each.detail.settings.steps > 1:
                return INT8
            return FLOAT64 if each.dtype == FLOAT64 else FLOAT32
    return FLOAT64 if any(each.dtype == FLOAT64 for each in terms) else FLOAT32
