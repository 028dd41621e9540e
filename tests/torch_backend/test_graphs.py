"""Forward and backward graphs, and what passes in and out of them."""

import pytest
import torch
from torch.testing import assert_close


@pytest.mark.parametrize("dynamic", [False, True])
def test_forward_and_backward(dynamic, left_to_eager):
    def function(x, w, b):
        y = x.view(-1, 4) @ w.t() + b
        return (y * y).sum(0), y.detach().relu()

    operands = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 4), (5, 4), (5,))]
    results = torch.compile(function, backend="inloco", dynamic=dynamic)(*operands)
    expected = function(*operands)
    assert_close(results, expected)
    assert_close(*(torch.autograd.grad(each[0].sum(), operands) for each in (results, expected)))
    assert not left_to_eager()
