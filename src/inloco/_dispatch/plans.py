"""The compiled forms of a trace, one for each way that a call's arrays lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inloco._artifact.artifact import Artifact
from inloco._artifact.encoding import TRANSIENT, stored
from inloco._base import dtypes, guards
from inloco._base.capacity import allocating
from inloco._base.dtypes import DType
from inloco._base.forks import no_fork
from inloco._base.guards import Guards
from inloco._base.symbolic import Shape
from inloco._base.target import Target
from inloco._devices.device import Device
from inloco._graph import build, pairs
from inloco._graph.nodes import Node
from inloco._runtime.executable import Executable, Runnable
from inloco._runtime.scripts import DeviceExecutable
from inloco._runtime.stride_classes import StrideClass, symbolic_strides, with_open_sizes
from inloco._tracing.traced import Traced


@stored
class Destination(NamedTuple):
    """Where one of the graph's outputs goes."""

    graph_output: int
    position: int
    dtype: DType


@stored
class PlanKey(NamedTuple):
    # For each input, the position of its array.
    aliases: Sequence[int]
    destinations: Sequence[Destination]
    # The strides at each position that is not packed.
    classes: Sequence[tuple[int, StrideClass]]
    # The target's name.
    target: str


@stored
@dataclass(eq=False)
class Compiled:
    """An artifact, and the guards that it has besides those of its trace."""

    guards: Guards
    artifact: Artifact
    _loaded: dict[Device | None, Runnable] = field(default_factory=dict, metadata=TRANSIENT)

    def on(self, device: Device | None) -> Runnable:
        if device not in self._loaded:
            loaded = Executable(self.artifact) if device is None else DeviceExecutable(self.artifact, device)
            self._loaded.setdefault(device, loaded)
        return self._loaded[device]


def _output(traced: Traced, destination: Destination) -> Node:
    """A real result that goes to a complex array gets imaginary parts."""
    node, dtype = (
        traced.graph.outputs[destination.graph_output],
        traced.outputs[destination.graph_output].dtype,
    )
    if dtypes.is_complex(dtype) or not dtypes.is_complex(destination.dtype):
        return node
    return pairs.interleaved(node, build.full(node.shape, 0, dtype))


def _strides(node: Node, kind: StrideClass, dtype: DType, position: int) -> Shape:
    """`kind` and `dtype` are those of the node's array, which lacks the axis of pairs if it is complex."""
    shape = build.shape_of(node)
    if dtypes.is_complex(dtype):
        return (*symbolic_strides(kind, shape[:-1], dtype.itemsize, position), dtype.itemsize // 2)
    return symbolic_strides(kind, shape, dtype.itemsize, position)


def compile_trace(traced: Traced, key: PlanKey, conditions: Guards, target: Target) -> Artifact:
    """What it must assume of the sizes goes into `conditions`."""
    # A process that finds all its programs in the cache never loads these.
    with no_fork:
        from inloco._compiler.assembly import assemble
        from inloco._compiler.outputs import has_sums
        from inloco._compiler.plan import Layout, make_plan

    aliases, destinations, classes = key.aliases, key.destinations, dict(key.classes)
    inputs = traced.graph.inputs
    with conditions.active(), allocating("its constants"):
        outputs = [_output(traced, each) for each in destinations]
        placed = [
            *zip(inputs, aliases, (each.dtype for each in traced.inputs), strict=True),
            *((node, each.position, each.dtype) for node, each in zip(outputs, destinations, strict=True)),
        ]
        if has_sums(traced.graph):
            # A size that became known through `out=` could change the order of a sum.
            read = {alias for node, alias in zip(inputs, aliases, strict=True) if node in traced.graph.nodes}
            classes = {
                position: kind if position in read else with_open_sizes(kind)
                for position, kind in classes.items()
            }
        else:
            # Tensors in one array must spell its sizes alike, or their offsets could not be compared.
            for node, position, _ in placed:
                if position < len(inputs):
                    for size, other in zip(node.shape, inputs[position].shape, strict=False):
                        guards.is_equal(size, other)
        layouts = [
            Layout(
                position,
                _strides(node, classes.get(position, "packed"), dtype, position),
                dtype=dtypes.part_type(dtype),
            )
            for node, position, dtype in placed
        ]
        plan = make_plan(
            traced.graph.giving(outputs),
            layouts[: len(inputs)],
            layouts[len(inputs) :],
            traced.mutated,
            target,
            traced.output_origin,
        )
    return assemble(plan, target, [traced.guards, conditions], len(placed) - len(traced.mutated))
