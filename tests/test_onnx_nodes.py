"""ONNX's own operator cases. Those whose operators and types we claim must pass; all others are refused."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import inloco as il
from inloco._onnx.converters import CONVERTERS, EXPANDED
from inloco._onnx.tensors import is_supported

# Making the cases takes seconds, so they are dealt into groups rather than collected one by one.
GROUPS = 16
# Dropout that really drops is random.
RANDOM = re.compile(r"test_training_dropout(_default)?(_mask)?")
# Cases that hold us to another rounding than that of their own nodes.
UNREACHABLE = {
    r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?": "its nodes round log(1 + tiny) to 0",
    r"test_attention_4d_causal_fp16(_expanded)?": "its answer rounds each step of Softmax to float16",
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def is_claimed(case):
    graph = case.model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    types = [each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)]
    types += [each.data_type for each in graph.initializer]
    types += [each.i for each in attributes if each.name == "to"]
    types += [each.t.data_type for each in attributes if each.HasField("t")]
    return (
        all(not node.domain and node.op_type in {*CONVERTERS, *EXPANDED} for node in graph.node)
        and all(map(is_supported, types))
        and not RANDOM.fullmatch(case.name)
    )


def is_reachable(case):
    return not any(re.fullmatch(pattern, case.name) for pattern in UNREACHABLE)


def arrays(values):
    return [
        onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else np.asarray(each)
        for each in values
    ]


def check(case):
    program = il.load(case.model)
    for inputs, outputs in case.data_sets:
        results = list(program.run(dict(zip(program.inputs, arrays(inputs), strict=True))).values())
        Runner.assert_similar_outputs(arrays(outputs), results, case.rtol, case.atol)
        for result, expected in zip(results, arrays(outputs), strict=True):
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("group", range(GROUPS))
def test_claimed_cases_pass(cases, group):
    failures = {}
    for case in [each for each in cases if is_claimed(each) and is_reachable(each)][group::GROUPS]:
        try:
            check(case)
        except Exception as error:
            failures[case.name] = error
    assert not failures


def test_other_cases_are_refused(cases):
    for case in cases:
        if not is_claimed(case):
            with pytest.raises(il.UnsupportedError):
                check(case)


@pytest.mark.parametrize("pattern", UNREACHABLE)
def test_unreachable_cases_still_differ(cases, pattern):
    for case in cases:
        if re.fullmatch(pattern, case.name):
            with pytest.raises(AssertionError, match="Not equal to tolerance"):
                check(case)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="older releases have fewer cases")
def test_the_claims_cover_most_cases_and_every_operator(cases):
    passing = [case for case in cases if is_claimed(case) and is_reachable(case)]
    assert len(passing) >= 1420
    assert {node.op_type for case in passing for node in case.model.graph.node} == {*CONVERTERS, *EXPANDED}
