"""Whether a model's results are right, judged by ONNX Runtime's or LiteRT's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.libraries import Feeds

# Of each output's range.
TOLERANCE = 1e-4
# How much further from the float model than ONNX Runtime's a quantised result may be.
QUANTISED_MARGIN = 1.25


@dataclass(frozen=True)
class Reference:
    path: str
    feeds: Feeds
    expected: Feeds
    # For a quantised model, the results of the float model.
    unquantised: Feeds | None = None

    def check(self, results: Feeds) -> None:
        assert list(results) == list(self.expected), f"the outputs are {list(results)}"
        for name, expected in self.expected.items():
            result = results[name]
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype), (
                f"{name} is {result.dtype} {result.shape}, and not {expected.dtype} {expected.shape}"
            )
            if self.unquantised is not None:
                own, peer = (np.linalg.norm(each - self.unquantised[name]) for each in (result, expected))
                assert own <= QUANTISED_MARGIN * peer, (
                    f"{name} is {own / peer:.2f} times as far from the float model as ONNX Runtime's"
                )
            elif not (share := _distance(result, expected) / _range(expected)) <= TOLERANCE:
                exact = self._exact[name]
                assert _distance(result, exact) <= _distance(expected, exact), (
                    f"{name} is {share:.1e} of its range from the peer's, and further from a float64 run"
                )

    @cached_property
    def _exact(self) -> Feeds:
        if not self.path.endswith(".tflite"):
            return in_float64(self.path, self.feeds)
        from benchmarks.published import tflite_float64

        results = tflite_float64.in_float64(Path(self.path).read_bytes(), *self.feeds.values())
        return dict(zip(self.expected, results, strict=True))


def reference(run: Callable[[str, Feeds], Feeds], path: str, feeds: Feeds, original: str | None) -> Reference:
    """`run` is the peer, and `original` the float model of a quantised one."""
    return Reference(path, feeds, run(path, feeds), None if original is None else run(original, feeds))


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.abs(one.astype(np.float64) - other).max())


def _range(values: np.ndarray) -> float:
    """A single value has no range, so its size stands in."""
    return float(np.ptp(values) or np.abs(values).max()) or np.finfo(np.float32).tiny


def in_float64(path: str, feeds: Feeds) -> Feeds:
    """By ONNX's reference evaluator, which is slow."""
    import onnx
    from onnx import TensorProto, numpy_helper
    from onnx.reference import ReferenceEvaluator

    def widened(array: np.ndarray) -> np.ndarray:
        return array.astype(np.float64) if array.dtype == np.float32 else array

    model = onnx.load(path)
    for graph in _graphs(model.graph):
        attributes = [each for node in graph.node for each in node.attribute]
        for tensor in (*graph.initializer, *(each.t for each in attributes if each.HasField("t"))):
            tensor.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(tensor)), tensor.name))
        for each in attributes:
            if each.name in ("to", "dtype") and each.i == TensorProto.FLOAT:
                each.i = TensorProto.DOUBLE
    # Before opset 14, the evaluator takes a normalisation that has a momentum to be in training.
    evaluator = ReferenceEvaluator(model, new_ops=[_inference_normalisation()])
    results = evaluator.run(None, {name: widened(array) for name, array in feeds.items()})
    return dict(zip(evaluator.output_names, results, strict=True))


def _inference_normalisation() -> type:
    from onnx.reference.op_run import OpRun

    class BatchNormalization(OpRun):
        def _run(self, x: np.ndarray, *statistics: np.ndarray, epsilon: float, **_: Any) -> tuple[np.ndarray]:
            scale, bias, mean, variance = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in statistics)
            return ((x - mean) / np.sqrt(variance + epsilon) * scale + bias,)

    return BatchNormalization


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for each in node.attribute:
            if each.HasField("g"):
                yield from _graphs(each.g)
