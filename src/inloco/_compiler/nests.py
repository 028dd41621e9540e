"""Compiling a nest of in-place loops into one kernel, so that a small step costs no launch.

The nest is assembled as any loop is. Its instructions are then taken back, and translated one by one. So it
runs the same kernels with the same arguments, and gives the same bits.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from inloco._artifact import cache
from inloco._artifact.image import Image
from inloco._artifact.instructions import Base, Header, Instruction, Opcode, Operand
from inloco._base import debug
from inloco._base.dtypes import INT64
from inloco._base.guards import Guards
from inloco._base.target import Target
from inloco._compiler.independence import Sharing, sharing_of, small_size
from inloco._compiler.kernels import schedule_of
from inloco._compiler.plan import Loop, Plan
from inloco._kernel import ir
from inloco._llvm import engine
from inloco._llvm.nest import Given, Local, Nest, Step, render_nest
from inloco._llvm.nest import Operand as StepOperand
from inloco._schedule.stage import Stage, Storage, Term, walk

# A longer body gains little, and would take long to compile.
_MOST_LAUNCHES = 128
# Beside a step with more operations, a call costs nothing.
_INLINED_WORK = 512
# Of the inlined kernels: their statements in all, which bound the time to compile, and the stack of each.
_INLINED_STATEMENTS, _INLINED_SCRATCH_BYTES = 2000, 256
_JUMPS = (Opcode.BRANCH, Opcode.LOOP, Opcode.WHILE, Opcode.NEXT)
_WITHOUT_TARGET = (Opcode.LAUNCH, Opcode.NEST, Opcode.WRITE, Opcode.BRANCH, Opcode.WHILE)
_STATUS: Operand = Base.STATUS, Header.ZERO


@dataclass(frozen=True, eq=False)
class Nesting:
    """A loop that gets a kernel. Inside one, a loop that threads may share has a kernel of its own."""

    loop: Loop
    sharing: Sharing | None
    # The launches that are not left to such an inner kernel.
    launches: list[int]


def nests_of(plan: Plan, target: Target, guards: Guards) -> list[Nesting]:
    nests: list[Nesting] = []
    for loop in () if target.machine.is_gpu else plan.loops:
        around = [each for each in nests if loop.launches.start in each.loop.launches]
        if any(each.sharing for each in around) or not _suits_a_kernel(plan, loop, is_inner=bool(around)):
            continue
        sharing = None if _may_alias(plan, loop) else sharing_of(plan, loop, guards, may_fail=not around)
        if sharing or not around:
            nests.append(Nesting(loop, sharing, list(loop.launches)))
            for outer in around:
                outer.launches[:] = [each for each in outer.launches if each not in loop.launches]
    return nests


def _suits_a_kernel(plan: Plan, loop: Loop, is_inner: bool) -> bool:
    inside = plan.loops_within(loop)
    if loop.is_preheader or not 0 < len(loop.launches) <= _MOST_LAUNCHES:
        return False
    # Inside a nest, addresses that rotate would hide from the inner loops that their arrays are apart.
    if any(each.counter is None or (each.rotations and len(inside) > 1) for each in inside):
        return False
    # An innermost loop of small steps is seldom worth threads, and often too short to be worth a call.
    works = (each.work for number in loop.launches for each in plan.launches[number].passes)
    return not is_inner or len(inside) > 1 or not all(map(_is_small, works))


def _is_small(work: object) -> bool:
    return isinstance(work, int) and work <= _INLINED_WORK


def _may_alias(plan: Plan, loop: Loop) -> bool:
    """An address may point anywhere if it rotates in the nest, or is a cursor of a scan loop."""
    around = (each for each in plan.loops if loop.launches.start in each.launches)
    return bool(loop.rotations) or any(each.counter is None for each in around)


def compile_nest(
    plan: Plan,
    nesting: Nesting,
    instructions: Sequence[Instruction],
    literals: Mapping[int, int],
    place_of: Callable[[Storage], Operand],
    counts: Collection[int],
    target: Target,
) -> tuple[Image, list[Operand]]:
    """The kernel, and the operands that it takes. `literals` are the table's known words, and `counts` the
    variables that an error needs."""
    memories = _memories(plan, nesting, instructions, place_of)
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
    are_apart, is_shared = not _may_alias(plan, nesting.loop), nesting.sharing is not None
    assert not is_shared or (steps[0].opcode, steps[0].immediate) == (Opcode.LOOP, len(steps))
    nest = Nest(tuple(steps), tuple(given.values()), are_apart, shown, is_shared)
    image = _image(nest, _small_steps(plan, nesting.launches, steps), target)
    return image, [operand for operand, each in given.items() if not each.is_private]


def _memories(
    plan: Plan, nesting: Nesting, instructions: Sequence[Instruction], place_of: Callable[[Storage], Operand]
) -> dict[Operand, Given]:
    """How the nest uses each address. Values that share a slot of the arena have the same."""
    loop = nesting.loop
    outer = {place_of(each) for each in (*loop.cursors, *loop.kept, loop.condition) if each}
    # For each access, the bytes from the address within which it stays, or 0 if those may be many.
    reaches: dict[Operand, set[int]] = defaultdict(set)
    written: set[Operand] = set()
    for number in loop.launches:
        stage = plan.reports[number].stage
        # A schedule of its own may touch more than the terms show.
        terms = () if stage.opaque() else walk(stage.stores)
        for storage in (each for each in plan.launches[number].arguments if isinstance(each, Storage)):
            accesses = [each for each in terms if each.detail is storage]
            reaches[place_of(storage)].update(map(_reach, accesses) if accesses else [0])
            written.update(place_of(storage) for each in accesses if each.kind == "store")
    for each in instructions:
        if each.opcode in (Opcode.READ, Opcode.WRITE):
            reaches[each.operands[0]].add(INT64.itemsize if each.opcode == Opcode.READ else 0)
    # A thread's copy would overwrite the elements of the others.
    uncopied = reaches if _may_alias(plan, loop) else written & outer if nesting.sharing else ()
    return {
        place: Given(
            0, True, 0 if place in uncopied or 0 in found else max(found), place in written, place in outer
        )
        for place, found in reaches.items()
    }


def _reach(access: Term) -> int:
    is_first = access.integers == (0,) and access.detail.constant is None
    return small_size(access.detail) or access.dtype.itemsize * is_first


def _small_steps(plan: Plan, launches: Sequence[int], steps: Sequence[Step]) -> dict[int, Stage]:
    """The stages that are small at all sizes, by the number of their step. Inner loops come first."""
    stages = (plan.reports[number].stage for number in launches for _ in plan.launches[number].passes)
    numbers = (number for number, each in enumerate(steps) if each.opcode == Opcode.LAUNCH)
    loops = [range(number, each.immediate) for number, each in enumerate(steps) if each.opcode == Opcode.LOOP]
    found = sorted(
        zip(numbers, stages, strict=True), key=lambda each: -sum(each[0] in loop for loop in loops)
    )
    return {
        number: stage
        for number, stage in found
        if _is_small(steps[number].operands[2]) and not stage.opaque()
    }


def _image(nest: Nest, stages: Mapping[int, Stage], target: Target) -> Image:
    def text() -> str:
        return render_nest(nest, dict(_inlined(stages, target)))

    if "kernels" in debug.steps():
        debug.show("kernel for a loop nest", text())
    if "asm" in debug.steps():
        from inloco._llvm.codegen import assembly

        debug.show("assembly for a loop nest", assembly(text(), target))
    signatures = {number: stage.signature()[0] for number, stage in stages.items()}
    return engine.image_by_key(cache.key_of(nest, signatures, target), text, target)


def _inlined(stages: Mapping[int, Stage], target: Target) -> Iterator[tuple[int, ir.Kernel]]:
    room = _INLINED_STATEMENTS
    for number, stage in stages.items():
        kernel = schedule_of(stage, target).kernel
        scratch, length = sum(each.scratch_bytes for each in kernel.local_buffers), _length(kernel.body)
        if not kernel.routines and scratch <= _INLINED_SCRATCH_BYTES and length <= room:
            room -= length
            yield number, kernel


def _length(statements: Sequence[ir.Statement]) -> int:
    loops = (each.body for each in statements if isinstance(each, ir.Loop))
    branches = (each.taken + each.otherwise for each in statements if isinstance(each, ir.Branch))
    return len(statements) + sum(map(_length, (*loops, *branches)))
