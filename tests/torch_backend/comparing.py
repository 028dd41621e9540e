"""Comparisons of compiled functions with eager PyTorch."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="inloco", dynamic=dynamic, options=options)


def assert_alike(results, expected):
    """In values, and in the strides that matter."""
    assert_close(results, expected)
    for ours, theirs in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        if isinstance(ours, torch.Tensor) and ours.numel():
            moving = [axis for axis, size in enumerate(ours.shape) if size > 1]
            assert [ours.stride(axis) for axis in moving] == [theirs.stride(axis) for axis in moving]


def shares_memory(one, other):
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def traces(caplog):
    """How many parts the log has said were traced."""
    return sum(each.startswith("traced the") for each in caplog.messages)
