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
        self._references = {at: weakref.ref(arguments[at]) for at in positions}
        # A tensor that was made under `inference_mode` counts no versions.
        self._counting = [at for at in positions if not arguments[at].is_inference()]
        self._states = self._states_of(arguments)

    def changed(self, arguments: Sequence[Any]) -> list[int]:
        if replaced := [at for at, each in self._references.items() if each() is not arguments[at]]:
            return replaced
        if (states := self._states_of(arguments)) == self._states:
            return []
        rows = zip([*self._references, *self._counting], self._states, states, strict=True)
        return list({at for at, old, new in rows if old != new})

    def _states_of(self, arguments: Sequence[Any]) -> list[int]:
        addresses = map(torch.Tensor.data_ptr, map(arguments.__getitem__, self._references))
        return [*addresses, *[arguments[at]._version for at in self._counting]]


@dataclass
class _Instance:
    """The steps for one set of weights."""

    steps: Steps
    watch: _Watch
    changes: Counter[int]
    # They drop it when a tensor of its key goes, whose identity another could take.
    references: list[Any]


class FrozenGraph(CompiledGraph):
    def __init__(self, module: Any, title: str, options: Options, inputs: Sequence[Input] | None) -> None:
        super().__init__(module, title, options, inputs)
        roles = [getattr(self._origins.inputs.get(node), "role", None) for node in self._placeholders]
        self._weights = [
            at
            for at, node in enumerate(self._placeholders)
            if roles[at] in ("parameter", "buffer") and _can_freeze(node)
        ]
        # What tells instances apart. A module may replace a buffer in each call.
        self._keys = [at for at, role in enumerate(roles) if role == "parameter"] or self._weights
        self._instances: dict[tuple[int, ...], _Instance] = {}

    def steps_for(self, arguments: Sequence[Any]) -> Steps:
        key = tuple(map(id, map(arguments.__getitem__, self._keys)))
        changes: Counter[int] = Counter()
        if known := self._instances.get(key):
            if not (changed := known.watch.changed(arguments)):
                return known.steps
            changes = known.changes + Counter(changed)
            log.note(f"a frozen weight of {self._title} has changed, so it is compiled again")
        positions = [at for at in self._weights if changes[at] < _MOST_CHANGES]
        steps = self._new_steps([self._placeholders[at] for at in positions])
        references = [weakref.ref(arguments[at], partial(self._instances.pop, key)) for at in self._keys]
        self._instances[key] = _Instance(steps, _Watch(arguments, positions), changes, references)
        return steps


def _can_freeze(node: Any) -> bool:
    value = example(node)
    return (
        not why_foreign(value)
        and not any(map(symbols_in, value.shape))
        # A single number would become part of a kernel's code, and so reach the cache.
        and value.numel() > 1
        and not any(is_write_back(user) and user.args[0] is node for user in node.users)
    )
