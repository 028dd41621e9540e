"""Branches and recurrent layers, merged with the loops and the sizes that depend on data."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from inloco._base import guards
from inloco._base.errors import ModelError
from inloco._models import control_flow, selecting
from inloco._models.arguments import Converter, is_true
from inloco._models.blocks import Block, Scope
from inloco._onnx.converters import loops
from inloco._operators import recurrent
from inloco._operators.definition import Operator
from inloco._tracing.tensor import Tensor


def _if(condition: Tensor, *, then_branch: Block, else_branch: Block, output_count: int, scope: Scope) -> Any:
    for branch in (then_branch, else_branch):
        if branch.inputs or len(branch.outputs) != output_count:
            raise ModelError(f"each branch must have no inputs and {output_count} outputs")
    if loops.draws(then_branch) or loops.draws(else_branch):
        return then_branch if is_true(condition) else else_branch
    return control_flow.branch(condition, then_branch, else_branch, scope)


def _recurrent(layer: Operator) -> Converter:
    def convert(
        *operands: Tensor | None, hidden_size: int | None = None, **attributes: Any
    ) -> Sequence[Tensor]:
        r = operands[2]
        if (
            r is not None
            and r.ndim == 3
            and hidden_size is not None
            and not guards.must_equal(r.sizes[2], hidden_size)
        ):
            raise ModelError(f"hidden_size is {hidden_size}, but R has shape {guards.spell(r.sizes)}")
        names = attributes.get("activations")
        # The default of RNN has an entry for each of two directions, however many there are.
        if (
            layer is recurrent.rnn
            and names
            and len(names) == 2
            and attributes["direction"] != "bidirectional"
        ):
            attributes["activations"] = names[:1]
        results: Sequence[Tensor] = layer(*operands, **attributes)
        return results

    # The attributes that it takes are the operator's own, and hidden_size.
    own, keyword = inspect.signature(layer), inspect.Parameter.KEYWORD_ONLY
    parameters = [*own.parameters.values(), inspect.Parameter("hidden_size", keyword)]
    vars(convert)["__signature__"] = own.replace(parameters=parameters)
    return convert


CONVERTERS: dict[str, Converter] = {
    "Compress": selecting.compress,
    "GRU": _recurrent(recurrent.gru),
    "If": _if,
    "LSTM": _recurrent(recurrent.lstm),
    "NonMaxSuppression": selecting.suppress,
    "NonZero": selecting.non_zero,
    "RNN": _recurrent(recurrent.rnn),
    "Unique": selecting.unique,
    **loops.CONVERTERS,
}
# Operators that run as their function bodies, which have loops.
EXPANDED = frozenset({"LinearAttention"})
