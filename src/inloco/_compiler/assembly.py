"""The compiler's last step: a plan becomes an artifact."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from itertools import accumulate
from typing import Any

from inloco._artifact.artifact import Artifact
from inloco._artifact.checks import Check, Iteration
from inloco._artifact.instructions import BRIEF_WORK, DEVICE_ALIGNMENT, Base, Header, Opcode, Operand
from inloco._base.guards import Guards
from inloco._base.memory import LINE_BYTES
from inloco._base.symbolic import (
    Integer,
    Symbol,
    extent_of,
    is_counted,
    product,
    step,
    substitute,
    total,
)
from inloco._base.target import Target
from inloco._compiler import profiling
from inloco._compiler.arena import laid_out
from inloco._compiler.assembler import Assembler
from inloco._compiler.bands import Chain
from inloco._compiler.explanation import explanation
from inloco._compiler.nests import Nesting, compile_nest, nests_of
from inloco._compiler.plan import Loop, Plan
from inloco._compiler.rows import FIRST_ROW, IMAGE, ROW_COUNT
from inloco._compiler.runner import runner_image
from inloco._schedule.addresses import PASS, STATUS, WORKSPACE, Argument
from inloco._schedule.stage import Storage

# What a step of a loop costs besides its kernels, in operations on elements.
_STEP_WORK = 1000
# A loop on a thread of its own does not look for Ctrl-C, so it must end within a second or two.
_UNWATCHED_WORK = 1 << 33
# A step with less work gains little from more threads.
_SHARED_STEP_WORK = 1 << 20


def assemble(plan: Plan, target: Target, guards: Sequence[Guards], arrays: int) -> Artifact:
    """The artifact serves the sizes for which all the `guards` hold. No code is loaded or run.

    The plan has so many `arrays`. If it has counts, a run takes one more, and writes them to it.
    """
    artifact = _Assembly(plan, target, guards, arrays).artifact
    profiling.keep(artifact, plan)
    return artifact


class _Assembly:
    def __init__(self, plan: Plan, target: Target, guards: Sequence[Guards], arrays: int) -> None:
        self._plan, self._record = plan, Base.FIRST_ARRAY + arrays
        self._counts, self._upper_bound = guards[-1].counts, guards[-1].upper_bound
        self._lasting = guards[-1].lasting_counts
        self._stored = {each.count for each in plan.reports} | guards[-1].local_counts
        launches = [each for launch in plan.launches for each in launch.variants]
        used: list[Any] = [each for launch in launches for each in launch.arguments]
        used += [each for loop in plan.loops for cursor in loop.cursors for each in cursor.blocks]
        used += [loop.flag.storage for loop in plan.loops if loop.flag]
        used += [loop.condition for loop in plan.loops]
        checks = sorted(dict.fromkeys(each for each in used if isinstance(each, Check)), key=_order)
        self._sites = {check: site for site, check in enumerate(checks, 1)}
        lowest = [min(self._sites_in(each.arguments), default=len(checks) + 1) for each in plan.launches]
        self._lowest_from = list(accumulate(reversed(lowest), min))[::-1]
        kernels: list[Any] = list(dict.fromkeys(each.code for each in launches))
        # A nest's kernel takes the place of its `Nesting` in this list, once it is compiled.
        self._nests = {id(each.loop): each for each in nests_of(plan, target, guards[-1])}
        self._kernels, self._target = kernels, target
        kernels += self._nests.values()
        held = (each.constant for each in used if isinstance(each, Storage))
        constants = list({id(each): each for each in held if each is not None}.values())
        self._addresses = {
            key: word for word, key in enumerate([*kernels, *map(id, constants)], Header.WORDS)
        }
        derived = {count: limits for count, limits in self._counts.items() if count not in self._stored}
        self._assembler = assembler = Assembler(len(self._addresses), derived)
        for each in guards:
            for opcode, answers in ((Opcode.EQUAL, each.zeros), (Opcode.AT_LEAST, each.signs)):
                for size, answer in answers.items():
                    # With the constant on the other side, `size <= 2**63` does not overflow.
                    bound = -size.terms.get((), 0)
                    left, right = map(assembler.word, (size + bound, bound))
                    assembler.guard(assembler.apply(opcode, left, right), answer)
        self._places: dict[Storage, Operand] = {STATUS: (Base.STATUS, Header.ZERO)}
        self._chains = {each.launches.start: each for each in plan.chains}
        self._divisions = {start: each.division(assembler) for start, each in self._chains.items()}
        self._lay_out_arena(DEVICE_ALIGNMENT if target.machine.is_gpu else LINE_BYTES)
        self._work: list[Integer] = []
        self._loops = deque(plan.loops)
        self._variables: dict[Symbol, int] = {}
        self._pieces = [0]
        for covered in plan.pieces():
            self._emit(covered)
            self._pieces.append(assembler.position)
        assembler.publish(Header.WORK, assembler.word(total(map(self._most, self._work))))
        self.artifact = Artifact(
            *assembler.finish(),
            self._pieces,
            assembler.parameters,
            self._lasting,
            kernels,
            constants,
            checks,
            None if target.machine.is_gpu else runner_image(target),
            bool(checks or plan.loops),
            len(plan.launches),
            explanation(plan),
            *((self._variables, derived, self._iterations()) if checks else ()),
        )

    def _iterations(self) -> dict[int, list[Iteration]]:
        """No iteration is to blame for what an input or a constant holds."""
        found: dict[int, list[Iteration]] = {}
        for loop in self._plan.loops:
            used = {each for number in loop.launches for each in self._plan.launches[number].arguments}
            for check in (each for each in self._sites if each in used):
                if loop.iteration and getattr(check, "role", None) not in ("input", "constant"):
                    found.setdefault(self._sites[check], []).append(loop.iteration)
        return found

    def _sites_in(self, arguments: Iterable[Argument]) -> Iterator[int]:
        return (self._sites[each] for each in arguments if isinstance(each, Check))

    def _most(self, size: Integer) -> Integer:
        """Its upper bound, which in a loop of no steps could be negative."""
        return self._assembler.greatest(self._upper_bound(size), 0) if is_counted(size) else size

    def _lay_out_arena(self, alignment: int) -> None:
        """After the slots comes the workspace, which a kernel or a chain has while it runs."""
        assembler, divisions = self._assembler, self._divisions.values()
        starts, end = laid_out(self._plan.slots, lambda each: self._most(each.size), alignment, assembler)
        self._places |= {each: (Base.ARENA, assembler.word(start)) for each, start in starts.items()}
        self._places[WORKSPACE] = Base.ARENA, assembler.word(end)
        # A task has the same memory in every chain, so that its lines stay with its core.
        self._task_bytes = assembler.greatest(0, *(each.bytes * step(each.tasks - 2) for each in divisions))
        workspace = assembler.greatest(
            *(self._upper_bound(each.workspace) for each in self._plan.launches),
            *((each.tasks - 1) * self._task_bytes + each.bytes for each in divisions),
            0,
        )
        assembler.publish(Header.SCRATCH_BYTES, assembler.word(end + workspace))

    def _emit(self, launches: range) -> None:
        number = launches.start
        while number < launches.stop:
            if self._loops and self._loops[0].launches.start == number:
                loop = self._loops.popleft()
                if loop.is_paired:
                    first, loop = loop, self._loops.popleft()
                    self._pair([first, loop])
                elif nest := self._nests.get(id(loop)):
                    self._nest(nest)
                else:
                    self._loop(loop)
                number = loop.launches.stop
            elif chain := self._chains.get(number):
                self._chain(chain)
                number = chain.launches.stop
            else:
                self._launch(number, self._counted_extents(number))
                self._work.append(self._work_of(number))
                if (report := self._plan.reports[number]).count is not None:
                    self._count(report.count, *report.stage.storages("store"))
                number += 1

    def _counted_extents(self, number: int) -> list[Integer]:
        return list(filter(is_counted, map(extent_of, self._plan.reports[number].stage.variables)))

    def _work_of(self, number: int) -> Integer:
        return total(run.work for launch in self._plan.launches[number].variants for run in launch.passes)

    def _launch(
        self, number: int, extents: Sequence[Integer], given: Mapping[Symbol, Integer] | None = None
    ) -> None:
        """A kernel may rely on its loops having steps, so it has no units if one of `extents` has none."""
        assembler, piece = self._assembler, len(self._pieces) - 1
        for launch in self._plan.launches[number].variants:
            for done, run in enumerate(launch.passes, 1):
                known = {PASS: len(launch.passes) - done, **(given or {})}
                units, *arguments = (
                    each if isinstance(each, Storage | Check) else substitute(each, known)
                    for each in (run.units, run.work, *launch.arguments)
                )
                factors: list[Any] = [units, *(step(each - 1) for each in extents)]
                operands = [
                    (Base.ZERO, self._addresses[launch.code]),
                    assembler.holding(
                        reduce(partial(assembler.apply, Opcode.MULTIPLY), map(assembler.word, factors))
                    ),
                    *map(self._operand, arguments),
                ]
                assembler.emit(Opcode.LAUNCH, piece, operands, self._lowest_from[number])

    def _chain(self, chain: Chain) -> None:
        """A parallel loop over the bands of all images. Each task has its own memory for a band."""
        assembler, images = self._assembler, chain.links[0].rows.images
        atom, least, greatest = assembler.atom, assembler.least, assembler.greatest
        grains, bands, tasks, starts, _ = self._divisions[chain.launches.start]
        work = images * total(
            substitute(self._work_of(number), {ROW_COUNT: extent_of(link.rows.row)})
            for number, link in zip(chain.launches, chain.links, strict=True)
        )
        self._work.append(work)
        operands = tasks, work, images * bands, self._record, len(self._pieces) - 1
        with assembler.parallel(list(map(assembler.operand, operands))) as (counter, task):
            image = atom(counter // bands) if images != 1 else 0
            band = atom(counter - image * bands)
            top, bottom = (atom(each * grains // bands) for each in (band, band + 1))
            for number, link in zip(chain.launches, chain.links, strict=True):
                assert self._plan.launches[number].workspace == 0, "the bands lie there"
                first = greatest(top * link.rate - link.above, 0)
                count = atom(least(bottom * link.rate + link.below, extent_of(link.rows.row)) - first)
                for storage, strides in link.kept.items():
                    # Kernels address the whole tensor, so that is taken to start before the band.
                    start = (
                        task * self._task_bytes
                        + starts[storage]
                        - image * strides.image
                        - first * strides.row
                    )
                    self._places[storage] = (variable := assembler.new_variable()), Header.ZERO
                    assembler.emit(Opcode.ADD, variable, [self._places[WORKSPACE], assembler.operand(start)])
                self._launch(number, [count], {IMAGE: image, FIRST_ROW: first, ROW_COUNT: count})

    def _loop(self, loop: Loop) -> None:
        assembler = self._assembler
        counter, steps = assembler.new_variable(), assembler.operand(loop.steps)
        outside, self._work = self._work, [_STEP_WORK]
        homes = {block: self._operand(block) for each in loop.rotations for block in each.blocks}
        for block, home in homes.items():
            self._places[block] = self._copy(home)
        with ExitStack() as ends:
            if loop.flag is not None:
                word = self._read(loop.flag.storage)
                if not loop.flag.truth:
                    assembler.emit(Opcode.EQUAL, word[0], [word, assembler.operand(0)])
                ends.enter_context(assembler.skipping(Opcode.BRANCH, 0, word))
            head = ends.enter_context(assembler.skipping(Opcode.LOOP, counter, steps))
            if loop.counter is not None:
                self._define(loop.counter, counter)
            if loop.condition:
                ends.enter_context(assembler.skipping(Opcode.WHILE, 0, self._read(loop.condition)))
            for each in loop.cursors:
                if not each.moves:
                    self._places[each] = self._operand(each.odd)
                    continue
                aim = map(self._operand, (each.first or 0, each.odd, each.even, each.start, each.stride))
                self._places[each] = (variable := assembler.new_variable()), Header.ZERO
                assembler.emit(Opcode.AIM, variable, [(counter, Header.ZERO), steps, *aim])
            repeated = loop.launches.stop - len(loop.rotations)
            self._emit(range(loop.launches.start, repeated))
            for rotation in loop.rotations:
                self._rotate([self._places[each] for each in rotation.blocks])
            if loop.moving_states:
                ends.enter_context(assembler.skipping(Opcode.WHILE, 0, self._read(loop.moving_states[0])))
            assembler.emit_jump_back(Opcode.NEXT, counter, steps, head)
        self._places |= {each.odd: self._places[each] for each in loop.moving_states}
        for number, rotation in enumerate(loop.rotations, repeated):
            for block, end in zip(rotation.blocks, rotation.ends, strict=True):
                self._places[end], self._places[block] = self._places[block], homes[block]
            self._launch(
                number, [assembler.named(counter) % len(rotation.blocks), *self._counted_extents(number)]
            )
        # It only matters whether a run is brief, and the product could overflow.
        factors = self._most(loop.steps), total(map(self._most, self._work))
        self._work = [*outside, product(assembler.least(each, BRIEF_WORK) for each in factors)]

    def _copy(self, operand: Operand) -> Operand:
        variable = self._assembler.new_variable()
        self._assembler.emit(Opcode.ADD, variable, [operand, self._assembler.operand(0)])
        return variable, Header.ZERO

    def _rotate(self, places: Sequence[Operand]) -> None:
        for (variable, _), following in zip(places, [*places[1:], self._copy(places[0])], strict=True):
            self._assembler.emit(Opcode.ADD, variable, [following, self._assembler.operand(0)])

    def _define(self, count: Symbol, variable: int) -> None:
        self._assembler.define(count, variable)
        self._variables[count] = variable

    def _nest(self, nest: Nesting) -> None:
        assembler, loop = self._assembler, nest.loop
        units, work = assembler.operand(1), assembler.operand(0)
        if nest.sharing:
            steps, threads = assembler.greatest(loop.steps, 0), assembler.named(Header.THREADS)
            # With few steps, the threads are better spent inside each.
            is_shared = step(assembler.least(*nest.sharing.margins, steps - threads))
            units = assembler.operand(steps)
            work = assembler.operand(is_shared * steps * assembler.atom(nest.sharing.work))
        with assembler.diverting() as instructions:
            self._loop(loop)
        counts = self._variables.values()
        image, given = compile_nest(
            self._plan, nest, instructions, assembler.literals, self._operand, counts, self._target
        )
        self._kernels[self._kernels.index(nest)] = image
        kernel = Base.ZERO, self._addresses[nest]
        assembler.emit(Opcode.NEST, len(self._pieces) - 1, [kernel, units, work, *given])

    def _pair(self, loops: Sequence[Loop]) -> None:
        """The sizes and threads decide if they run side by side or in turn, so both ways are written."""
        assembler, launches = self._assembler, self._plan.launches
        needs_workspace = any(launches[each].workspace != 0 for loop in loops for each in loop.launches)
        # There is only one workspace, and the prologue, which decides, knows no count.
        pays = 0 if needs_workspace or self._counts else self._side_by_side(loops)
        with assembler.skipping(Opcode.BRANCH, 0, assembler.operand(1 - pays)):
            for loop in loops:
                self._loop(loop)

    def _side_by_side(self, loops: Sequence[Loop]) -> Integer:
        """Gives each loop a thread, where that pays. The result is 1 if it does, and else 0."""
        assembler, steps, counted = self._assembler, loops[0].steps, len(self._work)
        threads = assembler.named(Header.THREADS)
        works = [assembler.atom(total(map(self._work_of, each.launches))) for each in loops]
        both, longer = total(works), assembler.greatest(*works)
        # In turn, all threads could share steps that are large. Their waits would cost about a quarter.
        is_quicker = assembler.greatest(
            step(_SHARED_STEP_WORK - longer), step(5 * both - 4 * longer * threads)
        )
        is_brief = step(_UNWATCHED_WORK - (longer + _STEP_WORK) * steps)
        pays = assembler.least(step(threads - 2), is_quicker, is_brief)
        operands = 2, both * steps, 2, self._record, len(self._pieces) - 1
        with (
            assembler.skipping(Opcode.BRANCH, 0, assembler.operand(pays)),
            assembler.parallel(list(map(assembler.operand, operands))) as (which, _),
        ):
            for loop, is_due in zip(loops, (1 - which, which), strict=True):
                with assembler.skipping(Opcode.BRANCH, 0, assembler.operand(is_due)):
                    self._loop(loop)
        # The other way counts the same work.
        del self._work[counted:]
        return pays

    def _count(self, count: Symbol, storage: Storage) -> None:
        """Sets a count that a kernel has stored. The caller gets it, and those up to the next such."""
        assembler = self._assembler
        # After a failed check a kernel may leave any number, and later ones must still keep within memory.
        value = assembler.greatest(assembler.named(self._read(storage)[0]), count.low or 0)
        self._define(count, assembler.word(assembler.least(*self._counts[count], value)))
        first = self._lasting.index(count) if count in self._lasting else len(self._lasting)
        for number, each in list(enumerate(self._lasting))[first:]:
            if each != count and each in self._stored:
                break
            place = self._record, assembler.word(8 * number)
            assembler.emit(Opcode.WRITE, 0, [place, assembler.operand(each)])

    def _read(self, storage: Storage) -> Operand:
        variable = self._assembler.new_variable()
        self._assembler.emit(Opcode.READ, variable, [self._operand(storage)])
        return variable, Header.ZERO

    def _operand(self, argument: Argument) -> Operand:
        if isinstance(argument, Check):
            return self._assembler.operand(self._sites[argument])
        if not isinstance(argument, Storage):
            return self._assembler.operand(argument)
        if argument in self._places:
            return self._places[argument]
        if argument.constant is not None:
            return Base.ZERO, self._addresses[id(argument.constant)]
        assert argument.position is not None
        return Base.FIRST_ARRAY + argument.position, Header.ZERO


def _order(check: Check) -> int:
    return check.order
