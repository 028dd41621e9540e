"""Sparse matrices in compressed rows, single or batched, and the operations on them."""

from inloco._sparse.cholesky import cholesky
from inloco._sparse.matrix import CSRMatrix
from inloco._sparse.operations import add, matmul, multiply, sampled_matmul, softmax, transpose
from inloco._sparse.ordering import ordering_amd

__all__ = [
    "CSRMatrix",
    "add",
    "cholesky",
    "matmul",
    "multiply",
    "ordering_amd",
    "sampled_matmul",
    "softmax",
    "transpose",
]
