"""A TFLite model, node by node."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from inloco._base.errors import BoundsError, ModelError, ShapeError
from inloco._models.blocks import Block, Iteration
from inloco._models.outline import Branches, Entry, Outline
from inloco._models.programs import refuse
from inloco._tflite import tensors
from inloco._tflite.file import Source, open_model
from inloco._tflite.loading import Selection, completed, initial_values
from inloco._tflite.nodes import Node, convert
from inloco._tracing.options import Options
from inloco._tracing.traced import Static


class TFLiteOutline(Outline):
    is_resizable = True

    def settings(self, node: Node) -> Hashable:
        return Static(dict(node.options)).key, tuple(node.input_kinds), tuple(node.output_kinds)

    def flow(self, node: Node) -> Branches | Iteration:
        if node.operator == "IF":
            return Branches(node.options["then_branch"], node.options["else_branch"])
        return Iteration(node.options["body"], True, False, len(node.inputs), (), ())


def outline_of(source: Source, signature: str | None, options: Options) -> TFLiteOutline:
    """Its variables are constants here, so each run starts from their first values."""
    try:
        selection = Selection(open_model(source), None, signature)
        refuse(selection.file.title, selection.missing())
        firsts = selection.flattener.first_versions
        state = {
            firsts[name]: (name, values)
            for name, values in initial_values(selection, options).items()
            if name in firsts
        }
        block = selection.block
        block = completed(replace(block, weights=state), selection.flattener)
    except (BoundsError, ShapeError) as error:
        raise ModelError(str(error)) from None
    block = replace(block, weights={**block.weights, **state})
    return TFLiteOutline(
        selection.file.title,
        {name: tensors.description(tensor, name) for name, tensor in selection.inputs.items()},
        list(selection.outputs),
        block,
        convert,
        list(_entries(selection, block)),
        {name: values for name, (_, values) in block.weights.items()},
    )


def _entries(selection: Selection, block: Block) -> Iterator[Entry]:
    for name, key in zip(selection.inputs, block.inputs, strict=True):
        yield Entry("input", name, "input", name, "", [key])
    copies = selection.flattener.copies
    made = {key for keys in copies.values() for key in keys}
    for key, (name, _) in block.weights.items():
        if key not in made:
            yield Entry("constant", name, "initializer", name, "", [key])
    for number in sorted({number for number, _ in copies}):
        graph, scope = selection.file.subgraphs[number], f"subgraph {number}" * (number != selection.subgraph)
        for operator in graph.operators:
            names = [graph.tensors[index].name for index in operator.outputs]
            for index, name in zip(operator.outputs, names, strict=True):
                keys = copies[number, index]
                is_constant = keys[0] in block.weights and operator.name in ("DENSIFY", "DEQUANTIZE")
                yield Entry("constant" if is_constant else "node", names[0], operator.name, name, scope, keys)
