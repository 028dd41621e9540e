"""The weights file: a line that says what it is, then arrays. Only the object knows where each lies."""

from collections.abc import Iterator

import numpy as np

from inloco._artifact.digests import sha256
from inloco._base.dtypes import UINT8, UINT64, Array
from inloco._base.memory import LINE_BYTES

SIGNATURE = b"inloco weights\n"
# Odd, with its bits well spread: 2**64 over the golden ratio.
MIXER = 0x9E3779B97F4A7C15
_CHUNK_BYTES = 1 << 18


def padded(array: Array) -> Array:
    """Its bytes, in whole cache lines."""
    data = array.reshape(-1).view(UINT8)
    return np.pad(data, (0, padding)) if (padding := -data.size % LINE_BYTES) else data


class Weights:
    """Equal arrays share a place, as the packed weights of different variants mostly can."""

    def __init__(self) -> None:
        self.size = 0
        self._arrays: list[Array] = []
        self._offsets: dict[bytes, int] = {}
        self.offset_of(np.frombuffer(SIGNATURE, UINT8))

    def offset_of(self, array: Array) -> int:
        data = padded(array)
        digest = sha256(data.data)
        if digest not in self._offsets:
            self._offsets[digest] = self.size
            self._arrays.append(array)
            self.size += data.size
        return self._offsets[digest]

    def chunks(self) -> Iterator[Array]:
        for data in map(padded, self._arrays):
            yield from (data[start : start + _CHUNK_BYTES] for start in range(0, data.size, _CHUNK_BYTES))

    def checksum(self) -> int:
        """Tells another file, or a damaged one, at the speed of memory. `create.ll` has its twin."""
        total = first = 0
        for chunk in self.chunks():
            words = chunk.view(UINT64)
            salted = words + np.arange(first, first + words.size, dtype=UINT64) * MIXER
            mixed = (salted ^ salted >> 32) * MIXER
            total, first = total + int((mixed ^ mixed >> 32).sum()), first + words.size
        return total % 2**64
