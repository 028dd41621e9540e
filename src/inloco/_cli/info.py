"""`inloco info`, which reads no weights and compiles nothing."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from onnx import AttributeProto, TensorProto, ValueInfoProto
from rich.filesize import decimal

from inloco._cli.terminal import print_table, printable, spell_shape
from inloco._onnx import tensors
from inloco._onnx.files import open_model, text
from inloco._onnx.model import Selection
from inloco._onnx.structure import operator_name, with_nested


def describe_model(path: Path) -> None:
    selection = Selection(open_model(path))
    proto, missing = selection.file.proto, selection.missing()
    nodes = list(with_nested(selection.nodes))
    opsets = ", ".join(f"{text(each.domain)} {each.version}".lstrip() for each in proto.opset_import)
    print(printable(f"{path.name}: opset {opsets}; {len(nodes):,} nodes"))
    constants = [each.t for node in nodes for each in node.attribute if each.type == AttributeProto.TENSOR]
    sections: list[tuple[list[str], Sequence[Sequence[object]]]] = [
        (["input", "type", "shape"], _values(selection.inputs.values())),
        (["output", "type", "shape"], _values(proto.graph.output)),
        (["operator", "count"], Counter(map(operator_name, nodes)).most_common()),
        (["weights", "tensors", "elements", "size"], _weights([*selection.weights.values(), *constants])),
        (["unsupported", "first needed by"], sorted(missing.items())),
    ]
    for headings, rows in sections:
        if rows:
            print()
            print_table(headings, rows)
    if not missing:
        print("\nEvery operator and type is supported.")


def _values(values: Iterable[ValueInfoProto]) -> list[tuple[object, ...]]:
    return [
        (
            text(each.name),
            tensors.declared_type(each) or "any type",
            spell_shape(tensors.declared_shape(each)),
        )
        for each in values
    ]


def _weights(weights: list[TensorProto]) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    for code, count in Counter(each.data_type for each in weights).most_common():
        elements = sum(math.prod(each.dims) for each in weights if each.data_type == code)
        size = decimal(elements * tensors.element_type(code).itemsize) if tensors.is_supported(code) else ""
        rows.append((tensors.type_name(code), count, f"{elements:,}", size))
    return rows
