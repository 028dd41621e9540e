"""Turning stages into code, once for each structure: machine code for a processor, C text for a GPU."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from inloco._artifact.checks import Check
from inloco._artifact.dialects import cuda_text
from inloco._artifact.image import Image
from inloco._artifact.source import Source
from inloco._base import debug
from inloco._base.symbolic import Integer
from inloco._base.target import GPU as GPU_MACHINE
from inloco._base.target import Target
from inloco._llvm import engine
from inloco._llvm.render import render as llvm_text
from inloco._schedule import cpu
from inloco._schedule.addresses import STATUS, WORKSPACE, Argument, Pass, Schedule
from inloco._schedule.stage import Stage, Storage
from inloco._source.render import render

# One plan serves every GPU. Each driver compiles the text for its own.
GPU = Target("gpu", GPU_MACHINE, "", "")
# Kernels that no program holds are unloaded once this many others have been asked for.
_RECENT_LIMIT = 256


@dataclass(frozen=True)
class Launch:
    """A `Schedule`, with code for its kernel."""

    code: Image | Source
    arguments: list[Argument]
    # The kernel runs once for each, in order.
    passes: tuple[Pass, ...]
    # The bytes that `WORKSPACE` must have.
    workspace: Integer
    alternative: Launch | None

    @property
    def variants(self) -> list[Launch]:
        return [self] if self.alternative is None else [self, self.alternative]


@dataclass(frozen=True)
class _Template:
    """A launch without its storages and checks: `objects` maps arguments to places in a signature's list."""

    launch: Launch
    objects: dict[int, int]
    alternative: _Template | None

    def filled(self, objects: list[Storage | Check]) -> Launch:
        arguments = [
            objects[self.objects[number]] if number in self.objects else argument
            for number, argument in enumerate(self.launch.arguments)
        ]
        alternative = self.alternative.filled(objects) if self.alternative else None
        return replace(self.launch, arguments=arguments, alternative=alternative)


_recent: OrderedDict[Hashable, _Template] = OrderedDict()


def launch_of(stage: Stage, target: Target) -> Launch:
    if steps := {"kernels", "asm"}.intersection(debug.steps()):
        _show(stage, target, steps)
    signature, objects = stage.signature()
    with engine.lock:
        template = _recent.pop((target, signature), None) or _compile(
            _schedule(stage, target), objects, target
        )
        _recent[target, signature] = template
        if len(_recent) > _RECENT_LIMIT:
            _recent.popitem(last=False)
    return template.filled(objects)


def _schedule(stage: Stage, target: Target) -> Schedule:
    if not target.machine.is_gpu:
        return cpu.schedule(stage, target.machine)
    # Most processes never need these, and should not wait for them.
    from inloco._schedule import gpu

    return gpu.schedule(stage, target.machine)


def _show(stage: Stage, target: Target, steps: set[str]) -> None:
    """Makes the code anew, since the caches keep none of these forms."""
    title = ", ".join(dict.fromkeys(map(str, stage.origins))) or "a copy"
    made: Schedule | None = _schedule(stage, target)
    while made:
        text = cuda_text(render(made.kernel)) if target.machine.is_gpu else llvm_text(made.kernel)
        if "kernels" in steps:
            debug.show(f"kernel for {title}", text)
        if "asm" in steps and not target.machine.is_gpu:
            debug.show(f"assembly for {title}", engine.assembly(text, target))
        made = made.alternative


def _compile(made: Schedule, objects: list[Storage | Check], target: Target) -> _Template:
    code = render(made.kernel) if target.machine.is_gpu else engine.kernel_image(made.kernel, target)
    places = {
        number: objects.index(argument)
        for number, argument in enumerate(made.arguments)
        if isinstance(argument, Storage | Check) and argument not in (STATUS, WORKSPACE)
    }
    # The template must not keep a program's weights alive.
    arguments = [0 if number in places else argument for number, argument in enumerate(made.arguments)]
    alternative = _compile(made.alternative, objects, target) if made.alternative else None
    return _Template(Launch(code, arguments, made.passes, made.workspace, None), places, alternative)
