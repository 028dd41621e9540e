"""Turning stages into code, once for each structure: machine code for a processor, C text for a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from inloco._artifact import cache
from inloco._artifact.checks import Check
from inloco._artifact.dialects import cuda_text
from inloco._artifact.encoding import dumps, loads, stored
from inloco._artifact.image import Image
from inloco._artifact.source import Source
from inloco._base import debug, progress
from inloco._base.forks import no_fork
from inloco._base.recent import Recent
from inloco._base.symbolic import Integer
from inloco._base.target import Target
from inloco._base.threads import thread_count
from inloco._llvm import engine
from inloco._llvm.linker import joined
from inloco._llvm.render import render as llvm_text
from inloco._llvm.workers import Workers
from inloco._schedule.addresses import PASS, STATUS, WORKSPACE, Argument, Pass, Schedule
from inloco._schedule.stage import Stage, Storage
from inloco._source.render import render

# Arguments that are known by their identity, which the disk does not keep.
_PLACEHOLDERS = (STATUS, WORKSPACE, PASS)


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


@stored
@dataclass(frozen=True)
class _Template:
    """The launch of every stage with one signature. It has no storages, so it keeps no weights alive."""

    # For a processor, the key of the image, which stages with other signatures may share.
    code: str | Source
    routines: tuple[str, ...]
    arguments: list[Integer]
    # By argument: its place among the placeholders and the signature's objects, where it is one of those.
    places: dict[int, int]
    passes: tuple[Pass, ...]
    workspace: Integer
    alternative: _Template | None

    def has_code(self, batch: engine.Batch) -> bool:
        return not isinstance(self.code, str) or (
            batch.finds(self.code) and all(batch.finds(key, is_routine=True) for key in self.routines)
        )

    def filled(self, objects: Sequence[Argument], batch: engine.Batch) -> Launch:
        arguments = [
            objects[self.places[number]] if number in self.places else argument
            for number, argument in enumerate(self.arguments)
        ]
        code = batch.image(self.code) if isinstance(self.code, str) else self.code
        if isinstance(code, Image) and self.routines:
            code = joined(code, *map(batch.image, self.routines))
        alternative = self.alternative.filled(objects, batch) if self.alternative else None
        return Launch(code, arguments, self.passes, self.workspace, alternative)


_recent: Recent[_Template] = Recent(256)
_routine_text = lru_cache(maxsize=64)(llvm_text)


def launches_of(stages: Sequence[Stage], target: Target) -> list[Launch]:
    # One batch at a time, so that two threads never compile the same kernel.
    with no_fork, Workers(min(thread_count(None), len(stages))) as workers:
        batch = engine.Batch(target, workers)
        found = [_template_of(stage, target, batch) for stage in progress.over(stages)]
        return [template.filled(objects, batch) for template, objects in found]


def _template_of(stage: Stage, target: Target, batch: engine.Batch) -> tuple[_Template, list[Argument]]:
    """From memory, else from disk, else by scheduling the stage; and the objects to fill it with."""
    if steps := {"kernels", "asm"}.intersection(debug.steps()):
        _show(stage, target, steps)
    signature, own = stage.signature()
    objects: list[Argument] = [*_PLACEHOLDERS, *own]

    def compiled() -> _Template:
        template = _compile(schedule_of(stage, target), objects, target, batch)
        cache.write(cache.key_of(signature, target), dumps(template))
        return template

    def from_disk() -> _Template:
        data = cache.read(cache.key_of(signature, target))
        return loads(data) if data else compiled()

    template = _recent.get((target, signature), from_disk)
    return template if template.has_code(batch) else compiled(), objects


def schedule_of(stage: Stage, target: Target) -> Schedule:
    # A process whose kernels are on disk needs neither, and should not wait for them.
    if target.machine.is_gpu:
        from inloco._schedule.gpu import schedule
    else:
        from inloco._schedule.cpu import schedule
    return schedule(stage, target.machine)


def _compile(made: Schedule, objects: list[Argument], target: Target, batch: engine.Batch) -> _Template:
    kernel = made.kernel
    code = render(kernel) if target.machine.is_gpu else batch.add(llvm_text(kernel), bool(kernel.routines))
    routines = tuple(batch.add(_routine_text(each), is_routine=True) for each in kernel.routines)
    arguments = [0 if isinstance(each, Storage | Check) else each for each in made.arguments]
    numbers = {each: number for number, each in enumerate(objects)}
    places = {
        number: numbers[each]
        for number, each in enumerate(made.arguments)
        if each is PASS or isinstance(each, Storage | Check)
    }
    alternative = _compile(made.alternative, objects, target, batch) if made.alternative else None
    return _Template(code, routines, arguments, places, made.passes, made.workspace, alternative)


def _show(stage: Stage, target: Target, steps: set[str]) -> None:
    """Makes the code anew, since the caches keep none of these forms."""
    title = ", ".join(dict.fromkeys(map(str, stage.origins))) or "a copy"
    made: Schedule | None = schedule_of(stage, target)
    while made:
        for kernel in (made.kernel, *made.kernel.routines):
            text = cuda_text(render(kernel)) if target.machine.is_gpu else llvm_text(kernel)
            if "kernels" in steps:
                debug.show(f"{'routine' if kernel.is_routine else 'kernel'} for {title}", text)
            if "asm" in steps and not target.machine.is_gpu:
                from inloco._llvm.codegen import assembly

                debug.show(f"assembly for {title}", assembly(text, target))
        made = made.alternative
