"""Pickles that a release has written. They are never made again: a new format adds cases of its own."""

import base64
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.helpers.draws import sequence

LINES = (Path(__file__).parent / "cases" / "pickles.jsonl").read_text().splitlines()
STORED = {case["kind"]: base64.b64decode(case["pickle"]) for case in map(json.loads, LINES)}
X = np.float32([[1, -2, 3], [4, 5, -6]])
GAIN = np.float32([1, 2, 3])


def copies(kind):
    """Two from the stored pickle, and one that has been through today's format too."""
    first, second = pickle.loads(STORED[kind]), pickle.loads(STORED[kind])
    return first, second, pickle.loads(pickle.dumps(first))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("jit", X * GAIN),
        ("compile", X * GAIN),
        ("ONNX", X * GAIN),
        ("DirectML operator", X * 2 + 1),
        ("DirectML graph", X + X[::-1]),
    ],
)
def test_functions_and_programs(kind, expected):
    for copy in copies(kind):
        assert_array_equal(copy(X), expected, strict=True)


def test_values():
    for variable, matrix in zip(copies("Variable"), copies("CSRMatrix"), strict=True):
        variable += 1
        assert_array_equal(variable, X + 1, strict=True)
        assert_array_equal(matrix.to_dense(), X, strict=True)


def test_each_copy_of_a_tflite_model_goes_on_from_its_stored_total():
    for copy in copies("TFLite"):
        copy(X[0])
        assert_array_equal(copy.variables["total"], 2 * GAIN + X[0])


def test_each_copy_of_a_seeded_model_starts_a_sequence_of_its_own():
    for copy in copies("seeded ONNX"):
        assert_array_equal([copy(X[0]), copy(X[0])], sequence(2, 3))
