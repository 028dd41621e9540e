"""Turning stages into code, once for each structure: machine code for a processor, C text for a GPU."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from inloco._base.symbolic import Integer
from inloco._kernel import machine
from inloco._llvm import engine
from inloco._llvm.render import ENTRY
from inloco._llvm.target import Target
from inloco._schedule import cpu
from inloco._schedule.addresses import STATUS, WORKSPACE, Argument, Pass
from inloco._schedule.stage import Check, Stage, Storage
from inloco._source.render import render
from inloco._source.source import Source

# One plan serves every GPU. Each driver compiles the text for its own.
GPU = Target("gpu", machine.GPU, "", "")
# Kernels that no program holds are unloaded once this many others have been asked for.
_RECENT_LIMIT = 256


@dataclass(frozen=True)
class Launch:
    code: engine.Library | Source
    arguments: list[Argument]
    # The kernel runs once for each, in order.
    passes: tuple[Pass, ...]
    # The bytes that `WORKSPACE` must have.
    workspace: Integer

    @property
    def address(self) -> int:
        assert isinstance(self.code, engine.Library)
        return self.code.addresses[ENTRY]


@dataclass(frozen=True)
class _Template:
    """A launch without its storages and checks: `objects` maps arguments to places in a signature's list."""

    launch: Launch
    objects: dict[int, int]


_recent: OrderedDict[Hashable, _Template] = OrderedDict()


def launch_of(stage: Stage, target: Target) -> Launch:
    signature, objects = stage.signature()
    with engine.lock:
        template = _recent.pop((target, signature), None) or _compile(stage, objects, target)
        _recent[target, signature] = template
        if len(_recent) > _RECENT_LIMIT:
            _recent.popitem(last=False)
    arguments = [
        objects[template.objects[number]] if number in template.objects else argument
        for number, argument in enumerate(template.launch.arguments)
    ]
    return replace(template.launch, arguments=arguments)


def _compile(stage: Stage, objects: list[Storage | Check], target: Target) -> _Template:
    code: engine.Library | Source
    if target.machine.is_gpu:
        # Most processes never need these, and should not wait for them.
        from inloco._schedule import gpu

        made = gpu.schedule(stage, target.machine)
        code = render(made.kernel)
    else:
        made = cpu.schedule(stage, target.machine)
        code = engine.load_kernel(made.kernel, target)
    places = {
        number: objects.index(argument)
        for number, argument in enumerate(made.arguments)
        if isinstance(argument, Storage | Check) and argument not in (STATUS, WORKSPACE)
    }
    # The template must not keep a program's weights alive.
    arguments = [0 if number in places else argument for number, argument in enumerate(made.arguments)]
    return _Template(Launch(code, arguments, made.passes, made.workspace), places)
