"""Runs samples of PyTorch's own OpInfos through AOTAutograd and our graphs, many in one."""

import random
import zlib
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from functorch.compile import aot_function, make_boxed_func
from torch._prims_common import clone_preserve_strides
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from inloco._torch.calls import REPLACEMENTS
from inloco._torch.conversion import key_for
from inloco._torch.decompositions import decompositions
from inloco._torch.eager import EagerStep
from inloco._torch.graphs import CompiledGraph, Steps
from inloco._torch.nodes import operator_name
from inloco._tracing.options import Options


class Variant(NamedTuple):
    dtype: torch.dtype
    is_strided: bool = False
    is_symbolic: bool = False


VARIANTS = [
    Variant(torch.float32),
    Variant(torch.float32, is_strided=True),
    Variant(torch.float32, is_symbolic=True),
    Variant(torch.float64),
    Variant(torch.bfloat16),
    Variant(torch.float16, is_strided=True),
    Variant(torch.int64),
    Variant(torch.uint8, is_strided=True),
    Variant(torch.bool),
]


def variants_of(info):
    # The arguments of `as_strided` presume the sample's own strides.
    variants = (each for each in VARIANTS if not (each.is_strided and info.name.startswith("as_strided")))
    return [each for each in variants if info.supports_dtype(each.dtype, "cpu")]


class Case(NamedTuple):
    info: Any
    variant: Variant
    number: int

    def __str__(self):
        return f"{self.info.full_name}, sample {self.number} of {self.variant}"

    @property
    def sample(self):
        sample = samples(self.info, self.variant.dtype)[self.number]
        return sample.noncontiguous() if self.variant.is_strided else sample


def _is_comparable(info, sample):
    if info.name == "topk":
        # PyTorch leaves the order of equals open, and that of all unless they are sorted.
        return sample.input.unique().numel() == sample.input.numel() and sample.args[3:] != (False,)
    if info.name == "index_fill":
        # AOTAutograd cannot trace the gradient of the value.
        return not getattr(sample.args[2], "requires_grad", False)
    if info.name == "index_put":
        # Nor that of the values that a mask places.
        return not (sample.args[0][0].dtype == torch.bool and sample.args[1].requires_grad)
    if info.name.endswith("interpolate"):
        # The whole graph would run in eager PyTorch.
        return sample.input.is_floating_point() or info.variant_test_name.startswith("nearest")
    # Random operators have tests of their own.
    return not sample.kwargs.get("dropout_p")


_samples = {}


def samples(info, dtype):
    if (info.full_name, dtype) not in _samples:
        torch.manual_seed(0)
        has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        # PyTorch would search the stack, with each frame's source, for a test case of its own.
        with mock.patch("inspect.stack", list):
            found = info.sample_inputs("cpu", dtype, requires_grad=has_gradient and dtype.is_floating_point)
            _samples[info.full_name, dtype] = [each for each in found if _is_comparable(info, each)]
    return _samples[info.full_name, dtype]


def case_for(info, seed):
    """Seeds take the variants in turn, and each one's samples in a fixed shuffle. None past their end."""
    variants = variants_of(info)
    key = zlib.crc32(info.full_name.encode())
    variant = variants[(key + seed) % len(variants)]
    numbers = list(range(len(samples(info, variant.dtype))))
    random.Random(key + VARIANTS.index(variant)).shuffle(numbers)
    turn = seed // len(variants)
    return Case(info, variant, numbers[turn]) if turn < len(numbers) else None


def all_cases(info):
    return [
        Case(info, it, number) for it in variants_of(info) for number in range(len(samples(info, it.dtype)))
    ]


def batches(cases):
    return (cases[start : start + 12] for start in range(0, len(cases), 12))


def _fresh(tensor):
    return clone_preserve_strides(tensor.detach()).requires_grad_(tensor.requires_grad)


def _in_float64(leaf):
    if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
        return leaf.detach().double().requires_grad_(leaf.requires_grad)
    return torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf


def outcomes(cases, wrap=lambda function: function, change=lambda leaf: leaf, replacements=()):
    """For each case: its results, its operands after the call, and their gradients."""
    leaves, spec = tree_flatten([(it.input, it.args, it.kwargs) for it in (case.sample for case in cases)])
    leaves = list(map(change, tree_map_only(torch.Tensor, _fresh, leaves)))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    operators = [dict(replacements).get(case.info.op, case.info) for case in cases]

    def function(*tensors):
        given = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
        calls = zip(operators, tree_unflatten(given.values(), spec), strict=True)
        results = [_tensors(call(first, *rest, **keywords)) for call, (first, rest, keywords) in calls]
        # AOTAutograd would make a view of an input by itself.
        return tree_map_only(torch.Tensor, torch.clone, results)

    results = wrap(function)(*(leaves[place] for place in places))
    ends = [each for each in tree_leaves(results) if each.requires_grad]
    torch.autograd.backward(ends, [_cotangent(each) for each in ends])
    return [
        [*own, *operands, *(_gradient(each) for each in operands if each.requires_grad)]
        for own, operands in zip(results, map(_tensors, tree_unflatten(leaves, spec)), strict=True)
    ]


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _cotangent(result):
    """Each float type holds these exactly."""
    return (
        torch.randint(-32, 32, result.shape, generator=torch.Generator().manual_seed(0)).to(result.dtype) / 16
    )


