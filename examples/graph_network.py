"""Runs a two-layer graph convolution network over a batch of graphs, beside SciPy.

Each graph has its own number of edges. The whole batch is one CSRMatrix, and one jitted call.
"""

import math
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

import inloco as il
from inloco.sparse import CSRMatrix

GRAPHS, NODES, FEATURES, HIDDEN, CLASSES = 64, 512, 32, 64, 16

generator = np.random.default_rng(0)
HIDDEN_WEIGHTS = generator.standard_normal((FEATURES, HIDDEN), np.float32) / math.sqrt(FEATURES)
HIDDEN_BIAS = generator.standard_normal(HIDDEN, np.float32)
CLASS_WEIGHTS = generator.standard_normal((HIDDEN, CLASSES), np.float32) / math.sqrt(HIDDEN)
CLASS_BIAS = generator.standard_normal(CLASSES, np.float32)


@il.jit
def classify(adjacency: Any, features: Any) -> Any:
    """A score for each class at each node."""
    hidden = il.relu(adjacency @ (features @ HIDDEN_WEIGHTS) + HIDDEN_BIAS)
    return adjacency @ (hidden @ CLASS_WEIGHTS) + CLASS_BIAS


def classify_in_scipy(graphs: list[scipy.sparse.csr_array], features: np.ndarray) -> np.ndarray:
    """SciPy has no batches, so it takes one graph at a time."""
    scores = []
    for adjacency, x in zip(graphs, features, strict=True):
        hidden = np.maximum(adjacency @ (x @ HIDDEN_WEIGHTS) + HIDDEN_BIAS, 0)
        scores.append(adjacency @ (hidden @ CLASS_WEIGHTS) + CLASS_BIAS)
    return np.stack(scores)


def random_graph() -> scipy.sparse.csr_array:
    """Undirected, with a loop at each node, and each edge divided by the roots of its ends' degrees."""
    ends = generator.integers(NODES, size=(2, generator.integers(NODES, 16 * NODES)))
    edges = scipy.sparse.coo_array((np.ones(ends.shape[1], bool), ends), (NODES, NODES))
    adjacency = (edges + edges.T + scipy.sparse.eye_array(NODES, dtype=bool)).astype(np.float32)
    scale = scipy.sparse.diags_array(adjacency.sum(axis=1) ** -0.5)
    return (scale @ adjacency @ scale).tocsr()


def milliseconds(function: Callable[[], Any]) -> float:
    # The other library's threads spin for a while after their work.
    time.sleep(0.2)
    return 1e3 * statistics.median(timeit.repeat(function, number=1, repeat=9))


def main() -> None:
    graphs = [random_graph() for _ in range(GRAPHS)]
    features = generator.standard_normal((GRAPHS, NODES, FEATURES), np.float32)
    adjacency = CSRMatrix.from_scipy(graphs)

    scores, expected = classify(adjacency, features), classify_in_scipy(graphs, features)
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-5, strict=True)
    own = milliseconds(lambda: classify(adjacency, features))
    peer = milliseconds(lambda: classify_in_scipy(graphs, features))

    before = il.stats()
    classify(CSRMatrix.from_scipy([random_graph() for _ in range(GRAPHS)]), features)
    new = {name: count - before[name] for name, count in il.stats().items()}
    kernels = new["kernels_compiled"] + new["kernels_from_disk"]

    print(f"Graph network: two layers over {GRAPHS} graphs of {NODES} nodes")
    print(f"  entries       {adjacency.nnz.min()} to {adjacency.nnz.max()} in a graph")
    print(f"  result        matches SciPy; largest difference {np.abs(scores - expected).max():.2g}")
    print(f"  inloco        {own:.2f} ms, {peer / own:.1f}x SciPy's speed")
    print(f"  SciPy         {peer:.2f} ms")
    print(f"  other graphs  {new['traces']} traces and {kernels} kernels compiled")


if __name__ == "__main__":
    main()
