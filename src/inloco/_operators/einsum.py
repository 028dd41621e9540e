"""Einstein summation, as matrix products of one pair of operands at a time."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.errors import ArgumentError, ShapeError
from inloco._base.symbolic import Integer, product
from inloco._graph import build, nodes
from inloco._operators.definition import operator
from inloco._operators.matmuls import matmul
from inloco._operators.reductions import reduce
from inloco._operators.types import copy
from inloco._operators.views import transpose
from inloco._tracing.counts import fitted
from inloco._tracing.operands import Operand, as_tensor, broadcast_shape, type_of
from inloco._tracing.tensor import Tensor

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
# Choosing the order takes cubic time. This is NumPy's limit too.
_OPERAND_LIMIT = 64


@dataclass(frozen=True, eq=False)
class _Factor:
    """A tensor with a distinct label for each axis. Those of an ellipsis are numbers."""

    tensor: Tensor
    labels: Sequence[str]

    def arranged(self, labels: Sequence[str], sizes: Mapping[str, Integer]) -> Tensor:
        """With the axes `labels`, among which are all its own."""
        kept = [each for each in labels if each in self.labels]
        ordered = transpose(self.tensor, list(map(self.labels.index, kept)))
        return ordered.reshaped([sizes[each] if each in kept else 1 for each in labels])

    def keeping(self, needed: Collection[str]) -> _Factor:
        summed = [axis for axis, label in enumerate(self.labels) if label not in needed]
        if not summed:
            return self
        kept = [label for label in self.labels if label in needed]
        return _Factor(self.tensor.mapped(lambda part: reduce("add", part, summed, keepdims=False)), kept)


def _labels(term: str, rank: int | None, spread: int = 0) -> list[str]:
    """`spread` is the number of axes that an ellipsis stands for in the output, which has no `rank`."""
    found = _TERM.fullmatch(term)
    if found is None:
        raise ArgumentError(f"the term {term!r} must have only letters, and at most one '...'")
    before, ellipsis, after = found.groups()
    spread = spread if rank is None else rank - len(before + after)
    if spread < 0 or (spread and not ellipsis):
        raise ShapeError(
            f"the output {term!r} needs '...' for the axes that have no letter"
            if rank is None
            else f"the term {term!r} does not fit an operand of rank {rank}"
        )
    return [*before, *map(str, range(-spread, 0)), *after]


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(ranks):
        raise ArgumentError(f"{subscripts!r} has {len(terms)} terms for {len(ranks)} operands")
    inputs = list(map(_labels, terms, ranks))
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        wanted = "..." + "".join(sorted(each for each in counts if each.isalpha() and counts[each] == 1))
    output = _labels(wanted, None, sum(not each.isalpha() for each in counts))
    if len(set(output)) < len(output) or not set(output) <= counts.keys():
        raise ArgumentError(f"the output of {subscripts!r} must name letters of the inputs, each once")
    return inputs, output


def _own_sizes(x: Tensor, labels: Sequence[str]) -> dict[str, Integer]:
    own = dict(zip(labels, x.sizes, strict=True))
    if not all(guards.must_equal(own[label], size) for label, size in zip(labels, x.sizes, strict=True)):
        raise ShapeError(f"axes of shape {guards.spell(x.sizes)} that share a letter differ in size")
    return own


def _view(x: Tensor, shape: Sequence[Integer], index: Sequence[Integer]) -> Tensor:
    return x.mapped(lambda part: part.viewed(build.view(part.node, shape, index)))


def _fitted(x: Tensor, labels: Sequence[str], sizes: Mapping[str, Integer]) -> Tensor:
    """For sizes from data, which only the run can compare."""

    def fit(axis: int, part: Tensor) -> Tensor:
        return Tensor(fitted(part.node, axis, sizes[labels[axis]], broadcasts=True))

    for axis in range(x.ndim):
        if x.sizes[axis] != 1:
            x = x.mapped(partial(fit, axis))
    return x


def _diagonal(x: Tensor, labels: Sequence[str], sizes: Mapping[str, Integer]) -> _Factor:
    """One axis for each label, and none for an axis that is broadcast."""
    kept = [label for label, size in _own_sizes(x, labels).items() if guards.resolve(size) != 1]
    index = [nodes.axis(kept.index(label)) if label in kept else 0 for label in labels]
    return _Factor(_view(x, [sizes[label] for label in kept], index), kept)


def _contract(
    left: _Factor, right: _Factor, needed: Collection[str], sizes: Mapping[str, Integer]
) -> _Factor:
    left, right = left.keeping({*needed, *right.labels}), right.keeping({*needed, *left.labels})
    batch = [each for each in left.labels if each in right.labels and each in needed]
    depth = [each for each in left.labels if each not in needed]
    rows = [each for each in left.labels if each not in right.labels]
    columns = [each for each in right.labels if each not in left.labels]
    labels = [*batch, *rows, *columns]
    if not depth:
        return _Factor(left.arranged(labels, sizes) * right.arranged(labels, sizes), labels)

    def matrices(factor: _Factor, *groups: Sequence[str]) -> Tensor:
        ordered = factor.arranged([*batch, *groups[0], *groups[1]], sizes)
        merged = (product(sizes[each] for each in group) for group in groups)
        return ordered.reshaped([*(sizes[each] for each in batch), *merged])

    result = matmul(matrices(left, rows, depth), matrices(right, depth, columns))
    return _Factor(result.reshaped([sizes[each] for each in labels]), labels)


def _einsum(subscripts: str, operands: Sequence[Operand]) -> Tensor:
    if not isinstance(subscripts, str):
        raise ArgumentError(f"subscripts must be a string such as 'ij,jk->ik', not {subscripts!r}")
    if not 0 < len(operands) <= _OPERAND_LIMIT:
        raise ArgumentError(f"it takes 1 to {_OPERAND_LIMIT} operands, not {len(operands)}")
    dtype = type_of(operands)
    tensors = [as_tensor(as_tensor(each, dtype), dtypes.widened(dtype)) for each in operands]
    inputs, output = _parse(subscripts, [each.ndim for each in tensors])
    sizes: dict[str, Integer] = {}
    for tensor, labels in zip(tensors, inputs, strict=True):
        for label, size in zip(labels, tensor.sizes, strict=True):
            try:
                (sizes[label],) = broadcast_shape([(sizes.get(label, 1),), (size,)], will_stretch=True)
            except ShapeError:
                shapes = " and ".join(guards.spell(each.sizes) for each in tensors)
                raise ShapeError(f"shapes {shapes} do not fit {subscripts!r}") from None
    tensors = [_fitted(tensor, labels, sizes) for tensor, labels in zip(tensors, inputs, strict=True)]
    if len(operands) == 1 and isinstance(x := operands[0], Tensor) and set(inputs[0]) == set(output):
        own, index = _own_sizes(x, inputs[0]), [nodes.axis(output.index(label)) for label in inputs[0]]
        return _view(x, [own[label] for label in output], index) if output else copy(x)
    factors = [_diagonal(tensor, labels, sizes) for tensor, labels in zip(tensors, inputs, strict=True)]

    def needed(pair: Sequence[_Factor]) -> set[str]:
        return set(output).union(*(each.labels for each in factors if each not in pair))

    def size_of(pair: Sequence[_Factor]) -> Integer:
        return product([sizes[each] for each in sorted({*pair[0].labels, *pair[1].labels} & needed(pair))])

    while len(factors) > 1:
        # An outer product comes last; before it, the pair with the smallest result comes first.
        pairs = list(combinations(factors, 2))
        pairs = [each for each in pairs if not set(each[0].labels).isdisjoint(each[1].labels)] or pairs
        pair = pairs[guards.first_least(list(map(size_of, pairs)))]
        factors = [_contract(*pair, needed(pair), sizes), *(each for each in factors if each not in pair)]
    return as_tensor(factors[0].keeping(output).arranged(output, sizes), dtype).detached()


# Operators take several arrays as one list, where NumPy's function takes them one by one.
_einsum.__name__ = "einsum"
_listed = operator(_einsum)


def einsum(subscripts: str, *operands: Any, out: Any = None) -> Any:
    """NumPy's `einsum` of a string and operands. Pairs are contracted by `matmul`, smallest result first."""
    return _listed(subscripts, operands, out=out)
