"""Oracles for the tests of `check`."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.helpers.onnx_models import reference


def error_of(result, expected):
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(result - expected) / (np.linalg.norm(expected) or np.sqrt(expected.size))


def exposed(model):
    """With every node's outputs as outputs of the graph."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    known = {each.name for each in copy.graph.output}
    names = [name for node in copy.graph.node for name in node.output if name and name not in known]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return copy


def evaluated(model, feeds):
    """Every tensor of the main graph, by ONNX's own evaluator, which rounds after each node."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds, intermediate=True)


def assert_describes(statistics, arrays, tolerance=0.0, name=""):
    values = np.concatenate([np.asarray(each, np.float64).ravel() for each in arrays])
    finite = values[np.isfinite(values)]
    counts = values.size, np.isnan(values).sum(), np.isinf(values).sum()
    assert (statistics.count, statistics.nan, statistics.inf) == counts, name
    extremes = statistics.minimum, statistics.maximum
    if finite.size:
        margin = tolerance * np.abs(finite).max()
        assert extremes == pytest.approx((finite.min(), finite.max()), rel=0, abs=margin), name
    else:
        assert extremes == (None, None), name
    if not tolerance:
        assert statistics.zeros == (values == 0).sum(), name
        assert statistics.smallest == min(np.abs(finite[finite != 0]), default=None), name


def by_tensor(result):
    return {each.tensor: each for each in (*result.inputs, *result.constants, *result.nodes)}


def faults(result):
    return [(each.trouble, each.name) for each in result.faults]


def assert_is_fix_of(source, path, feeds, tolerance=0.01, run=reference):
    """Gives the fixed model, once ONNX's checker and another runtime have accepted it."""
    onnx.checker.check_model(path, full_check=True)
    fixed = onnx.load(path)
    assert fixed.graph.input == source.graph.input and fixed.graph.output == source.graph.output
    results = run(fixed, feeds)
    for name, expected in reference(source, feeds).items():
        assert results[name].dtype == expected.dtype and np.isfinite(results[name]).all()
        assert error_of(results[name], expected) <= tolerance, name
    return fixed
