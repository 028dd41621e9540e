"""A part in a checked run.

Its kernels test what they make, and take their other operands to be finite. Only the first call and a failed
one look at those. If they hold a mask or an exempt value, the part is compiled to tolerate that.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from inloco._base.errors import NumericsError
from inloco._graph.origin import INF, NAN, Origin
from inloco._torch.blame import Failure, as_returned, first_bad, floats_of, held, kinds_of, made
from inloco._torch.nodes import example_tensors, is_view, is_write_back, root
from inloco._torch.origins import Input, Operator, Origins, short_name
from inloco._torch.partition import Part
from inloco._torch.parts import CompiledPart, Settings
from inloco._torch.symbols import Source

# A NaN or Inf in their weights spoils their result, whose test stands in for a scan of the weights.
_SPREADING = frozenset(("mm", "addmm", "convolution", "native_layer_norm", "native_group_norm"))
_MASK_VALUES = frozenset(
    torch.finfo(each).min for each in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
)


class CheckedPart:
    def __init__(self, part: Part, sources: Mapping[Any, Source], settings: Settings) -> None:
        self.part, self._sources, self._settings, self._origins = part, sources, settings, settings.origins
        self._inputs = {node: self._origins.inputs.get(root(node)) for node in part.inputs}
        self._weights = [node for node in part.inputs if self._is_weight(node) and self._spreads(node)]
        self._writes = list(filter(is_write_back, part.nodes))
        # The kinds that have turned out to be deliberate: in inputs, and by the `_likeness` of operators.
        self._meant: dict[Hashable, int] = {}
        self._compiled, self._has_run = self._compile(), False
        self.reads = self._compiled.reads

    def __call__(self, values: dict[Any, Any]) -> None:
        if not self._has_run:
            self._tolerate(self._meant_in_inputs(values))
            self._has_run = True
        restore = snapshot(self._writes, values)
        while True:
            compiled = self._compiled
            try:
                return compiled(values)
            except NumericsError as error:
                restore()
                for node in self._weights:
                    check_input(self._origins, node, values[node])
                self._tolerate(self._meant_in_inputs(values) | self._meant_overflow(error))
                if self._compiled is compiled:
                    raise self._failure(error, values) from None

    def _is_weight(self, node: Any) -> bool:
        given = self._inputs[node]
        return given is not None and given.role == "parameter"

    def _spreads(self, node: Any) -> bool:
        return all(
            self._spreads(user)
            if is_view(user)
            else short_name(user) in _SPREADING and self._origins.operators[user].origin.forbidden
            for user in node.users
            if user.op != "output"
        )

    def _compile(self) -> CompiledPart:
        origins = {}
        for node, given in self._inputs.items():
            name = given.name if given else ""
            kinds = self._origins.forbidden(name, name) & ~self._meant.get(node, 0)
            is_tested = given is None or node in self._weights
            origins[node] = Origin(
                "input", f"input {node.name!r}", node.name, None, kinds, is_tested=is_tested
            )
        for operator in self._operators().values():
            origin = operator.origin
            if self._meant and _likeness(operator) in self._meant:
                origin = replace(origin, forbidden=origin.forbidden & ~INF)
            origins |= {node: origin for node in operator.nodes if node not in self._inputs}
        return CompiledPart(self.part, self._sources, self._settings, origins)

    def _operators(self) -> dict[str | None, Operator]:
        return {each.origin.name: each for each in map(self._origins.operators.__getitem__, self.part.nodes)}

    def _tolerate(self, found: Mapping[Hashable, int]) -> None:
        meant = self._meant | {key: kinds | self._meant.get(key, 0) for key, kinds in found.items() if kinds}
        if meant != self._meant:
            self._meant = meant
            self._compiled = self._compile()

    def _meant_in_inputs(self, values: Mapping[Any, Any]) -> dict[Hashable, int]:
        """Whatever an earlier step has made, its own checks have let pass."""
        return {
            node: kinds_of(values[node]) & (_meant(given, values[node]) if given else NAN | INF)
            for node, given in self._inputs.items()
            if not self._is_weight(node)
        }

    def _meant_overflow(self, error: NumericsError) -> dict[Hashable, int]:
        """A mask of the lowest float becomes -Inf when it is added to another, or narrowed."""
        operator = self._operators().get(error.origin)
        is_masking = _spelling(error) == "-Inf" and not _MASK_VALUES.isdisjoint(error.operands)
        return {_likeness(operator): INF} if operator and is_masking else {}

    def _failure(self, error: NumericsError, values: Mapping[Any, Any]) -> Failure:
        if operator := self._operators().get(error.origin):
            numbers = {term: source.read(values) for term, source in self._sources.items()}
            index = as_returned(operator, error.index, numbers)
            worded = made(operator, index, _spelling(error), error.operands)
            return Failure(worded, self._origins.positions[operator.nodes[0]])
        given = next((each for node, each in self._inputs.items() if node.name == error.origin), None)
        return held(given, error.index, _spelling(error)) if given else Failure(error, -1)


def check_input(origins: Origins, node: Any, tensor: Any) -> None:
    """Passes if the node is no input of the graph, nor a view of one."""
    if (given := origins.inputs.get(root(node))) and isinstance(tensor, torch.Tensor):
        kinds = kinds_of(tensor) & origins.forbidden(given.name, given.name)
        if kinds and (wrong := kinds & ~_meant(given, tensor)):
            raise held(given, *first_bad(tensor, wrong)) from None


def snapshot(write_backs: Iterable[Any], values: Mapping[Any, Any]) -> Callable[[], None]:
    """Gives what puts back the present contents of the tensors that these nodes write."""
    targets = [values[node.args[0]].data for node in write_backs if node.args[0] in values]
    copies = [each.clone() for each in targets]

    def restore() -> None:
        for target, copy in zip(targets, copies, strict=True):
            target.copy_(copy)

    return restore


def _meant(given: Input, tensor: Any) -> int:
    """A buffer's Inf is a mask or a bound, and so is an input's -Inf."""
    if given.role == "input" and (floats := floats_of(tensor)) is not None:
        return INF * (not floats.is_complex() and not floats.isposinf().any())
    return INF * (given.role in ("buffer", "constant"))


def _likeness(operator: Operator) -> Hashable:
    """The same for an operator in each layer, so that one compilation serves them all."""
    shapes = [each.shape for each in example_tensors(operator.nodes[-1])]
    return operator.origin.operator, operator.line, short_name(operator.nodes[-1]), str(shapes)


def _spelling(error: NumericsError) -> str:
    return "NaN" if error.kind == "nan" else "-Inf" if re.search("(made|holds) -Inf", str(error)) else "+Inf"
