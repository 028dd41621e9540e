"""Where the nodes of an FX graph came from, in the user's terms, and what a checked run forbids them."""

import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_leaves

from inloco._graph.origin import Checking, Origin
from inloco._torch.nodes import example_tensors, is_member, is_number, operator_name
from inloco._tracing.trace import user_frames

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SPELLINGS = {"truediv": "div", "floordiv": "floor_divide"}
_SPELLINGS |= {f"i{each}": _SPELLINGS.get(each, each) for each in ("add", "sub", "mul", "truediv", "pow")}
# The names under which `_compiler/faults.py` and `checks.py` know how to treat these.
_ALIASES = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "pow": "power",
    "_log_softmax": "log_softmax",
    "logsumexp": "logsumexp",
    **dict.fromkeys(("_softmax", "_safe_softmax", "_log_softmax_backward_data"), "softmax"),
    **dict.fromkeys(("_native_multi_head_attention", "_transformer_encoder_layer_fwd"), "softmax"),
    **{f"_scaled_dot_product_flash_attention_for_cpu{end}": "softmax" for end in ("", "_backward")},
}


@dataclass(frozen=True)
class Input:
    """What a graph's input is to the user."""

    role: Literal["input", "parameter", "buffer", "constant", "gradient"]
    name: str
    # Whether `name` is a path from the module whose `forward` was compiled.
    is_relative: bool = False


@dataclass(frozen=True, eq=False)
class Operator:
    """One ATen operator with all the steps of its decomposition, or the whole formula of its gradient."""

    name: str
    line: str
    module: str
    is_relative: bool
    is_gradient: bool
    nodes: Sequence[Any]
    origin: Origin


def inputs_of(module: Any) -> list[Input]:
    """The inputs of Dynamo's graph."""
    inputs = []
    for node in module.graph.find_nodes(op="placeholder"):
        code = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", node.name)
        is_parameter = isinstance(node.meta.get("example_value"), torch.nn.Parameter)
        role: Any = "parameter" if is_parameter else "buffer" if "._buffers[" in code else "input"
        inputs.append(Input(role, *_path(code)))
    return inputs


class Origins:
    """`inputs` are None for a backward graph, whose inputs the forward graph has checked."""

    def __init__(self, graph: Any, inputs: Sequence[Input] | None, checking: Checking | None) -> None:
        self._checking, self._caller = checking or Checking(), _caller()
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.inputs = {node: Input("constant", node.name) for node in graph.find_nodes(op="get_attr")}
        for node in graph.find_nodes(op="placeholder"):
            if given := _input(node, inputs):
                self.inputs[node] = given
        # The values that are no constants, even under `freeze`. Others may be folded into their readers.
        self._varying = set(graph.find_nodes(op="placeholder"))
        self._varying -= {node for node, given in self.inputs.items() if given.role == "buffer"}
        groups: dict[Hashable, list[Any]] = defaultdict(list)
        keys: dict[Any, Hashable] = {}
        for node in (each for each in graph.nodes if each.op == "call_function"):
            keys[node] = keys.get(node.args[0], node) if is_member(node) else _key(node)
            groups[keys[node]].append(node)
            if any(each in self._varying and not is_number(each) for each in node.all_input_nodes):
                self._varying.add(node)
        self.operators = {node: it for it in map(self._operator, groups.values()) for node in it.nodes}

    def forbidden(self, name: str, path: str) -> int:
        """The kinds for an operator or input of that name, which has that path among the modules."""
        exempt = self._checking.exempt
        is_exempt = name in exempt or any(f"{path}.".startswith(f"{each}.") for each in exempt)
        return 0 if is_exempt else self._checking.forbidden

    def _operator(self, nodes: Sequence[Any]) -> Operator:
        first, steps = nodes[0], [each for each in nodes if not is_member(each)]
        is_gradient, name = _is_gradient(first), _name(first)
        line = _line(first.meta.get("stack_trace") or "") or self._caller
        stack = first.meta.get("nn_module_stack") or first.meta.get("fwd_nn_module_stack")
        module, is_relative = _path([*stack.values()][-1][0]) if stack else ("", True)
        aliases = [_ALIASES.get(short_name(each)) for each in steps]
        operands = {each for node in nodes for each in node.all_input_nodes if _has_floats(each)} - {*nodes}
        literals = tree_leaves([(each.args, each.kwargs) for each in steps])
        has_inf = any(isinstance(each, float) and math.isinf(each) for each in literals)
        origin = Origin(
            _subject(first, name),
            place_of(line, module),
            first.name,
            aliases[0] if len(steps) == 1 else "softmax" if "softmax" in aliases else None,
            self.forbidden(name, module),
            owns_constants=operands <= self._varying and (is_gradient or not has_inf),
        )
        return Operator(name, line, module, is_relative, is_gradient, nodes, origin)


