"""PyTorch's CSR tensors. It refuses a batch with unequal counts, so a batch is one block-diagonal matrix."""

import warnings
from collections.abc import Sequence

import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from benchmarks.libraries import Forms, Task
from benchmarks.libraries.scipy import joined, stacked

torch.set_grad_enabled(False)
warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def place(members: Sequence[csr_array]) -> Tensor:
    """With int32 indices, in memory that PyTorch allocated."""
    matrix = joined(members)
    parts = map(torch.tensor, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=True)


def product_forms(matrix: Tensor, x: Tensor, out: Tensor) -> Forms:
    if x.ndim == 1:
        return {
            "mv": lambda: torch.mv(matrix, x, out=out),
            "addmv": lambda: torch.addmv(out, matrix, x, beta=0, out=out),
        }
    pointers, columns, values = matrix.crow_indices(), matrix.col_indices(), matrix.values()
    return {
        "mm": lambda: torch.mm(matrix, x, out=out),
        "addmm": lambda: torch.addmm(out, matrix, x, beta=0, out=out),
        # These two compute the same product with other kernels, and have no `out=`.
        "reduce": lambda: torch.sparse.mm(matrix, x, "sum"),
        "embedding_bag": lambda: functional.embedding_bag(
            columns, x, pointers, mode="sum", per_sample_weights=values, include_last_offset=True
        ),
    }


def attention_forms(pattern: Tensor, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> Forms:
    scores = pattern.clone()
    weights, pointers = scores.values(), scores.crow_indices()
    rows = torch.repeat_interleave(pointers.diff())

    def of_its_row(reduction: str) -> Tensor:
        return torch.segment_reduce(weights, reduction, offsets=pointers, unsafe=True).index_select(0, rows)

    def score() -> None:
        torch.sparse.sampled_addmm(pattern, queries, keys.T, beta=0, out=scores)
        # `torch.sparse.softmax` takes only COO tensors.
        weights.sub_(of_its_row("max")).exp_()
        weights.div_(of_its_row("sum"))

    products = product_forms(scores, values, out)
    return {name: lambda product=product: score() or product() for name, product in products.items()}


def forms(task: Task) -> Forms:
    members, *dense = task.arguments
    tensors = [torch.tensor(stacked(each)) for each in dense]
    out = torch.zeros(stacked(task.expected).shape)
    if task.work == "attention":
        flat_forms = attention_forms(place(members * len(dense[0])), *tensors, out)
    else:
        flat_forms = product_forms(place(members), *tensors, out)
    return {name: lambda form=form: form().view(task.expected.shape) for name, form in flat_forms.items()}
