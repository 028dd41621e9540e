"""`freeze`: a module's parameters and buffers as constants.

Dynamo gives them to a graph as arguments, and uses one graph for all the instances of a class.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from inloco._base import log
from inloco._torch.graphs import CompiledGraph, Steps
from inloco._torch.nodes import example, is_write_back
from inloco._torch.origins import Input
from inloco._torch.sizes import symbols_in
from inloco._torch.tensors import why_foreign
from inloco._tracing.options import Options

# What changes this often, as a counter does, is read live from then on.
_MOST_CHANGES = 2


class _Watch:
    """Gives as much as PyTorch tells of changes to the arguments at some `positions`."""

    def __init__(self, arguments: Sequence[Any], positions: list[int]) -> None:
        self._positions = positions
        # A tensor that was made under `inference_mode` counts no versions.
        self._counting = [at for at in positions if not arguments[at].is_inference()]

    def states(self, arguments: Sequence[Any]) -> list[int]:
        addresses = map(torch.Tensor.data_ptr, map(arguments.__getitem__, self._positions))
        return [*addresses, *[arguments[at]._version for at in self._counting]]

    def changed(self, old: Sequence[int], new: Sequence[int]) -> set[int]:
        positions = [*self._positions, *self._counting]
        return {at for at, one, other in zip(positions, old, new, strict=True) if one != other}


@dataclass
class _Instance:
    """The steps for one set of weights."""

    steps: Steps
    watch: _Watch
    states: list[int]
    changes: Counter[int]
    # They drop it when a weight goes, whose identity another could take.
    references: list[Any]


class FrozenGraph(CompiledGraph):
    def __init__(self, module: Any, title: str, options: Options, inputs: Sequence[Input] | None) -> None:
        super().__init__(module, title, options, inputs)
        self._positions: list[int] | None = None
        self._instances: dict[tuple[int, ...], _Instance] = {}

    def steps_for(self, arguments: Sequence[Any]) -> Steps:
        if self._positions is None:
            self._positions = [at for at, each in enumerate(arguments) if self._is_weight(at, each)]
        key = tuple(map(id, map(arguments.__getitem__, self._positions)))
        changes: Counter[int] = Counter()
        if known := self._instances.get(key):
            if (states := known.watch.states(arguments)) == known.states:
                return known.steps
            changes = known.changes + Counter(known.watch.changed(known.states, states))
            log.note(f"a frozen weight of {self._title} has changed, so it is compiled again")
        positions = [at for at in self._positions if changes[at] < _MOST_CHANGES]
        steps, watch = (
            self._new_steps([self._placeholders[at] for at in positions]),
            _Watch(arguments, positions),
        )
        references = [weakref.ref(arguments[at], partial(self._instances.pop, key)) for at in self._positions]
        self._instances[key] = _Instance(steps, watch, watch.states(arguments), changes, references)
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
