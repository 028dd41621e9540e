"""A decoder's file as one step of generation.

The step takes all the tokens, two arrays that are as long as the past and as the new tokens, and the cache's
buffers. It writes the new keys and values into those, and gives the logits of the last token.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT32, INT64
from inloco._base.errors import ModelError, ShapeError, UnsupportedError
from inloco._base.symbolic import Integer
from inloco._dispatch.descriptions import TensorDesc
from inloco._dispatch.interface import Interface
from inloco._dispatch.model_files import HashedFile
from inloco._dispatch.models import Model
from inloco._generation.config import Wiring
from inloco._generation.decoder import CAPACITY, PAST, SIZES, THRESHOLDS, Feeding
from inloco._generation.rewrites import Buffer, at_last_position, grown_in_place
from inloco._graph import build, nodes
from inloco._models.blocks import Block, Scope, only_tensors
from inloco._models.ends import Ends
from inloco._models.programs import with_exemptions
from inloco._models.walk import trace_whole
from inloco._onnx import model as onnx_model
from inloco._onnx.appending import single_integers
from inloco._onnx.conversion import convert
from inloco._onnx.converters.random import refusing_draws
from inloco._onnx.files import ModelFile, open_model
from inloco._onnx.nodes import Node
from inloco._onnx.pickling import StrippedModel, refilled
from inloco._onnx.tensors import element_type
from inloco._operators.formulas import formula
from inloco._tracing.operands import as_tensor
from inloco._tracing.options import Options
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import NeedsInputs, current_trace

# A merged decoder has one branch for the first tokens, and another for each single token after them.
_BRANCH = "use_cache_branch"
# It takes a buffer of any capacity for its past, and learns the length from other inputs.
_SHARING = "com.microsoft.GroupQueryAttention"
# Gives an input's values, from the ids, the length of the past and the number of new tokens.
_Feed = Callable[[Tensor, Integer, Integer], Tensor]


@dataclass(frozen=True)
class _Past:
    """One of the file's inputs, and the output that extends it."""

    name: str
    present: str
    buffer: TensorDesc
    # The nodes that narrow it, if nothing else reads it. The buffer then has their type.
    casts: Sequence[Node]


def read_step(source: HashedFile | Path, wiring: Wiring, options: Options) -> Model:
    return _model(open_model(source), wiring, options)


def reopen_step(parts: tuple[Any, ...], wiring: tuple[Any, ...], options: dict[str, Any]) -> Model:
    return _model(refilled(*parts), Wiring(*wiring), Options(**options))


def _model(file: ModelFile, wiring: Wiring, options: Options) -> Model:
    model = onnx_model.read_model(file, None)
    feeds = _feeds(wiring)
    pasts = [_past(model, name, wiring) for name in model.inputs if name not in feeds]
    _check_ends(model, wiring, pasts)
    stripped, casts = StrippedModel(file, model.block), {each for past in pasts for each in past.casts}
    block = replace(
        model.block,
        nodes=[each for each in model.block.nodes if each not in casts],
        inputs=[
            *(name for name in model.inputs if name in feeds),
            *(name for past in pasts for name in (past.name, *(each.outputs[0] for each in past.casts))),
        ],
        outputs=[wiring.logits, *(each.present for each in pasts)],
    )
    vocabulary = _vocabulary(model, wiring)
    fed = [(feeds[name], each) for name, each in model.inputs.items() if name in feeds]
    step = partial(_step, block, fed, pasts, vocabulary)
    interface = Interface(
        model.title,
        {size: TensorDesc((size,), INT64) for size in SIZES}
        | {f"cache of {each.name}": each.buffer for each in pasts},
        [wiring.logits],
        {wiring.logits: TensorDesc((vocabulary,), FLOAT32)},
        divisible=step,
        pasts={PAST: 0} if all(each.name in model.pasts for each in pasts) else {},
        metadata={
            Feeding.__name__: _feeding(model, wiring).value,
            THRESHOLDS: " ".join(map(str, _thresholds(model.block))),
        },
    )
    return Model(
        step,
        interface,
        with_exemptions(options, model.block, [*model.inputs, *model.optional_inputs]),
        lambda: (stripped.parts(), tuple(wiring), options.keywords()),
    )


def _feeds(wiring: Wiring) -> Mapping[str, _Feed]:
    """The inputs other than pasts that a decoder may have."""
    return {
        wiring.input_ids: lambda ids, past, new: ids,
        wiring.attention_mask: lambda ids, past, new: Tensor(build.full((1, past + new), 1, INT64)),
        wiring.position_ids: lambda ids, past, new: formula(past + nodes.axis(1), (1, new)),
        "cache_position": lambda ids, past, new: formula(past + nodes.axis(0), (new,)),
        "num_logits_to_keep": lambda ids, past, new: Tensor(build.full((), 1, INT64)),
        _BRANCH: lambda ids, past, new: Tensor(build.full((1,), guards.is_less(0, past), INT64)),
    }


def _check_ends(model: onnx_model.Model, wiring: Wiring, pasts: Sequence[_Past]) -> None:
    if wiring.input_ids not in model.inputs or wiring.logits not in model.block.outputs:
        raise ModelError(
            f"{model.title} is no decoder: it needs an input {wiring.input_ids!r} "
            f"and an output {wiring.logits!r}"
        )
    if not pasts:
        raise UnsupportedError(
            f"{model.title} takes no past keys and values; export it for the task text-generation-with-past"
        )


