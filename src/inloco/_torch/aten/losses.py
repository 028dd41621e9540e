"""The negative log-likelihood, which ends a cross-entropy. Decompositions serve the other losses."""

from collections.abc import Callable
from typing import Any

from inloco._operators.formulas import iota
from inloco._operators.indexing import as_positions, from_start, take, take_along_axis
from inloco._operators.logic import where
from inloco._operators.reductions import reduce
from inloco._operators.validation import check_shape
from inloco._operators.views import expand_dims, squeeze
from inloco._torch.aten.promotion import on_floats
from inloco._tracing.operands import as_tensor, widened
from inloco._tracing.tensor import Tensor

_NONE, _MEAN = 0, 1


def _targets(x: Tensor, target: Tensor, weight: Tensor | None, ignored: Any) -> tuple[Tensor, Tensor, Tensor]:
    """In the rank of `x`: whether each target counts, its class, and its weight."""
    if x.ndim > 1:
        check_shape("the target", target, (x.sizes[0], *x.sizes[2:]))
    target = as_positions(expand_dims(target, 1) if x.ndim > 1 else target.reshaped([1]))
    counts = target != ignored
    classes = where(counts, from_start(target), 0)
    return counts, classes, as_tensor(1 if weight is None else take(weight, classes), widened(x).dtype)


def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Any) -> list[Tensor]:
    counts, classes, weights = _targets(x, target, weight, ignored)
    losses = where(counts, -widened(take_along_axis(x, classes, min(x.ndim - 1, 1))) * weights, 0)
    if reduction == _NONE and x.ndim > 1:
        return [squeeze(losses, 1), as_tensor(0, x.dtype)]
    loss, total = (reduce("add", each, None, keepdims=False) for each in (losses, where(counts, weights, 0)))
    return [loss / total if reduction == _MEAN else loss, total]


def nll_loss_backward(
    incoming: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: Any,
    total: Tensor,
) -> Tensor:
    """A comparison in place of a scatter, so that it fuses with the gradient of the softmax."""
    counts, classes, weights = _targets(x, target, weight, ignored)
    incoming = widened(expand_dims(incoming, 1) if reduction == _NONE and x.ndim > 1 else incoming)
    if reduction == _MEAN:
        incoming = incoming / where(counts, widened(total), 1)
    is_target = iota(x.sizes, min(x.ndim - 1, 1)) == where(counts, classes, -1)
    return where(is_target, -incoming * weights, 0)


CONVERTERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), on_floats(nll_loss)),
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward"), nll_loss_backward),
}
