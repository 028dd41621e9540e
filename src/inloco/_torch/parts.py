"""Runs a part of an FX graph on our kernels."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._C._dynamo.guards import TensorGuards
from torch._C._dynamo.guards import _empty_strided_cpu as empty_strided

from inloco._base.dtypes import Array
from inloco._base.symbolic import Symbol
from inloco._devices.device import AnyArray, is_packed
from inloco._dispatch.calls import Call
from inloco._graph.origin import Origin, originating_from
from inloco._graph.weight import Weight, releasable
from inloco._operators.views import transpose
from inloco._torch.dispatching import TorchDispatcher
from inloco._torch.nodes import example
from inloco._torch.origins import Origins
from inloco._torch.partition import Part
from inloco._torch.sizes import evaluate
from inloco._torch.symbols import Source, carrier, described, traced_numbers
from inloco._torch.tensors import as_array, check_memory, in_memory
from inloco._torch.walk import Walk
from inloco._tracing.operands import constant
from inloco._tracing.options import Options
from inloco._tracing.tensor import Tensor
from inloco._tracing.traced import ArrayType, Static

_FORM_LIMIT = 256
_address = torch.Tensor.data_ptr


class Settings(NamedTuple):
    """What the parts of one graph share."""

    title: str
    options: Options
    # The nodes whose tensors are constants, with the values that they have in a part's first call.
    frozen: Collection[Any]
    origins: Origins


class _Form(NamedTuple):
    """Serves the calls with one set of sizes, strides and types."""

    sizes: list[int]
    # Recognises the tensors in one native call. It also fails for harmless reasons, such as one given twice.
    guards: Any
    # The shape, strides and type of each result.
    results: list[tuple[Any, ...]]
    # Each result's axes from the outermost, and each symbol's sign. The trace depends on both.
    statics: tuple[Static, Static]
    # None if the run needs more of its operands than their addresses.
    call: Call | None


class CompiledPart:
    """`sources` say where each call finds the values of the part's symbols. `origins` may name inputs too."""

    def __init__(
        self, part: Part, sources: Mapping[Any, Source], settings: Settings, origins: Mapping[Any, Origin]
    ) -> None:
        self.part, self._sources, self._origins = part, sources, origins
        self.reads = [*part.inputs, *(each.node for each in sources.values())]
        self._live = [node for node in part.inputs if node not in settings.frozen]
        self._constants: dict[Any, Array | Weight] = {}
        self._forms: dict[Hashable, _Form] = {}
        self._latest: _Form | None = None
        names = ["the results' strides", "the sizes' signs", *map(str, sources)]
        names += [node.name for node in self._live]
        self._dispatcher = TorchDispatcher(
            self._trace, settings.title, names, settings.options, self._describe
        )

    def __call__(self, values: dict[Any, Any]) -> None:
        numbers = [source.read(values) for source in self._sources.values()]
        tensors = list(map(values.__getitem__, self._live))
        sizes = [each for each in numbers if type(each) is not float]
        # Dynamo's own guards do not cover saved tensors, nor the results of eager PyTorch.
        form = self._latest
        is_same = form is not None and form.sizes == sizes and form.guards.check(*tensors)
        if form is not None and is_same and self._run(form, numbers, tensors, values):
            return
        tensors = list(map(in_memory, tensors))
        key = (*sizes, *[(each.shape, each.stride(), each.dtype) for each in tensors])
        form = self._forms.get(key)
        if form is None or not self._run(form, numbers, tensors, values):
            self._freeze(values)
            if len(self._forms) >= _FORM_LIMIT:
                self._forms = {}
            form = self._forms[key] = self._new_form(numbers, sizes, tensors)
            has_run = self._run(form, numbers, tensors, values)
            assert has_run
        self._latest = form

    def _run(
        self, form: _Form, numbers: Sequence[Any], tensors: Sequence[Any], values: dict[Any, Any]
    ) -> bool:
        """False if the tensors overlap otherwise than the form expects. A failed check leaves results too."""
        addresses = list(map(_address, tensors))
        if 0 in addresses:
            check_memory(tensors)
        results = list(starmap(empty_strided, form.results))
        values.update(zip(self.part.outputs, results, strict=True))
        leading = [*form.statics, *map(carrier, numbers)]
        if form.call is not None:
            return self._dispatcher.run_at(form.call, leading, addresses, list(map(_address, results)))
        outs = list(map(np.transpose, map(as_array, results), form.statics[0].value))
        self._dispatcher([*leading, *map(as_array, tensors)], outs or None)
        return True

    def _freeze(self, values: Mapping[Any, Any]) -> None:
        for node in {*self.part.inputs} - {*self._live, *self._constants}:
            check_memory([values[node]])
            self._constants[node] = releasable(np.array(as_array(in_memory(values[node])), order="C"))

    def _new_form(self, numbers: Sequence[Any], sizes: list[int], tensors: Sequence[Any]) -> _Form:
        known = dict(zip(self._sources, numbers, strict=True))
        results, orders = [], []
        for expected in map(example, self.part.outputs):
            shape = tuple(evaluate(each, known) for each in expected.shape)
            strides = tuple(evaluate(each, known) for each in expected.stride())
            results.append((shape, strides, expected.dtype))
            orders.append(_order(shape, strides))
        signs = tuple(None if type(each) is float else (each > 0) - (each < 0) for each in numbers)
        statics = Static(tuple(orders)), Static(signs)
        call = self._dispatcher.call_by_address([*statics, *map(carrier, numbers), *map(as_array, tensors)])
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return _Form(sizes, guards, results, statics, call if all(map(_is_packed, results, orders)) else None)

    def _describe(self, arrays: Sequence[AnyArray]) -> tuple[list[ArrayType], dict[Symbol, int]]:
        types, examples = described(self._sources, list(map(example, self._live)), arrays)
        origins = [None] * (len(types) - len(self._live)) + list(map(self._origins.get, self._live))
        return [replace(each, origin=origin) for each, origin in zip(types, origins, strict=True)], examples

    def _trace(self, orders: Any, signs: Any, *arguments: Any) -> list[Tensor]:
        """Each result has its axes in the order of its memory, where they are packed."""
        count = len(self._sources)
        inputs = dict(zip(self._live, arguments[count:], strict=True))
        for node in (each for each in self.part.inputs if each in self._constants):
            origin = self._origins.get(node) or Origin("constant", f"constant {node.name!r}", node.name)
            with originating_from(origin):
                inputs[node] = constant(self._constants[node])
        walk = Walk(inputs, traced_numbers(self._sources, arguments[:count], signs))
        walk.run(self.part.nodes, self._origins)
        return [
            transpose(walk.values[node], order) for node, order in zip(self.part.outputs, orders, strict=True)
        ]


def _order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from the outermost. One of a single element keeps its place, whatever its stride."""
    moving = iter(sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda at: -strides[at]))
    return tuple(next(moving) if size > 1 else axis for axis, size in enumerate(shape))


def _is_packed(result: tuple[Any, ...], order: Sequence[int]) -> bool:
    shape, strides = (tuple(each[axis] for axis in order) for each in result[:2])
    return is_packed(shape, strides, 1)
