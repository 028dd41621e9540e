"""Words the errors of a checked run, and looks for NaN and Inf in PyTorch's tensors."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from inloco._base.errors import NumericsError, UnsupportedError
from inloco._graph.origin import INF, NAN
from inloco._torch.nodes import example
from inloco._torch.origins import Input, Operator, called, place_of
from inloco._torch.sizes import evaluate
from inloco._torch.tensors import in_memory
from inloco._tracing.trace import user_frames


class Failure(Exception):
    """Carries an error to the end of its graph. Of several, the one with the lowest `position` counts."""

    def __init__(self, error: NumericsError, position: int) -> None:
        self.error, self.position = error, position


def floats_of(value: Any) -> Any:
    """A tensor's stored elements in a type that can be tested; None if it can hold no NaN."""
    if not isinstance(value, torch.Tensor) or not (value.is_floating_point() or value.is_complex()):
        return None
    if value.is_meta or value.is_mkldnn or (value.is_nested and value.layout == torch.strided):
        return None
    value = value.detach()
    if value.layout != torch.strided:
        value = value._values() if value.is_sparse else value.values()
    return in_memory(value.float() if value.element_size() == 1 else value)


def kinds_of(value: Any) -> int:
    if isinstance(value, float | complex):
        value = torch.from_numpy(np.array(value))
    # A sum is far faster than `isfinite`.
    if (floats := floats_of(value)) is None or floats.sum().isfinite():
        return 0
    return NAN * bool(floats.isnan().any()) | INF * bool(floats.isinf().any())


def first_bad(tensor: Any, kinds: int) -> tuple[tuple[int, ...], str]:
    """The index and the spelling of the first element of those kinds."""
    floats = floats_of(tensor)
    is_bad = (floats.isnan() & bool(kinds & NAN)) | (floats.isinf() & bool(kinds & INF))
    index = tuple(map(int, np.unravel_index(int(is_bad.flatten().byte().argmax()), floats.shape)))
    value = floats[index]
    return index, "NaN" if value.isnan() else "-Inf" if value.real < 0 else "+Inf"


def held(given: Input, index: tuple[int, ...], spelling: str) -> Failure:
    is_gradient = given.role == "gradient"
    name = _from_top(given.name) if given.is_relative else given.name
    subject = f"the incoming gradient of {name}" if is_gradient else f"{given.role} {name!r}"
    error = NumericsError(
        f"{subject} holds {spelling} at index {index}", given.role, name, index, spelling[-3:].lower()
    )
    error.is_gradient = is_gradient
    return Failure(error, -1)


def made(operator: Operator, index: tuple[int, ...], spelling: str, operands: Any) -> NumericsError:
    """`operands` are NumPy's scalars or Python's numbers."""
    is_relative = operator.is_relative and not operator.is_gradient
    module = _from_top(operator.module) if is_relative else operator.module
    text = f"{operator.origin.operator} at {place_of(operator.line, module)} made {spelling} at index {index}"
    text += f" from {', '.join(format(each, '.8g') for each in operands)}" if operands else ""
    error = NumericsError(text, operator.name, operator.line, index, spelling[-3:].lower(), tuple(operands))
    error.module, error.is_gradient = module, operator.is_gradient
    return error


def as_returned(operator: Operator, index: tuple[int, ...], numbers: Mapping[Any, Any]) -> tuple[int, ...]:
    """The index into what the user's call gives. `linear` multiplies matrices, and reshapes that."""
    node = last = operator.nodes[-1]
    # The graph's output may read it too, to save it for the backward pass.
    while len(users := [each for each in last.users if each.op != "output"]) == 1:
        if not _reshapes(users[0]) or called(users[0]) != called(node):
            break
        last = users[0]
    if last is not node and not operator.is_gradient:
        # The index may be that of a row's sum, or a size may be unknown to this part.
        with suppress(ValueError, KeyError, UnsupportedError):
            old, new = ([evaluate(size, numbers) for size in example(each).shape] for each in (node, last))
            return tuple(map(int, np.unravel_index(np.ravel_multi_index(index, old), new)))
    return index


def _reshapes(node: Any) -> bool:
    aten = torch.ops.aten
    return node.target is aten._unsafe_view.default or node.target is aten.view.default


def _from_top(path: str) -> str:
    """After a graph break Dynamo compiles a submodule by itself, and knows only the paths from there."""
    frames = (each for each in user_frames() if each.f_code is torch.nn.Module._call_impl.__code__)
    if not (running := [each.f_locals["self"] for each in frames]):
        return path
    prefix = next((name for name, each in running[-1].named_modules() if each is running[0]), "")
    return ".".join(each for each in f"{prefix}.{path}".split(".") if each not in ("", "_orig_mod"))
