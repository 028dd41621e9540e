"""Traces the nodes of an FX graph into our graph."""

from collections.abc import Iterable, Mapping
from typing import Any

from inloco._base import guards
from inloco._base.errors import UnsupportedError
from inloco._graph import build
from inloco._graph.origin import Origin, originating_from
from inloco._torch import sizes
from inloco._torch.conversion import convert
from inloco._torch.nodes import example, example_tensors, is_member, is_number, is_write_back
from inloco._torch.tensors import element_type
from inloco._tracing.operands import as_sizes, as_tensor, stretched
from inloco._tracing.tensor import Tensor


class Declined(Exception):
    """Converters have left nodes to eager PyTorch."""

    def __init__(self, reasons: Mapping[Any, str]) -> None:
        super().__init__(*reasons.values())
        self.reasons = reasons


class Walk:
    """`inputs` are the tensors of the nodes that come from outside, and `numbers` the values of symbols."""

    def __init__(self, inputs: Mapping[Any, Tensor], numbers: Mapping[Any, Any]) -> None:
        self._inputs, self._numbers = inputs, numbers
        # The graph is functional, so no value may follow a write to an input.
        self.values: dict[Any, Any] = {node: tensor.detached() for node, tensor in inputs.items()}
        self._declined: dict[Any, str] = {}

    def run(self, nodes: Iterable[Any], origins: Mapping[Any, Origin]) -> None:
        for node in nodes:
            if is_member(node):
                self.values[node] = self.values[node.args[0]][node.args[1]]
                continue
            with originating_from(origins[node]):
                self.values[node] = self._write_back(node) if is_write_back(node) else self._results(node)
        if self._declined:
            raise Declined(self._declined)

    def _value_of(self, node: Any) -> Any:
        return sizes.evaluate(example(node), self._numbers) if is_number(node) else self.values[node]

    def _shape(self, tensor: Any) -> tuple[Any, ...]:
        return tuple(sizes.evaluate(size, self._numbers) for size in tensor.shape)

    def _write_back(self, node: Any) -> Tensor:
        target = self._inputs[node.args[0]]
        value = stretched(as_tensor(self.values[node.args[1]], target.dtype), target.sizes)
        target.assign(value)
        return value

    def _results(self, node: Any) -> Any:
        expected = example(node)
        is_several = isinstance(expected, list | tuple)
        examples = expected if is_several else [expected]
        picked = {user.args[1] for user in node.users if is_member(user) and user.users}
        wanted = [not is_several or number in picked for number in range(len(examples))]
        extras = {
            "result_type": lambda: element_type(next(example_tensors(node)).dtype),
            "result_shape": lambda: self._shape(next(example_tensors(node))),
            "wanted": lambda: wanted,
            "node": lambda: node,
        }
        try:
            given = convert(node, self._value_of, extras)
        except UnsupportedError as error:
            # The walk goes on with stand-ins, to find all such nodes at once.
            self._declined[node] = str(error)
            given = [None if each is None else self._stand_in(each) for each in examples]
        else:
            given = given if is_several else [given]
        results = [
            self._fitted(given[number], each) if wanted[number] and each is not None else None
            for number, each in enumerate(examples)
        ]
        return results if is_several else results[0]

    def _stand_in(self, expected: Any) -> Tensor:
        return Tensor(build.full(as_sizes(self._shape(expected)), 0, element_type(expected.dtype)))

    def _fitted(self, result: Any, expected: Any) -> Tensor:
        tensor = as_tensor(result, element_type(expected.dtype)).detached()
        shape = [getattr(size, "example", size) for size in self._shape(expected)]
        assert list(map(guards.example, tensor.sizes)) == shape, f"{tensor} should have shape {shape}"
        return tensor
