"""From subgraphs to blocks in which each tensor is made once.

A variable's every version has a name of its own, and passes through branches and loops as any tensor does.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from inloco._base.dtypes import FLOAT32, Array
from inloco._base.errors import ModelError, UnsupportedError
from inloco._graph.origin import Origin, originating_from
from inloco._graph.weight import Weight, releasable
from inloco._models.blocks import Block
from inloco._tflite import tensors
from inloco._tflite.converters import CONVERTERS, CUSTOM, OUR_NAMES, STATES
from inloco._tflite.file import ModelFile, OperatorRecord, Subgraph, TensorRecord
from inloco._tflite.nodes import Kind, Node, missing_features

_DEPTH_LIMIT = 32
# A subgraph is copied for each use, so a small file could describe an endless model.
_COPY_LIMIT = 64
# The name of each variable's present value.
Versions = dict[str, str]


def needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(node.reads)
    return kept[::-1]


def origin_of(operator: str, name: str) -> Origin:
    return Origin(operator, f"tensor {name!r}", name, OUR_NAMES.get(operator, operator.lower()))


class Flattener:
    def __init__(self, file: ModelFile) -> None:
        self._file, self._numbers = file, count()
        self._allowance = _COPY_LIMIT * sum(1 + len(each.operators) for each in file.subgraphs)
        self._active: list[int] = []
        # Each constant's name in the file, the tensor that holds it, and whether it is widened to float32.
        self.constants: dict[str, tuple[str, TensorRecord, bool]] = {}
        # The variables that resource tensors stand for.
        self._handles: dict[str, str] = {}
        # The name of each variable's value before the call.
        self.first_versions: Versions = {}
        # Variables that start from zeros, and the subgraphs that give others their first values.
        self.zeroed: dict[str, TensorRecord] = {}
        self.initialisers: list[int] = []
        # By subgraph and index: the names that an operator's output has, one for each copy of the subgraph.
        self.copies: dict[tuple[int, int], list[str]] = {}

    def fresh(self) -> str:
        return f"value {next(self._numbers)}"

    def weights(self, names: Iterable[str]) -> dict[str, tuple[str, Array | Weight]]:
        found = {}
        for name in names:
            if name in self.constants:
                label, tensor, is_widened = self.constants[name]
                values = tensors.to_array(tensor)
                found[name] = label, releasable(values.astype(FLOAT32) if is_widened else values)
        return found

    def subgraph(self, number: int) -> Subgraph:
        if not 0 <= number < len(self._file.subgraphs):
            raise ModelError(f"it refers to subgraph {number}, and the model has {len(self._file.subgraphs)}")
        return self._file.subgraphs[number]

    def inline(self, number: int, inputs: Sequence[str], versions: Versions, nodes: list[Node]) -> _Copy:
        """Appends the subgraph's nodes, and brings `versions` up to date."""
        graph = self.subgraph(number)
        if number in self._active or len(self._active) > _DEPTH_LIMIT:
            raise UnsupportedError(f"subgraph {number} calls itself, or lies too deep")
        self._allowance -= 1 + len(graph.operators)
        if self._allowance < 0:
            raise UnsupportedError(f"the subgraphs are used more than {_COPY_LIMIT} times each")
        if len(inputs) != len(graph.inputs) or not all(inputs):
            raise ModelError(f"subgraph {number} takes {len(graph.inputs)} inputs, not {len(inputs)}")
        copy = _Copy(self, number, dict(zip(graph.inputs, inputs, strict=True)), versions, nodes)
        self._active.append(number)
        for operator in graph.operators:
            copy.add(operator)
        self._active.pop()
        return copy

    def version(self, variable: str, versions: Versions) -> str:
        return versions.get(variable) or self.first_versions.setdefault(variable, self.fresh())

    def handle(self, variable: str) -> str:
        self._handles[name := f"handle of {variable}"] = variable
        return name

    def is_handle(self, name: str) -> bool:
        return name in self._handles

    def variable(self, name: str) -> str:
        if name not in self._handles:
            raise UnsupportedError("its variable does not come from a VAR_HANDLE")
        return self._handles[name]


