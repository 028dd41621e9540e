"""Compiling a nest of in-place loops into one kernel, so that a small step costs no launch.

The nest is assembled as any loop is. Its instructions are then taken back, and translated one by one. So it
runs the same kernels with the same arguments, and gives the same bits.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from inloco._artifact import cache
from inloco._artifact.image import Image
from inloco._artifact.instructions import Base, Header, Instruction, Opcode, Operand
from inloco._base import debug
from inloco._base.target import Target
from inloco._compiler.kernels import schedule_of
from inloco._compiler.plan import Loop, Plan
from inloco._kernel.ir import Kernel
from inloco._llvm import engine
from inloco._llvm.nest import Given, Local, Nest, Step, render_nest
from inloco._llvm.nest import Operand as StepOperand
from inloco._schedule.stage import Stage, Storage, walk

# A longer body gains little, and would take long to compile.
_MOST_LAUNCHES = 128
# Beside a step with more operations, a call costs nothing.
_INLINED_WORK = 512
# Of the inlined kernels: their terms in all, which bound the time to compile, and the stack of each.
_INLINED_TERMS, _INLINED_SCRATCH_BYTES = 2000, 256
_JUMPS = (Opcode.BRANCH, Opcode.LOOP, Opcode.WHILE, Opcode.NEXT)
_WITHOUT_TARGET = (Opcode.LAUNCH, Opcode.WRITE, Opcode.BRANCH, Opcode.WHILE)
_STATUS: Operand = Base.STATUS, Header.ZERO


def nests_of(plan: Plan, target: Target) -> list[Loop]:
    """The outermost in-place loops that have no other kind of loop inside."""
    nests: list[Loop] = []
    for number, loop in enumerate(() if target.machine.is_gpu else plan.loops):
        is_inner = bool(nests) and loop.launches.start < nests[-1].launches.stop
        inner = [each for each in plan.loops[number:] if each.launches.start in loop.launches]
        # Inside a nest, addresses that rotate would hide from the inner loops that their arrays are apart.
        is_worse = loop.is_preheader or (len(inner) > 1 and any(each.rotations for each in inner))
        if (
            not (is_inner or is_worse)
            and 0 < len(loop.launches) <= _MOST_LAUNCHES
            and all(each.counter is not None for each in inner)
        ):
            nests.append(loop)
    return nests


def compile_nest(
    plan: Plan,
    loop: Loop,
    instructions: Sequence[Instruction],
    literals: Mapping[int, int],
    place_of: Callable[[Storage], Operand],
    counts: Collection[int],
    target: Target,
) -> tuple[Image, list[Operand]]:
    """The kernel, and the operands that it takes. `literals` are the table's known words, and `counts` the
    variables that an error needs."""
    places = {place_of(each) for each in loop.cursors}
    # An address in a variable may point anywhere if it is a cursor of a scan loop, or rotates in the nest.
    around = (each for each in plan.loops if loop.launches.start in each.launches)
    may_alias = bool(loop.rotations) or (
        any(variable < 0 for variable, _ in places) and any(each.counter is None for each in around)
    )
    memories = _memories(plan, loop, instructions, place_of, may_alias)
    given = {_STATUS: Given(0, is_address=True)}
    variables: dict[int, Local] = {}
    numbers = {each.end: number for number, each in enumerate(instructions, 1)}

    def translated(operand: Operand) -> StepOperand:
        variable, word = operand
        if variable in variables:
            return variables[variable]
        if variable == Base.ZERO and word in literals:
            return literals[word]
        return given.setdefault(operand, memories.get(operand, Given(0))._replace(number=len(given)))

    steps = []
    for opcode, variable, immediate, operands, end in instructions:
        inputs = tuple(map(translated, operands))
        local = None if opcode in _WITHOUT_TARGET else variables.setdefault(variable, Local(len(variables)))
        steps.append(Step(opcode, local, numbers[end + immediate] if opcode in _JUMPS else immediate, inputs))
    shown = tuple((each, variables[each]) for each in counts if each in variables)
    nest = Nest(tuple(steps), tuple(given.values()), not may_alias, shown)
    return _image(nest, dict(_small_steps(plan, loop, steps)), target), list(given)


def _memories(
    plan: Plan,
    loop: Loop,
    instructions: Sequence[Instruction],
    place_of: Callable[[Storage], Operand],
    may_alias: bool,
) -> dict[Operand, Given]:
    """How the nest uses each address. Values that share a slot of the arena have the same."""
    outer = {place_of(each) for each in (*loop.cursors, *loop.kept, loop.condition) if each}
    # The bytes of each access, or 0 for one that may not be to the first element.
    sizes: dict[Operand, set[int]] = defaultdict(set)
    written: set[Operand] = set()
    for number in loop.launches:
        stage, arguments = plan.reports[number].stage, plan.launches[number].arguments
        touched: set[Storage] = set()
        for each in () if stage.opaque() else walk(stage.stores):
            if each.kind in ("load", "store") and each.detail in arguments:
                is_scalar = each.integers == (0,) and each.detail.constant is None
                sizes[place_of(each.detail)].add(each.dtype.itemsize * is_scalar)
                touched.add(each.detail)
        for storage in (each for each in arguments if isinstance(each, Storage)):
            sizes[place_of(storage)].update(() if storage in touched else [0])
        written.update(place_of(each) for each in stage.storages("store") if each in arguments)
    for each in instructions:
        if each.opcode in (Opcode.READ, Opcode.WRITE):
            sizes[each.operands[0]].add(8 if each.opcode == Opcode.READ else 0)
    return {
        place: Given(0, True, 0 if may_alias or 0 in found else max(found), place in written, place in outer)
        for place, found in sizes.items()
    }


def _small_steps(plan: Plan, loop: Loop, steps: Sequence[Step]) -> Iterator[tuple[int, Stage]]:
    """The stages that are small at all sizes, by the number of their step."""
    stages = (plan.reports[number].stage for number in loop.launches for _ in plan.launches[number].passes)
    launches = (number for number, each in enumerate(steps) if each.opcode == Opcode.LAUNCH)
    room = _INLINED_TERMS
    for number, stage in zip(launches, stages, strict=True):
        work, terms = steps[number].operands[2], len(walk(stage.stores))
        if isinstance(work, int) and work <= _INLINED_WORK and not stage.opaque() and terms <= room:
            room -= terms
            yield number, stage


def _image(nest: Nest, stages: Mapping[int, Stage], target: Target) -> Image:
    def text() -> str:
        kernels = {number: schedule_of(stage, target).kernel for number, stage in stages.items()}
        return render_nest(nest, {number: each for number, each in kernels.items() if _can_inline(each)})

    if "kernels" in debug.steps():
        debug.show("kernel for a loop nest", text())
    if "asm" in debug.steps():
        from inloco._llvm.codegen import assembly

        debug.show("assembly for a loop nest", assembly(text(), target))
    signatures = {number: stage.signature()[0] for number, stage in stages.items()}
    return engine.image_by_key(cache.key_of(nest, signatures, target), text, target)


def _can_inline(kernel: Kernel) -> bool:
    scratch = sum(each.scratch_bytes for each in kernel.local_buffers)
    return not kernel.routines and scratch <= _INLINED_SCRATCH_BYTES
