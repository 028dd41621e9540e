"""A graph as text, with a line for each node. The body of a loop is indented, and has its own names."""

from inloco._base.log import printable
from inloco._base.symbolic import Expression
from inloco._graph.nodes import Constant, Graph, Loop, Node, own_fields


def listing(graph: Graph) -> str:
    ordered = dict.fromkeys((*graph.inputs, *graph.nodes))
    names = {node: f"%{number}" for number, node in enumerate(ordered)}
    lines = []
    for node, name in names.items():
        arguments = ", ".join([*(names[each] for each in node.operands), *_attributes(node)])
        line = f"{name}: {node.dtype}{list(node.shape)} = {type(node).__name__}({arguments})"
        lines.append(f"{line}  # {node.origin}" if node.origin else line)
        if isinstance(node, Loop):
            lines += (f"    {each}" for each in listing(node.body).splitlines())
    lines.append(f"return {', '.join(names[each] for each in graph.outputs)}")
    return "\n".join(map(printable, lines))


def _attributes(node: Node) -> list[str]:
    if isinstance(node, Constant):
        return [] if node.shape else [str(node.values)]
    return [
        f"{name}={value!r}"
        for name, value in own_fields(node).items()
        if name != "shape" and isinstance(value, int | float | str | tuple | Expression)
    ]
