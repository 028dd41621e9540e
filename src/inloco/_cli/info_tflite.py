"""What `inloco info` tells of a TFLite model."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.filesize import decimal

from inloco._cli.summary import Rows, Summary
from inloco._cli.terminal import counted, spell_shape
from inloco._dispatch.descriptions import Quantization
from inloco._tflite import tensors
from inloco._tflite.file import Subgraph, TensorRecord, open_model
from inloco._tflite.loading import Selection


def summarise(path: Path, signature: str | None) -> Summary:
    """Operators and weights are those of the whole file; the rest is the signature's."""
    file = open_model(path)
    selection = Selection(file, signature=signature)
    operators = Counter(
        each.name + " (custom)" * each.is_custom for graph in file.subgraphs for each in graph.operators
    )
    return Summary(
        f"{path.name}: TFLite; {counted(len(file.subgraphs), 'subgraph')}; "
        f"{counted(operators.total(), 'node')}",
        _values(selection.inputs),
        _values(selection.outputs),
        operators,
        _weights(file.subgraphs),
        selection.missing(),
        [(name, ", ".join(each.inputs), ", ".join(each.outputs)) for name, each in file.signatures.items()],
    )


def _values(records: Mapping[str, TensorRecord]) -> Rows:
    rows = []
    for name, tensor in records.items():
        rows.append([name, tensor.type, spell_shape(tensors.declared_shape(tensor, name))])
        if quantization := tensors.quantization_of(tensor):
            rows[-1].append(_spell(quantization))
    return rows


def _spell(quantization: Quantization) -> str:
    def span(values: float | Sequence[float]) -> str:
        ends = (min(values), max(values)) if isinstance(values, Sequence) else (values,)
        return " to ".join(dict.fromkeys(f"{each:.8g}" for each in ends))

    along = "" if quantization.axis is None else f", along axis {quantization.axis}"
    return f"scale {span(quantization.scale)}, zero point {span(quantization.zero_point)}{along}"


def _weights(graphs: Sequence[Subgraph]) -> Rows:
    counts, elements, sizes = Counter[str](), Counter[str](), Counter[str]()
    for tensor in (each for graph in graphs for each in graph.tensors):
        if tensor.contents is not None:
            kind = tensor.type + ", sparse" * (tensor.sparsity is not None)
            if quantization := tensor.quantization:
                kind += ", quantised" + " per channel" * (quantization.axis is not None)
            counts[kind] += 1
            elements[kind] += math.prod(tensor.shape)
            sizes[kind] += tensor.contents.size
    return [
        (kind, count, f"{elements[kind]:,}", decimal(sizes[kind])) for kind, count in counts.most_common()
    ]