def _gradient(operand):
    return torch.zeros_like(operand) if operand.grad is None else operand.grad


_decompositions = cache(decompositions)


def _through(compiler, is_symbolic=False):
    return lambda function: aot_function(
        function, compiler, decompositions=_decompositions(), dynamic=is_symbolic
    )


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, target, types, args=(), kwargs=None):
        self.seen.add(target)
        return target(*args, **kwargs or {})


def _traced_operators(cases):
    """Those in the cases' forward and backward graphs. Nothing is compiled."""
    found = set()

    def note(module, _):
        found.update(node.target for node in module.graph.nodes)
        return make_boxed_func(module)

    outcomes(cases, _through(note))
    return found


def entries_reached(infos):
    """The table's entries that eager PyTorch calls for their samples, or that its calls decompose into."""
    recorder, decomposing = _Recorder(), []
    for info in infos:
        variant = variants_of(info)[0]
        # Such are our own samples, of which some call what the recorder cannot see.
        is_lone = len(samples(info, variant.dtype)) == 1
        for number, sample in enumerate(samples(info, variant.dtype)):
            before = set(recorder.seen)
            with recorder:
                info(sample.input, *sample.args, **sample.kwargs)
                if recorder.seen != before:
                    outcomes([Case(info, variant, number)])
            if is_lone or not all(map(key_for, recorder.seen - before)):
                decomposing.append(Case(info, variant, number))
    return set(map(key_for, recorder.seen.union(*map(_traced_operators, batches(decomposing)))))


def _left_to_eager(steps):
    for step in steps.steps:
        if isinstance(step, Steps):
            yield from _left_to_eager(step)
        elif isinstance(step, EagerStep) and step.reason:
            yield operator_name(step.node), step.reason


# This pass looks for the sizes among the inputs, where only Dynamo puts them.
@mock.patch("torch._functorch._aot_autograd.graph_compile._apply_tensorify_python_scalars", lambda _: None)
def check(cases):
    """Compares them with eager PyTorch. Gives the operators that ran there, each with the reason."""
    graphs = []

    def compiler(module, _):
        graphs.append(CompiledGraph(module, "a graph of samples", Options(threads=1), None))
        return graphs[-1]

    wrap = _through(compiler, any(case.variant.is_symbolic for case in cases))
    found = outcomes(cases, wrap, replacements=REPLACEMENTS)
    for case, ours, theirs in zip(cases, found, outcomes(cases), strict=True):
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            _compare(case, number, *pair)
    return {each for graph in graphs for each in _left_to_eager(graph.steps_for(()))}


def accepts(info, sample, is_compiled):
    """Whether the call gives a result."""
    compiled = _through(lambda module, _: CompiledGraph(module, "a bad sample", Options(threads=1), None))
    try:
        outcomes([SimpleNamespace(info=info, sample=sample)], *[compiled] * is_compiled)
    except Exception:
        return False
    return True


def _tolerances(info, dtype):
    """PyTorch's defaults for the type, or what it allows this operator on a CPU."""
    rtol, atol = default_tolerances(dtype)
    for each in info.decorators:
        if getattr(each, "device_type", None) in (None, "cpu"):
            for override in getattr(each, "decorators", [each]):
                if isinstance(override, precisionOverride):
                    atol = max(atol, override.d.get(dtype, 0))
                elif isinstance(override, toleranceOverride) and dtype in override.d:
                    rtol, atol = max(rtol, override.d[dtype].rtol), max(atol, override.d[dtype].atol)
    return {"rtol": rtol, "atol": atol}


def _compare(case, number, ours, theirs):
    """As in PyTorch's test of decompositions, a float passes too if it is as near to float64 as eager's."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{case}: tensor {number}"
    tolerances = _tolerances(case.info, ours.dtype)
    is_close = torch.isclose(ours, theirs, equal_nan=True, **tolerances)
    if case.info.has_nondeterministic_output or is_close.all():
        return
    if ours.is_floating_point():
        exact = outcomes([case], change=_in_float64)[0][number]
        slack = (theirs - exact).abs().nan_to_num(0, 0).max().item()
        is_close |= torch.isclose(ours.double(), exact, tolerances["rtol"], tolerances["atol"] + slack, True)
    assert is_close.all(), f"{case}: tensor {number} has {ours[~is_close][:4]} for {theirs[~is_close][:4]}"