def _vocabulary(model: onnx_model.Model, wiring: Wiring) -> int:
    declared = model.declared_outputs.get(wiring.logits)
    size = declared.shape[-1] if declared and declared.shape else None
    if not isinstance(size := size if isinstance(size, int) else wiring.vocabulary, int):
        raise ModelError(f"neither {model.title} nor its config gives the size of the vocabulary")
    return size


def _feeding(model: onnx_model.Model, wiring: Wiring) -> Feeding:
    if model.inputs[wiring.input_ids].shape[-1:] == (1,):
        return Feeding.SINGLY
    return Feeding.FIRST_TOGETHER if _BRANCH in model.inputs else Feeding.IN_CHUNKS


def _thresholds(block: Block) -> list[int]:
    """The lengths above which it takes another branch, as Phi-3 does for its rotary tables."""
    integers = single_integers(block.nodes, {name: each for name, (_, each) in block.weights.items()})
    conditions = {each.inputs[0] for each in block.nodes if each.operator == "If"}
    tests = (each for each in block.nodes if each.operator == "Greater" and each.outputs[0] in conditions)
    return [integers[each.inputs[1]] for each in tests if integers.get(each.inputs[1], 0) > 0]


def _past(model: onnx_model.Model, name: str, wiring: Wiring) -> _Past:
    present = next((each for each in _presents(name, wiring) if each in model.block.outputs), None)
    if present is None:
        raise UnsupportedError(f"generation has no values for input {name!r} of {model.title}")
    declared = model.inputs[name]
    batch, *shape = declared.shape or (0,)
    free = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
    # The builder leaves the size of a head open too.
    if len(free) == 2 and free[1] == len(shape) - 1 and wiring.head_size:
        shape[free.pop()] = wiring.head_size
    if len(free) != 1 or not (batch == 1 or isinstance(batch, str)):
        raise UnsupportedError(
            f"input {name!r} has shape {declared.shape}, "
            "but a past must have a batch, one axis that grows, and otherwise known sizes"
        )
    shape[free[0]] = CAPACITY
    readers: list[Any] = [
        each for each in model.block.nodes if name in each.reads and each.operator != "Shape"
    ]
    types = {element_type(each.attributes["to"]) if each.operator == "Cast" else None for each in readers}
    if len(types) == 1 and (narrow := types.pop()) is not None and dtypes.is_half(narrow):
        return _Past(name, present, TensorDesc((1, *shape), narrow), readers)
    return _Past(name, present, TensorDesc((1, *shape), declared.dtype), ())


def _presents(past: str, wiring: Wiring) -> list[str]:
    """The names that its present may have."""
    patterns = {
        wiring.past_key_names: wiring.present_key_names,
        wiring.past_value_names: wiring.present_value_names,
    }
    layers = re.findall("[0-9]+", past)
    named = [
        new.replace("%d", at)
        for old, new in patterns.items()
        for at in layers
        if old.replace("%d", at) == past
    ]
    prefixes = (each for each in ("past_key_values", "past") if past.startswith(each))
    return [*named, *("present" + past.removeprefix(each) for each in prefixes)]


def _step(
    block: Block,
    fed: Sequence[tuple[_Feed, TensorDesc]],
    pasts: Sequence[_Past],
    vocabulary: int,
    tokens: Tensor,
    old: Tensor,
    new: Tensor,
    *caches: Tensor,
) -> Tensor:
    trace = current_trace()
    if trace.guards.invented:
        raise NeedsInputs
    # A single token has a trace of its own, whose kernels know that.
    guards.is_equal(new.sizes[0], 1)
    (capacity,), (past,), (count,) = tokens.sizes, old.sizes, new.sizes
    if not guards.is_at_most(past + count, capacity):
        raise ShapeError("the tokens do not fit the cache")
    ids = Tensor(build.view(tokens.node, (1, count), (past + nodes.axis(1),)))
    inputs = [as_tensor(feed(ids, past, count), declared.dtype) for feed, declared in fed]
    buffers = [
        Buffer(each.present, cache.node, each.buffer.shape.index(CAPACITY), past, count)
        for each, cache in zip(pasts, caches, strict=True)
    ]
    for each, buffer in zip(pasts, buffers, strict=True):
        inputs += [Tensor(buffer.past)] * (1 + len(each.casts))
    sharing = partial(_convert_sharing, {each.past: each.whole for each in buffers})
    with refusing_draws("a decoder cannot draw random numbers; export it for inference"):
        results = trace_whole(sharing, block, Ends(), *inputs)
    logits, *presents = (each.node for each in only_tensors(list(results), "a decoder's output"))
    shape = build.shape_of(logits)
    if len(shape) != 3 or (shape[0], shape[2]) != (1, vocabulary):
        raise ModelError(f"its logits must have shape (1, tokens, {vocabulary}), not {guards.spell(shape)}")
    graph = grown_in_place(nodes.Graph.of(trace.inputs, [logits, *presents], trace.effects), buffers)
    (logits, *versions), trace.effects = graph.outputs, list(graph.effects)
    for cache, version in zip(caches, versions, strict=True):
        cache.assign(Tensor(version))
    last = at_last_position(logits, 1, [*versions, *graph.effects])
    return as_tensor(Tensor(build.reshape(last, [vocabulary])), FLOAT32)


def _convert_sharing(
    wholes: Mapping[nodes.Node, nodes.Node], node: Node, operands: list[Any], scope: Scope
) -> Any:
    if node.operator == _SHARING:
        operands = [
            Tensor(wholes[each.node]) if isinstance(each, Tensor) and each.node in wholes else each
            for each in operands
        ]
        # A buffer with room for the whole context evicts nothing, and so can go back to any earlier token.
        node = replace(node, attributes={**node.attributes, "sliding_window_cache": 0})
    return convert(node, operands, scope)
