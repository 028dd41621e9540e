"""The Philox 4x32-10 generator of Salmon, Moraes, Dror and Shaw.

Its state is six uint32: a counter of four words, the least significant first, and a key of two.
"""

from __future__ import annotations

from inloco._base.dtypes import UINT32, UINT64
from inloco._base.symbolic import Shape, ceiling_divide, product
from inloco._graph import build
from inloco._operators.formulas import formula, iota
from inloco._operators.indexing import range_along
from inloco._operators.joining import stack
from inloco._operators.views import ravel
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor

_ROUNDS, _FACTORS, _KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def _halves(wide: Tensor) -> tuple[Tensor, Tensor]:
    return as_tensor(wide >> 32, UINT32), as_tensor(wide, UINT32)


def _advanced(counter: list[Tensor], amount: Tensor) -> list[Tensor]:
    words, carry = [], amount
    for word in counter:
        carry, low = _halves(as_tensor(word, UINT64) + as_tensor(carry, UINT64))
        words.append(low)
    return words


def philox(state: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """Random uint32 of `shape`, four for each count, and the state that follows them."""
    entries, size = [ravel(state)[number] for number in range(6)], product(shape)
    counter, key, blocks = entries[:4], entries[4:], ceiling_divide(size, 4)
    following = stack([*_advanced(counter, formula(blocks)), *key])
    words = _advanced(counter, iota([blocks]))
    for _ in range(_ROUNDS):
        first_high, first_low = _halves(as_tensor(words[0], UINT64) * _FACTORS[0])
        second_high, second_low = _halves(as_tensor(words[2], UINT64) * _FACTORS[1])
        words = [second_high ^ words[1] ^ key[0], second_low, first_high ^ words[3] ^ key[1], first_low]
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    bits = range_along(ravel(stack(words, 1)), 0, 0, size)
    return Tensor(build.reshape(bits.node, shape)), Tensor(build.reshape(following.node, state.sizes))