class _Copy:
    """One use of a subgraph."""

    def __init__(
        self, model: Flattener, number: int, names: dict[int, str], versions: Versions, nodes: list[Node]
    ) -> None:
        self._model, self._number, self._graph = model, number, model.subgraph(number)
        self._names, self._versions, self._nodes = names, versions, nodes

    @property
    def outputs(self) -> list[str]:
        return [self.read(each) for each in self._graph.outputs]

    def read(self, index: int) -> str:
        if index < 0 or index in self._names:
            return self._names.get(index, "")
        tensor = self._graph.tensors[index]
        if tensor.is_variable:
            return self._model.version(self._state(index), self._versions)
        if tensor.contents is None and 0 not in tensor.shape and tensor.sparsity is None:
            raise ModelError(f"tensor {tensor.name!r} is read before anything makes it")
        name = f"constant {index} of subgraph {self._number}"
        self._model.constants[name] = tensor.name, tensor, False
        return name

    def _state(self, index: int) -> str:
        tensor = self._graph.tensors[index]
        is_free = tensor.name and self._model.zeroed.get(tensor.name, tensor) is tensor
        variable = tensor.name if is_free else f"{tensor.name}#{self._number}.{index}"
        self._model.zeroed[variable] = tensor
        return variable

    def add(self, operator: OperatorRecord) -> None:
        first = [*operator.outputs, *(each for each in operator.inputs if each >= 0)][:1]
        origin = origin_of(operator.name, self._graph.tensors[first[0]].name if first else "")
        with originating_from(origin):
            inputs = [self.read(each) for each in operator.inputs]
            special = None if operator.is_custom else _SPECIAL.get(operator.name)
            outputs = (special or _Copy._ordinary)(self, operator, origin, inputs)
            if len(outputs) != len(operator.outputs):
                raise ModelError(f"it has {len(operator.outputs)} outputs, and gives {len(outputs)}")
            for index, name in zip(operator.outputs, outputs, strict=True):
                self._names[index] = name
                self._model.copies.setdefault((self._number, index), []).append(name)

    def _ordinary(self, operator: OperatorRecord, origin: Origin, inputs: list[str]) -> list[str]:
        records = self._graph.tensors
        sources = [None if each < 0 else records[each] for each in operator.inputs]
        results = [records[each] for each in operator.outputs]
        if operator.is_custom and operator.name not in CUSTOM:
            missing = [f"custom operator {operator.name}"]
        else:
            missing = list(missing_features(operator.name, sources, results))
        if not results:
            # It can only be there for an effect, which leaving it out would lose.
            if missing:
                raise UnsupportedError(f"{missing[0]} is not supported")
            raise ModelError("it has no outputs")
        if any(map(self._model.is_handle, inputs)):
            missing.append("type resource")
        outputs = [self._model.fresh() for _ in results]
        made = list(outputs)
        for place in () if missing else STATES.get(operator.name, ()):
            if place >= len(sources) or (state := sources[place]) is None or not state.is_variable:
                raise ModelError(f"its input {place} must be a variable tensor")
            made.append(self._model.fresh())
            results.append(state)
            self._versions[self._state(operator.inputs[place])] = made[-1]
        kinds = (
            [None if each is None else Kind.of(each, operator.name) for each in sources],
            [Kind.of(each, operator.name) for each in results],
        )
        self._nodes.append(Node(operator.name, origin, inputs, made, operator.options, *kinds, missing))
        return outputs

    def _unpacked(self, operator: OperatorRecord, origin: Origin, inputs: list[str]) -> list[str]:
        """Weights that are stored sparse or in float16 become plain constants."""
        if len(inputs) == len(operator.outputs) == 1 and inputs[0] in self._model.constants:
            _, tensor, is_widened = self._model.constants[inputs[0]]
            result, widens = self._graph.tensors[operator.outputs[0]], operator.name == "DEQUANTIZE"
            types = ("float32" if is_widened else tensor.type, result.type)
            if types == ("float16", "float32") if widens else types[0] == types[1]:
                self._model.constants[name := self._model.fresh()] = result.name, tensor, widens or is_widened
                return [name]
        return self._ordinary(operator, origin, inputs)

    def _handle(self, operator: OperatorRecord, origin: Origin, inputs: list[str]) -> list[str]:
        container, name = (operator.options.get(each, "") for each in ("container", "shared_name"))
        return [self._model.handle(f"{container}/{name}" if container else name)]

    def _read_variable(self, operator: OperatorRecord, origin: Origin, inputs: list[str]) -> list[str]:
        _check_count(inputs, 1)
        return [self._model.version(self._model.variable(inputs[0]), self._versions)]

    def _assign(self, operator: OperatorRecord, origin: Origin, inputs: list[str]) -> list[str]:
        _check_count(inputs, 2)
        if not tensors.is_plain(value := self._graph.tensors[operator.inputs[1]]):
            raise UnsupportedError(f"a variable of type {value.type} is not supported")
        self._versions[self._model.variable(inputs[0])] = inputs[1]
        return []

    def _call_once(self, operator: OperatorRecord, origin: Origin, inputs: list[str]) -> list[str]:
        number = _subgraph_index(operator.options, "init")
        if number not in self._model.initialisers:
            self._model.initialisers.append(number)
        return []

    def _composite(self, operator: OperatorRecord, origin: Origin, inputs: list[str]) -> list[str]:
        number = _subgraph_index(operator.options, "decomposition")
        return self._model.inline(number, inputs, self._versions, self._nodes).outputs

    def _if(self, operator: OperatorRecord, origin: Origin, inputs: list[str]) -> list[str]:
        model, branches = self._model, []
        _check_count(inputs[:1], 1)
        for side in ("then", "else"):
            versions, nodes = dict(self._versions), list[Node]()
            outputs = model.inline(
                _subgraph_index(operator.options, side), inputs[1:], versions, nodes
            ).outputs
            if len(outputs) != len(operator.outputs):
                raise ModelError(f"each branch must have {len(operator.outputs)} outputs")
            branches.append((side, versions, nodes, outputs))
        written = list(dict.fromkeys(name for each in branches for name in self._written(each[1])))
        options = {}
        for side, versions, nodes, outputs in branches:
            outputs += [model.version(each, versions) for each in written]
            options[f"{side}_branch"] = Block(needed(nodes, outputs), (), outputs, {})
        made = [model.fresh() for _ in (*operator.outputs, *written)]
        self._nodes.append(Node("IF", origin, inputs[:1], made, options))
        self._versions.update(zip(written, made[len(operator.outputs) :], strict=True))
        return made[: len(operator.outputs)]

    def _written(self, versions: Versions) -> list[str]:
        return [name for name, version in versions.items() if version != self._versions.get(name)]

    def _while(self, operator: OperatorRecord, origin: Origin, inputs: list[str]) -> list[str]:
        """The condition is computed before the loop, and at the end of each iteration."""
        model = self._model
        test, step = (_subgraph_index(operator.options, each) for each in ("cond", "body"))

        def condition(values: Sequence[str], versions: Versions, nodes: list[Node]) -> str:
            outputs = model.inline(test, values, versions, nodes).outputs
            if len(outputs) != 1:
                raise ModelError("its condition must have one output")
            return outputs[0]

        def iteration(values: Sequence[str], versions: Versions, nodes: list[Node]) -> list[str]:
            outputs = model.inline(step, values, versions, nodes).outputs
            if len(outputs) != len(values):
                raise ModelError(f"its body must have {len(values)} outputs")
            return [condition(outputs, versions, nodes), *outputs]

        goes_on = condition(inputs, self._versions, self._nodes)
        # A trial finds what changes. The rest is taken from outside, so weights stay constants.
        trial, versions = (
            [each if model.is_handle(each) else model.fresh() for each in inputs],
            dict(self._versions),
        )
        changed = [at for at, new in enumerate(iteration(trial, versions, [])[1:]) if new != trial[at]]
        written = self._written(versions)
        states = [model.fresh() for _ in (*changed, *written)]

        def with_states(names: Sequence[str], versions: Versions) -> list[str]:
            versions.update(zip(written, names[len(changed) :], strict=True))
            own = dict(zip(changed, names, strict=False))
            return [own.get(at, name) for at, name in enumerate(inputs)]

        versions, nodes = dict(self._versions), list[Node]()
        again, *results = iteration(with_states(states, versions), versions, nodes)
        outputs = [again, *(results[at] for at in changed), *(versions[each] for each in written)]
        body = Block(needed(nodes, outputs), [model.fresh(), model.fresh(), *states], outputs, {})
        first = [*(inputs[at] for at in changed), *(model.version(each, self._versions) for each in written)]
        made = [model.fresh() for _ in states]
        self._nodes.append(Node("WHILE", origin, [goes_on, *first], made, {"body": body}))
        return with_states(made, self._versions)


def _check_count(inputs: Sequence[str], wanted: int) -> None:
    if len(inputs) != wanted or not all(inputs):
        raise ModelError(f"it must have {wanted} inputs")


def _subgraph_index(options: Mapping[str, Any], role: str) -> int:
    if f"{role}_subgraph_index" not in options:
        raise ModelError(f"its option {role}_subgraph_index is missing")
    return int(options[f"{role}_subgraph_index"])


_SPECIAL = {
    "ASSIGN_VARIABLE": _Copy._assign,
    "CALL_ONCE": _Copy._call_once,
    "DENSIFY": _Copy._unpacked,
    "DEQUANTIZE": _Copy._unpacked,
    "IF": _Copy._if,
    "READ_VARIABLE": _Copy._read_variable,
    "STABLEHLO_COMPOSITE": _Copy._composite,
    "VAR_HANDLE": _Copy._handle,
    "WHILE": _Copy._while,
}
SUPPORTED = frozenset({*CONVERTERS, *_SPECIAL})
