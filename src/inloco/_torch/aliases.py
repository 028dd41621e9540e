"""Results that are views of a mutated input."""

from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType

from inloco._torch.nodes import is_view, is_write_back, root


def view_inputs(graph: Any) -> None:
    """Makes them views of the input itself, where AOTAutograd has them show its functional last version.

    That version then needs no memory. And for symbolic sizes AOTAutograd applies our result's strides and
    offset to the input, which is right only if they are the input's.
    """
    facts: Any = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    inputs = {node.args[1]: node.args[0] for node in graph.nodes if is_write_back(node)}
    (output,) = graph.find_nodes(op="output")
    results = list(output.args[0])

    def replayed(node: Any) -> Any:
        if not is_view(node):
            return inputs[node]
        twin = graph.call_function(node.target, (replayed(node.args[0]), *node.args[1:]), node.kwargs)
        twin.meta = dict(node.meta)
        return twin

    for number, role in enumerate(output.meta.get("desc", ()) if facts and inputs else ()):
        kind = facts.output_info[role.idx].output_type if isinstance(role, PlainAOTOutput) else None
        if kind in (OutputType.alias_of_input, OutputType.is_input) and root(results[number]) in inputs:
            with graph.inserting_before(output):
                results[number] = replayed(results[number])
    output.args = (tuple(results),)
