"""ONNX's own operator cases, through the backend.

Those whose operators and types we claim must pass; all others are refused.
"""

import re
import unittest
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests

import inloco as il
from inloco import onnx_backend
from inloco._base.guards import Guards
from inloco._onnx.converters import CONVERTERS, EXPANDED, experimental, microsoft
from inloco._tracing.trace import NeedsInputs
from inloco._tracing.traced import trace_function
from tests.helpers.onnx_cases import all_nodes, arrays, is_claimed, refusal

PASSING = 2153
# Making the cases takes seconds, so they are dealt into groups rather than collected one by one.
GROUPS = 16
# These record the rounding error of a float32 transform, 1.9e-7 in place of 0, and tolerate only 1e-7.
MISRECORDED = re.compile(r"test_dft_inverse(_opset19)?")
# No case that we pass has these. Other tests do.
WITHOUT_CASES = {
    "Bernoulli",
    "ConcatFromSequence",
    "MaxRoiPool",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "SequenceErase",
    "SimplifiedLayerNormalization",
    *experimental.CONVERTERS,
    *microsoft.CONVERTERS,
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def passing(cases):
    return [case for case in cases if is_claimed(case) and not MISRECORDED.fullmatch(case.name)]


@pytest.fixture(scope="module")
def taken(cases, is_thorough):
    """A quick run takes one case of each operator."""
    if is_thorough:
        return passing(cases)
    lone = (case for case in passing(cases) if len(case.model.graph.node) == 1)
    return list({case.model.graph.node[0].op_type: case for case in lone}.values())


def check(case):
    prepared = onnx_backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        results = prepared.run(arrays(inputs))
        assert_similar(list(results), arrays(outputs), case)


def assert_similar(result, expected, case):
    """ONNX's own comparison takes the tensors of a sequence for lists, and fails on one without axes."""
    if isinstance(expected, list):
        assert isinstance(result, list)
        for pair in zip(result, expected, strict=True):
            assert_similar(*pair, case)
        return
    BackendTest.assert_similar_outputs([expected], [result], case.rtol, case.atol)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("group", range(GROUPS))
def test_claimed_cases_pass(taken, group):
    failures = {}
    for case in taken[group::GROUPS]:
        try:
            check(case)
        except Exception as error:
            failures[case.name] = error
    assert not failures


class Traced(BaseException):
    """Ends a call that has its trace, before anything is compiled."""


def with_open_sizes(model):
    """Vectors stay fixed, as they may be lists of settings."""
    opened = onnx.ModelProto.FromString(model.SerializeToString())
    for each in opened.graph.input:
        sizes = each.type.tensor_type.shape.dim
        for axis, size in enumerate(sizes if len(sizes) > 1 else ()):
            size.dim_param = f"{each.name}_{axis}"
    return opened


def test_a_trace_leaves_no_arithmetic_to_python(cases, monkeypatch):
    """A closure could be neither stored nor exported, so what follows from sizes is in the graph."""
    forms = {
        (node.op_type, len(node.input), *(each.name for each in node.attribute)): case
        for case in passing(cases)
        for node in case.model.graph.node
        if len(case.model.graph.node) == 1 and node.op_type != "CausalConvWithState"
    }
    traces = {}

    def stop(*arguments):
        if any(isinstance(each, Guards) and each.invented for each in arguments):
            raise NeedsInputs
        traces[case.name] = trace_function(*arguments)
        raise Traced

    monkeypatch.setattr("inloco._dispatch.variants.trace_function", stop)
    for case in forms.values():
        with pytest.raises(Traced):
            il.load(with_open_sizes(case.model))(*arrays(case.data_sets[0][0]))
    assert len(traces) > 300
    assert [name for name, each in traces.items() if each.steps or each.scalars] == []


def test_other_cases_are_refused(cases):
    for case in cases:
        if not is_claimed(case):
            with pytest.raises(il.UnsupportedError, match=refusal(case)):
                check(case)


def test_misrecorded_cases_get_the_exact_answer(cases):
    for case in cases:
        if MISRECORDED.fullmatch(case.name):
            ((inputs, (recorded,)),) = case.data_sets
            exact = np.fft.ifft(inputs[0].astype("float64") @ [1, 1j], axis=1)
            expected = np.stack([exact.real, exact.imag], -1).astype("float32")
            assert not np.allclose(expected, recorded, case.rtol, case.atol)
            np.testing.assert_allclose(
                onnx_backend.run_model(case.model, inputs)[0], expected, case.rtol, case.atol
            )


def test_onnxs_own_runner_drives_the_backend(cases):
    with warnings.catch_warnings(action="ignore"):
        suite = BackendTest(onnx_backend, __name__).include(r"^test_top_k_smallest_").test_suite
    result = suite.run(unittest.TestResult())
    assert result.wasSuccessful()
    assert not [test for test, _ in result.skipped if test.id().endswith("test_top_k_smallest_cpu")]


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="older releases have fewer cases")
def test_the_claims_cover_most_cases_and_every_operator(cases):
    assert len(passing(cases)) >= PASSING
    met = {node.op_type for case in passing(cases) for node in all_nodes(case.model.graph)}
    assert met == {*CONVERTERS, *EXPANDED} - WITHOUT_CASES
