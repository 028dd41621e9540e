"""What an exported model keeps from run to run: its written variables, and its counts of random draws."""

from collections.abc import Sequence

import numpy as np

from inloco._base.dtypes import UINT64, Array
from inloco._base.errors import UnsupportedError
from inloco._c_export.layout import WORD_BYTES
from inloco._c_export.weights import padded
from inloco._tracing.draws import Stream
from inloco._tracing.traced import Traced
from inloco._tracing.variable import Variable, snapshots


class State:
    """The counts of the draws that have no seed come first, and start at random."""

    def __init__(self, traces: Sequence[Traced], inputs: int, captured: Sequence[Variable]) -> None:
        streams = dict.fromkeys(
            each.stream for it in traces for each in it.scalars if each.stream is not None
        )
        unseeded = [each for each in streams if each.count is None]
        counts = {id(each.count): each.count for each in streams if each.count is not None}
        values = snapshots([*captured, *counts.values()])
        written = {position - inputs for each in traces for position in each.mutated}
        owners = [each._residence for each in captured]
        if any(owners.count(owners[at]) > 1 for at in written if at >= 0):
            raise UnsupportedError(
                "it captures a Variable in several parts; capture it whole, and index it inside"
            )
        # By their numbers among the captured. These stay in the weights.
        self.read_only = {at: values[at] for at in range(len(captured)) if at not in written}
        self.random_bytes = len(unseeded) * WORD_BYTES
        self._offsets = {id(each): number * WORD_BYTES for number, each in enumerate(unseeded)}
        parts = [padded(np.zeros(len(unseeded), UINT64))]
        size = parts[0].size
        for number, variable in enumerate([*captured, *counts.values()]):
            if number not in self.read_only:
                self._offsets[id(variable)] = size
                parts.append(padded(values[number]))
                size += parts[-1].size
        self.initial: Array = np.concatenate(parts)

    def offset_of(self, owner: Variable | Stream) -> int:
        count = owner.count if isinstance(owner, Stream) else None
        return self._offsets[id(owner if count is None else count)]