def place_of(line: str, module: str) -> str:
    return f"{line} in {module}" if module else line


def short_name(node: Any) -> str:
    """As "add"."""
    return operator_name(node).removeprefix("aten.").split(".")[0]


def _input(node: Any, inputs: Sequence[Input] | None) -> Input | None:
    description = node.meta.get("desc")
    if node.name.startswith("tangents"):
        return Input("gradient", f"result {getattr(getattr(description, 'output', None), 'idx', 0)}")
    if inputs is None:
        return None
    is_plain = type(description).__name__ == "PlainAOTInput"
    return inputs[description.idx] if is_plain else Input("input", node.name)


def _has_floats(node: Any) -> bool:
    return any(each.is_floating_point() for each in example_tensors(node))


def _is_gradient(node: Any) -> bool:
    return bool(node.meta.get("autograd_backward") or node.meta.get("fwd_source_fn_stack"))


def _key(node: Any) -> Any:
    """The same for all the nodes of one `Operator`."""
    meta = node.meta
    if meta.get("is_gradient_acc") or is_number(node) or "seq_nr" not in meta:
        return node
    if _is_gradient(node):
        return meta["seq_nr"], meta.get("stack_trace")
    # Each node has a copy of its own, which equals no other.
    original = str(meta.get("original_aten") or node.target)
    return node if original == str(node.target) else (meta["seq_nr"], original, called(node))


def called(node: Any) -> tuple[str, ...]:
    """Identifies the user's call that a forward node is a part of."""
    return tuple(each.name for each in node.meta.get("from_node", ()))


def _subject(node: Any, name: str) -> str:
    """What a message calls the operator."""
    if node.meta.get("is_gradient_acc"):
        return "a sum of gradients"
    if not _is_gradient(node):
        return name
    is_custom = any(label == "autograd.function" for label, _ in node.meta.get("source_fn_stack") or ())
    return "a custom backward" if is_custom else f"the gradient of {name}"


def called_name(node: Any) -> str:
    """That of the function or method that the user called."""
    stack = node.meta.get("source_fn_stack") or node.meta.get("fwd_source_fn_stack")
    if not stack:
        return short_name(node)
    label, target = stack[-1]
    name = target if isinstance(target, str) else getattr(target, "__name__", label)
    return re.sub(r"_\d+$", "", label) if isinstance(target, type) else name.split(".")[0]


def _name(node: Any) -> str:
    """The same for all spellings of a call."""
    name = called_name(node)
    return _SPELLINGS.get(name, name).strip("_")


@lru_cache(1024)
def _line(stack_trace: str) -> str | None:
    """The innermost outside PyTorch."""
    frames = re.findall(r'File "(.*)", line (\d+)', stack_trace)
    outside = [(path, number) for path, number in frames if not path.startswith(_TORCH)]
    return f"{os.path.basename(outside[-1][0])}:{outside[-1][1]}" if outside else None


def _caller() -> str:
    """The line that calls the compiled code, for a module that has none of the user's, as `Sequential`."""
    for frame in user_frames():
        package = str(frame.f_globals.get("__name__")).split(".")[0]
        if package != "torch" and package not in sys.stdlib_module_names:
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return "an unknown line"


@lru_cache(1024)
def _path(code: str) -> tuple[str, bool]:
    """From Dynamo's `L['self']._modules['norm']`, "norm" and that it is relative to the compiled module."""
    path = re.sub(r"^(?:L\['kwargs'\]|[LG])\['(\w+)'\]", r"\1", code)
    path = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", path).replace("._orig_mod", "")
    # Dynamo calls one of PyTorch's own modules `fn`.
    first, _, rest = path.partition(".")
    return (rest, True) if first in ("self", "fn") else (path, False)
