"""inloco's CSR matrices, as arguments of a jitted call."""

from typing import Any

import numpy as np

import inloco as il
from benchmarks.libraries import Forms, Task, placed
from inloco import sparse


def product(matrix: Any, x: Any) -> Any:
    return matrix @ x


def attention(pattern: Any, queries: Any, keys: Any, values: Any) -> Any:
    return sparse.softmax(sparse.sampled_matmul(pattern, queries, keys.transpose(0, 2, 1))) @ values


def forms(task: Task) -> Forms:
    members, *dense = task.arguments
    matrix = sparse.CSRMatrix.from_scipy(members[0] if len(members) == 1 else members)
    arguments, out = (matrix, *map(placed, dense)), placed(np.zeros_like(task.expected))
    function = il.jit({"product": product, "attention": attention}[task.work], **task.options)
    return {"with out=": lambda: function(*arguments, out=out)}
