"""Streams tokens through a small decoder whose key-value cache lives in Variables, checked against NumPy.

The position is a Python int, and so a run-time value. Each step writes one slice of the cache where it lies,
and attends over the part that is filled.
"""

import math
import tracemalloc
from typing import Any

import numpy as np

import inloco as il

BATCH, HEADS, HEAD_SIZE, CAPACITY = 2, 4, 32, 512
WIDTH = HEADS * HEAD_SIZE
FIRST_STEPS, STEPS = 2, 200

generator = np.random.default_rng(0)
QUERY, KEY, VALUE, OUTPUT = generator.standard_normal((4, WIDTH, WIDTH), np.float32) / math.sqrt(WIDTH)

key_cache = il.Variable(np.zeros((BATCH, HEADS, CAPACITY, HEAD_SIZE), np.float32))
value_cache = il.Variable(np.zeros((BATCH, HEADS, CAPACITY, HEAD_SIZE), np.float32))


@il.jit
def step(token: Any, position: int) -> Any:
    query = (token @ QUERY).reshape(BATCH, HEADS, 1, HEAD_SIZE)
    key_cache[:, :, position] = (token @ KEY).reshape(BATCH, HEADS, HEAD_SIZE)
    value_cache[:, :, position] = (token @ VALUE).reshape(BATCH, HEADS, HEAD_SIZE)
    keys, values = key_cache[:, :, : position + 1], value_cache[:, :, : position + 1]
    weights = il.softmax(query @ keys.transpose(0, 1, 3, 2) / math.sqrt(HEAD_SIZE))
    return token + (weights @ values).reshape(BATCH, WIDTH) @ OUTPUT


def decode_in_numpy(tokens: np.ndarray) -> np.ndarray:
    """All steps at once, with a causal mask and no cache."""
    queries, keys, values = (
        (tokens @ each).reshape(STEPS, BATCH, HEADS, HEAD_SIZE).transpose(1, 2, 0, 3)
        for each in (QUERY, KEY, VALUE)
    )
    scores = queries @ keys.transpose(0, 1, 3, 2) / math.sqrt(HEAD_SIZE)
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * np.tri(STEPS, dtype=np.float32)
    mixed = weights / weights.sum(-1, keepdims=True) @ values
    return tokens + mixed.transpose(2, 0, 1, 3).reshape(tokens.shape) @ OUTPUT


def addresses() -> tuple[int, ...]:
    return tuple(np.asarray(cache).ctypes.data for cache in (key_cache, value_cache))


def main() -> None:
    tokens = generator.standard_normal((STEPS, BATCH, WIDTH), np.float32)
    results = np.empty_like(tokens)
    first_addresses = addresses()
    for position in range(FIRST_STEPS):
        step(tokens[position], position, out=results[position])

    before, moves, most_allocated = il.stats(), 0, 0
    tracemalloc.start()
    for position in range(FIRST_STEPS, STEPS):
        tracemalloc.reset_peak()
        held, _ = tracemalloc.get_traced_memory()
        step(tokens[position], position, out=results[position])
        most_allocated = max(most_allocated, tracemalloc.get_traced_memory()[1] - held)
        moves += addresses() != first_addresses
    tracemalloc.stop()
    new = {name: count - before[name] for name, count in il.stats().items()}
    kernels = new["kernels_compiled"] + new["kernels_from_disk"]

    expected = decode_in_numpy(tokens)
    np.testing.assert_allclose(results, expected, rtol=1e-4, atol=1e-4, strict=True)

    print(f"Decoder: {STEPS} steps, with a key and a value cache of shape {key_cache.shape}")
    print(f"  result     matches NumPy; largest difference {np.abs(results - expected).max():.2g}")
    print(f"  compiled   {new['traces']} traces and {kernels} kernels after the first {FIRST_STEPS} steps")
    print(f"  address    the caches moved in {moves} steps")
    print(
        f"  allocated  at most {most_allocated} bytes in a step; a cache has {np.asarray(key_cache).nbytes}"
    )


if __name__ == "__main__":
    main()
