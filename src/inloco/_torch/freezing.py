"""`freeze`: a module's parameters and buffers as constants.

Dynamo gives them to a graph as arguments, and uses one graph for all the instances of a class.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from inloco._base import log
from inloco._torch.graphs import CompiledGraph, Steps
from inloco._torch.nodes import example, is_write_back
from inloco._torch.sizes import symbols_in
from inloco._torch.tensors import why_foreign
from inloco._tracing.options import Options

# What changes this often, as a counter does, is read live from then on.
_MOST_CHANGES = 2


@dataclass
class _Instance:
    """The steps for one set of weights."""

    steps: Steps
    # The positions of the arguments that are its constants, and their states when it was made.
    positions: list[int]
    states: list[tuple[int, int]]
    changes: Counter[int]
    # They drop it when a weight goes, whose identity another could take.
    references: list[Any]


class FrozenGraph(CompiledGraph):
    def __init__(self, module: Any, title: str, options: Options) -> None:
        super().__init__(module, title, options)
        self._positions: list[int] | None = None
        self._instances: dict[tuple[int, ...], _Instance] = {}

    def steps_for(self, arguments: Sequence[Any]) -> Steps:
        if self._positions is None:
            self._positions = [at for at, each in enumerate(arguments) if self._is_weight(at, each)]
        key = tuple([id(arguments[at]) for at in self._positions])
        known = self._instances.get(key)
        if known and known.states == _states(arguments, known.positions):
            return known.steps
        changes: Counter[int] = Counter()
        if known:
            now = zip(known.positions, known.states, _states(arguments, known.positions), strict=True)
            changes = known.changes + Counter(at for at, old, new in now if old != new)
            log.note(f"a frozen weight of {self._title} has changed, so it is compiled again")
        positions = [at for at in self._positions if changes[at] < _MOST_CHANGES]
        steps, instances = self._new_steps([self._placeholders[at] for at in positions]), self._instances
        references = [
            weakref.ref(arguments[at], lambda _: instances.pop(key, None)) for at in self._positions
        ]
        instances[key] = _Instance(steps, positions, _states(arguments, positions), changes, references)
        return steps

    def _is_weight(self, position: int, value: Any) -> bool:
        node = self._placeholders[position]
        # Dynamo marks the buffers of the instance that it has traced, which makes the first call.
        return (
            (isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type"))
            and not why_foreign(value)
            and not any(map(symbols_in, example(node).shape))
            and not any(is_write_back(user) and user.args[0] is node for user in node.users)
        )


def _states(arguments: Sequence[Any], positions: Sequence[int]) -> list[tuple[int, int]]:
    """As much as PyTorch tells of changes. Tensors made under `inference_mode` count no versions."""
    tensors = map(arguments.__getitem__, positions)
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in tensors]
