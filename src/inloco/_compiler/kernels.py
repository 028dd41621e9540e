"""Turning stages into machine code, once for each structure."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from inloco._kernel.machine import Machine
from inloco._llvm import engine
from inloco._llvm.render import ENTRY
from inloco._llvm.target import Target
from inloco._schedule.addresses import STATUS, Argument, Pass, Schedule
from inloco._schedule.loops import schedule_loops
from inloco._schedule.normalise import normalise
from inloco._schedule.stage import Check, Stage, Storage, walk

# Kernels that no program holds are unloaded once this many others have been asked for.
_RECENT_LIMIT = 256


@dataclass(frozen=True)
class Launch:
    library: engine.Library
    arguments: list[Argument]
    # The kernel runs once for each, in order.
    passes: tuple[Pass, ...]

    @property
    def address(self) -> int:
        return self.library.addresses[ENTRY]


@dataclass(frozen=True)
class _Template:
    """A launch without its storages and checks: `objects` maps arguments to places in a signature's list."""

    launch: Launch
    objects: dict[int, int]


_recent: OrderedDict[Hashable, _Template] = OrderedDict()


def schedule(stage: Stage, machine: Machine) -> Schedule:
    stage = normalise(stage)
    for each in walk(stage.stores):
        if each.kind == "whole":
            made: Schedule = each.detail.schedule(stage, each, machine)
            return made
    return schedule_loops(stage, machine)


def launch_of(stage: Stage, target: Target) -> Launch:
    signature, objects = stage.signature()
    with engine.lock:
        template = _recent.pop((target, signature), None) or _compile(stage, objects, target)
        _recent[target, signature] = template
        if len(_recent) > _RECENT_LIMIT:
            _recent.popitem(last=False)
    launch = template.launch
    arguments = [
        objects[template.objects[number]] if number in template.objects else argument
        for number, argument in enumerate(launch.arguments)
    ]
    return Launch(launch.library, arguments, launch.passes)


def _compile(stage: Stage, objects: list[Storage | Check], target: Target) -> _Template:
    made = schedule(stage, target.machine)
    places = {
        number: objects.index(argument)
        for number, argument in enumerate(made.arguments)
        if isinstance(argument, Storage | Check) and argument is not STATUS
    }
    # The template must not keep a program's weights alive.
    arguments = [0 if number in places else argument for number, argument in enumerate(made.arguments)]
    return _Template(Launch(engine.load_kernel(made.kernel, target), arguments, made.passes), places)
