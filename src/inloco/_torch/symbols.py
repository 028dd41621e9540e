"""How the values of PyTorch's symbols reach a part, and become our sizes there."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from inloco._base.dtypes import UINT8
from inloco._base.errors import UnsupportedError
from inloco._base.symbolic import Integer, Symbol, evaluate
from inloco._devices.device import AnyArray
from inloco._torch import sizes
from inloco._torch.nodes import example, example_tensors, is_number
from inloco._torch.partition import Part
from inloco._tracing.traced import ArrayType

_ONE_BYTE = np.zeros(1, UINT8)


class Source(NamedTuple):
    """A node that is a number, or one of a tensor's sizes or strides."""

    node: Any
    method: str | None = None
    axis: int = 0

    def read(self, values: Mapping[Any, Any]) -> Any:
        return self.within(values[self.node])

    def within(self, value: Any) -> Any:
        return value if self.method is None else getattr(value, self.method)(self.axis)

    @property
    def is_float(self) -> bool:
        return isinstance(example(self.node), torch.SymFloat)


def _numbers_of(node: Any) -> Iterator[tuple[Any, Source]]:
    value = example(node)
    if is_number(node):
        yield value, Source(node)
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        for method in ("size", "stride"):
            yield from (
                (each, Source(node, method, axis)) for axis, each in enumerate(getattr(value, method)())
            )


class Hoister:
    """Adds nodes that compute numbers from a graph's inputs alone, and so wait for no kernel."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._sources: dict[Any, Source] = {}
        for node in graph.find_nodes(op="placeholder"):
            for number, source in _numbers_of(node):
                self._sources.setdefault(sizes.expression(number), source)

    def knows(self, numbers: Iterable[Any]) -> bool:
        return all(
            sizes.can_evaluate(each) and sizes.symbols_in(each) <= self._sources.keys() for each in numbers
        )

    def node_for(self, number: Any) -> Any:
        """Or a plain number."""
        term, sources = (
            sizes.expression(number),
            {each: self._sources[each] for each in sizes.symbols_in(number)},
        )
        if not sources:
            return sizes.evaluate(number, {})

        def size(*operands: Any) -> Any:
            values = (source.within(each) for source, each in zip(sources.values(), operands, strict=True))
            return sizes.evaluate_term(term, dict(zip(sources, values, strict=True)))

        node = self._graph.call_function(size, tuple(each.node for each in sources.values()))
        node.meta["val"] = number
        return node


def hoist_sizes(graph: Any) -> None:
    """A node that asks a tensor for its size would have that tensor stored, and cut the graph there."""
    aten, hoister = torch.ops.aten, Hoister(graph)
    questions = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)
    for node in [each for each in graph.nodes if each.target in questions]:
        number = example(node)
        if node.args[0].op != "placeholder" and sizes.symbols_in(number) and hoister.knows([number]):
            with graph.inserting_before(node):
                node.replace_all_uses_with(hoister.node_for(number))
            graph.erase_node(node)


def sources_for(part: Part, available: Iterable[Any]) -> dict[Any, Source]:
    """For each symbol that the part needs, where it stands among the `available` nodes.

    One that stands nowhere by itself is served by the expressions that have it.
    """
    operands = {each for node in part.nodes for each in node.all_input_nodes}
    numbers = [example(node) for node in operands if is_number(node)]
    numbers += [
        size for node in (*part.inputs, *part.nodes) for it in example_tensors(node) for size in it.shape
    ]
    numbers += [stride for node in part.outputs for stride in example(node).stride()]
    symbols = set().union(*map(sizes.symbols_in, numbers))
    if not symbols:
        return {}
    found: dict[Any, Source] = {}
    for node in available:
        for number, source in _numbers_of(node):
            if sizes.symbols_in(number) & symbols:
                found.setdefault(sizes.expression(number), source)
    lost = symbols - found.keys()
    return {term: source for term, source in found.items() if term in symbols or term.free_symbols & lost}


class NumberStep:
    """Works out the number of a `node` for its `reader`, from the `available` nodes."""

    def __init__(self, node: Any, reader: Any, available: Iterable[Any]) -> None:
        self._node, self._sources = node, sources_for(Part([reader], [], []), available)
        self.reads = [each.node for each in self._sources.values()]

    def __call__(self, values: dict[Any, Any]) -> None:
        known = {term: source.read(values) for term, source in self._sources.items()}
        values[self._node] = sizes.evaluate(example(self._node), known)


def carrier(number: Any) -> Any:
    """Only arrays have symbolic sizes, so an int travels as the length of one that takes no memory."""
    return number if type(number) is float else np.ndarray((abs(number),), UINT8, _ONE_BYTE, 0, (0,))


def traced_numbers(terms: Iterable[Any], carriers: Sequence[Any], signs: Sequence[Any]) -> dict[Any, Any]:
    return {
        term: each if sign is None else each.shape[0] * sign
        for term, each, sign in zip(terms, carriers, signs, strict=True)
    }


def described(
    sources: Mapping[Any, Source], expected: Sequence[Any], arrays: Sequence[AnyArray]
) -> tuple[list[ArrayType], dict[Symbol, int]]:
    """The types of the carriers and then of the `expected` tensors, with the values of their symbols."""
    terms = [term for term, source in sources.items() if not source.is_float]
    examples: dict[Symbol, int] = {}

    def symbol(name: str, size: int) -> Integer:
        if size:
            examples[Symbol(name)] = size
        return size and Symbol(name)

    lengths = {term: symbol(str(term), array.size) for term, array in zip(terms, arrays, strict=False)}

    def size_of(number: Any, size: int) -> Integer:
        if size == 0 or not sizes.symbols_in(number):
            return size
        try:
            formula: Integer = sizes.evaluate(number, lengths)
            if not isinstance(formula, float) and evaluate(formula, examples) == size:
                return formula
        except (UnsupportedError, TypeError, AttributeError):
            # It is no polynomial. Guards will relate a symbol of its own to the others.
            pass
        return symbol(str(number), size)

    types = [ArrayType(UINT8, (length,)) for length in lengths.values()]
    for tensor, array in zip(expected, arrays[len(terms) :], strict=True):
        types.append(ArrayType(array.dtype, tuple(map(size_of, tensor.shape, array.shape))))
    return types, examples
