"""Runs a part of an FX graph on our kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from inloco._base.symbolic import Symbol
from inloco._devices.device import AnyArray
from inloco._dispatch.dispatcher import Dispatcher
from inloco._operators.views import transpose
from inloco._torch import sizes
from inloco._torch.nodes import example
from inloco._torch.partition import Part
from inloco._torch.symbols import Source, carrier, described, traced_numbers
from inloco._torch.tensors import as_array
from inloco._torch.walk import Walk
from inloco._tracing.options import Options
from inloco._tracing.tensor import Tensor
from inloco._tracing.traced import ArrayType, Static


class CompiledPart:
    """`sources` say where each call finds the values of the part's symbols."""

    def __init__(self, part: Part, sources: Mapping[Any, Source], title: str, options: Options) -> None:
        self.part, self._sources = part, sources
        self.reads = [*part.inputs, *(each.node for each in sources.values())]
        names = [
            "the results' layouts",
            "the sizes' signs",
            *map(str, sources),
            *(each.name for each in part.inputs),
        ]
        self._dispatcher = Dispatcher(self._trace, title, names, options, self._describe)

    def __call__(self, values: dict[Any, Any]) -> None:
        numbers = {term: source.read(values) for term, source in self._sources.items()}
        results = [_allocated(example(node), numbers) for node in self.part.outputs]
        orders = tuple(tuple(sorted(range(each.ndim), key=each.stride, reverse=True)) for each in results)
        signs = tuple(None if type(each) is float else (each > 0) - (each < 0) for each in numbers.values())
        arrays = [as_array(values[node]) for node in self.part.inputs]
        outs = [np.transpose(as_array(each), order) for each, order in zip(results, orders, strict=True)]
        self._dispatcher(
            [Static(orders), Static(signs), *map(carrier, numbers.values()), *arrays], outs or None
        )
        values.update(zip(self.part.outputs, results, strict=True))

    def _describe(self, arrays: Sequence[AnyArray]) -> tuple[list[ArrayType], dict[Symbol, int]]:
        return described(self._sources, [example(node) for node in self.part.inputs], arrays)

    def _trace(self, orders: Any, signs: Any, *arguments: Any) -> list[Tensor]:
        count = len(self._sources)
        numbers = traced_numbers(self._sources, arguments[:count], signs)
        walk = Walk(dict(zip(self.part.inputs, arguments[count:], strict=True)), numbers)
        walk.run(self.part.nodes)
        return [
            transpose(walk.values[node], order) for node, order in zip(self.part.outputs, orders, strict=True)
        ]


def _allocated(expected: Any, numbers: Mapping[Any, Any]) -> Any:
    shape, strides = (
        [sizes.evaluate(each, numbers) for each in them] for them in (expected.shape, expected.stride())
    )
    return torch.empty_strided(shape, strides, dtype=expected.dtype, device="cpu")
