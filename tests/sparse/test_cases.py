"""CSR cases recorded from TensorFlow, and faults known from other libraries."""

import json
from pathlib import Path

import numpy as np
import pytest

import inloco as il
from inloco import sparse
from inloco.sparse import CSRMatrix

CASES = [
    json.loads(line) for line in (Path(__file__).parents[1] / "cases/csr.jsonl").read_text().splitlines()
]
ERRORS = {
    "index_out_of_range": il.BoundsError,
    "bad_rank": il.ShapeError,
    "shape_mismatch": il.ShapeError,
    "bad_multiplier_shape": il.ShapeError,
    "inner_dim_mismatch": il.ShapeError,
    "batch_mismatch": il.ShapeError,
    "transpose_and_adjoint": il.ArgumentError,
    "not_square": il.ShapeError,
    "bad_permutation_shape": il.ShapeError,
    "not_positive_definite": il.ArgumentError,
}


def tensor(record):
    data = [complex(*map(float, item)) if isinstance(item, list) else float(item) for item in record["data"]]
    return np.array(data).astype(record["dtype"]).reshape(record["shape"])


def operands(case):
    attributes = {
        name: tensor(value) if isinstance(value, dict) else value for name, value in case["attrs"].items()
    }
    return tensor(case["a"]), tensor(case["b"]) if "b" in case else None, attributes


def run(case):
    a, b, attributes = operands(case)
    a = CSRMatrix.from_dense(a)
    match case["op"]:
        case "components":
            return a.components(**attributes)
        case "nnz":
            return a.nnz
        case "softmax":
            return sparse.softmax(a).to_dense()
        case "add":
            return sparse.add(a, CSRMatrix.from_dense(b), **attributes).to_dense()
        case "mul":
            return sparse.multiply(a, b).to_dense()
        case "matmul":
            return sparse.matmul(a, b, **attributes)
        case "sparse_matmul":
            return sparse.matmul(a, CSRMatrix.from_dense(b), **attributes).to_dense()
        case "transpose":
            return sparse.transpose(a, **attributes).to_dense()
        case "cholesky":
            return sparse.cholesky(a, **attributes).to_dense()


def broadcast_result(case):
    """NumPy's answer to a case that TensorFlow refuses only because it does not broadcast, else None."""
    a, b, attributes = operands(case)
    if case["op"] == "add" and a.shape[-2:] == b.shape[-2:]:
        return attributes["alpha"] * a + attributes["beta"] * b
    if case["error"] == "rank_mismatch" or (case["error"] == "batch_mismatch" and 1 in (len(a), len(b))):
        assert not any(attributes.values())
        return a @ b
    if case["error"] == "bad_permutation_shape" and attributes["permutation"].shape == a.shape[-1:]:
        order = attributes["permutation"]
        hermitian = np.tril(a) + np.tril(a, -1).conj().mT
        return np.linalg.cholesky(hermitian[:, order][:, :, order])
    return None


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['id']}-{case['op']}")
@pytest.mark.sweep
def test_recorded_case(case):
    if case["op"] == "components" and "expect" in case:
        for result, name in zip(run(case), ("row_ptrs", "col_inds", "values"), strict=True):
            np.testing.assert_array_equal(result, tensor(case["expect"][name]), strict=True)
        return
    expected = tensor(case["expect"]) if "expect" in case else broadcast_result(case)
    if expected is None:
        with pytest.raises(ERRORS[case["error"]], match=r" at test_cases\.py:\d+"):
            run(case)
    elif case["op"] in ("softmax", "cholesky"):
        tolerance = 1e-5 if np.finfo(expected.dtype).bits == 32 else 1e-12
        np.testing.assert_allclose(run(case), expected, rtol=0, atol=tolerance, strict=True)
    else:
        result = run(case)
        np.testing.assert_array_equal(
            np.int32(result) if type(result) is int else result, expected, strict=True
        )


def test_members_may_have_different_counts():
    a = CSRMatrix.from_dense(np.float32([[[1, 0], [2, 3]], [[0, 0], [0, 0]], [[0, 4], [0, 0]]]))
    assert np.cumsum([0, *a.nnz]).tolist() == [0, 3, 3, 4]
    assert (a @ np.float32([[1], [10]]))[..., 0].tolist() == [[1, 32], [0, 0], [40, 0]]


def test_one_matrix_broadcasts_over_a_dense_batch():
    a = CSRMatrix.from_dense(np.float32([[0, 2], [1, 0]]))
    assert (a @ np.float32([[[1], [2]], [[3], [4]]])).tolist() == [[[4], [1]], [[8], [3]]]


def test_flat_positions_past_32_bits():
    a = CSRMatrix.from_coo(np.int32([[69999, 69999]]), np.float32([3]), (70000, 70000))
    for result, value in ((a, 3), (sparse.transpose(a), 3), (a @ a, 9), (sparse.add(a, a, 1, 1), 6)):
        indices, values, _ = result.to_coo()
        assert (indices.tolist(), values.tolist()) == ([[69999, 69999]], [value])
    product = a @ np.ones((70000, 1), np.float32)
    assert product[-1, 0] == product.sum() == 3


def test_a_column_out_of_range_is_refused_on_construction():
    with pytest.raises(il.BoundsError, match=r"column index 3 in row 0 is not in \[0, 3\)"):
        CSRMatrix.from_components([0, 1], [3], [1.0], (1, 3))
