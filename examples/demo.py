"""Times a photo pipeline and a small network beside NumPy, and catches a NaN in a checked run."""

import math
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import inloco as il

generator = np.random.default_rng(0)

MEAN = np.float32([123.675, 116.28, 103.53])
SCALE = 1 / np.float32([58.395, 57.12, 57.375])
PADDING = ((0, 0), (8, 8), (8, 8))

FEATURES, HIDDEN, CLASSES = 256, 512, 100
HIDDEN_WEIGHTS = generator.standard_normal((FEATURES, HIDDEN), np.float32) / math.sqrt(FEATURES)
HIDDEN_BIAS = generator.standard_normal(HIDDEN, np.float32)
CLASS_WEIGHTS = generator.standard_normal((HIDDEN, CLASSES), np.float32) / math.sqrt(HIDDEN)


@il.jit
def prepare(photo: Any) -> Any:
    planes = il.transpose((il.cast(photo, "float32") - MEAN) * SCALE, (2, 0, 1))
    return il.pad(planes, PADDING, mode="symmetric")


def prepare_in_numpy(photo: np.ndarray) -> np.ndarray:
    planes = np.transpose((photo.astype(np.float32) - MEAN) * SCALE, (2, 0, 1))
    return np.pad(planes, PADDING, mode="symmetric")


@il.jit
def classify(x: Any) -> Any:
    hidden = il.gelu(x @ HIDDEN_WEIGHTS + HIDDEN_BIAS, approximate="tanh")
    return il.softmax(il.layer_norm(hidden) @ CLASS_WEIGHTS)


def classify_in_numpy(x: np.ndarray) -> np.ndarray:
    x = x @ HIDDEN_WEIGHTS + HIDDEN_BIAS
    x = 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    x = x @ CLASS_WEIGHTS
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


def entropy(probabilities: Any) -> Any:
    """Wrong for a probability of 0, whose logarithm is -Inf."""
    logarithms = il.log(probabilities)
    terms = probabilities * logarithms
    return -il.sum(terms, axis=-1)


def milliseconds(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> float:
    # The other library's threads spin for a while after their work.
    time.sleep(0.2)
    return 1e3 * statistics.median(timeit.repeat(lambda: function(x), number=1, repeat=9))


def show(title: str, jitted: Any, reference: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> None:
    start = time.perf_counter()
    result = jitted(x)
    first_call = 1e3 * (time.perf_counter() - start)
    expected = reference(x)
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-6, strict=True)
    own, numpy = milliseconds(jitted, x), milliseconds(reference, x)

    print(title)
    print(f"  shapes      {x.dtype} {x.shape} -> {result.dtype} {result.shape}")
    print(f"  kernels     {jitted.compile(x).kernel_count}")
    print(f"  result      matches NumPy; largest difference {np.abs(result - expected).max():.2g}")
    print(f"  first call  {first_call:.0f} ms, to trace, compile or read the cache, and run")
    print(f"  inloco      {own:.2f} ms, {numpy / own:.1f}x NumPy's speed")
    print(f"  NumPy       {numpy:.2f} ms")


def show_checked_runs() -> None:
    probabilities = np.float32([[0.25, 0.25, 0.5], [0.5, 0.5, 0]])
    print("Checked runs: an entropy that meets a probability of 0")
    print(f"  unchecked             {il.jit(entropy)(probabilities)}")
    for mode in ("nan", True):
        try:
            il.jit(entropy, check_numerics=mode)(probabilities)
        except il.NumericsError as error:
            print(f"  check_numerics={mode!r:<6} NumericsError: {error}")


def main() -> None:
    photo = generator.integers(0, 256, (1080, 1920, 3), np.uint8)
    show("Photo pipeline: normalise, transpose, symmetric pad", prepare, prepare_in_numpy, photo)
    print()
    batch = generator.standard_normal((512, FEATURES), np.float32)
    show("Small network: matmul, bias, GELU, layer norm, matmul, softmax", classify, classify_in_numpy, batch)
    print()
    show_checked_runs()


if __name__ == "__main__":
    main()
