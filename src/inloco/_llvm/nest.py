"""A loop nest's instructions as LLVM text, with the kernels of its small steps inlined.

The text does what the interpreter would do with those instructions. `_compiler/runner/nest.ll` calls it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from inloco._artifact.image import KERNEL_ENTRY
from inloco._artifact.instructions import WORK_PER_THREAD, Opcode, Outcome
from inloco._kernel.ir import Kernel
from inloco._llvm.render import ALL_PASSES, definition, module

# The clock is read after so many steps. A call counts as a step for every 16 of its operations.
_WATCHED_STEPS, _WORK_SHIFT = 1 << 16, 4
# Words of a run.
_LAUNCH_STEP, _LAUNCH_NEST, _IS_STOPPED, _UNWATCHED, _VARIABLES = range(5)
_CALLS = (Opcode.LAUNCH, Opcode.NEST)
_ARITHMETIC = {Opcode.ADD: "add", Opcode.MULTIPLY: "mul"}
_EXTREMES = {Opcode.MAXIMUM: "smax", Opcode.MINIMUM: "smin"}
_COMPARISONS = {Opcode.AT_LEAST: "sge", Opcode.EQUAL: "eq"}
_DECLARATIONS = (
    "declare i64 @llvm.smax.i64(i64, i64)",
    "declare i64 @llvm.smin.i64(i64, i64)",
    "declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)",
    # Unrolling for an unknown length slows a short loop, and a long one has little to gain.
    "!4 = distinct !{!4, !5}",
    '!5 = !{!"llvm.loop.unroll.runtime.disable"}',
)


class Given(NamedTuple):
    """One of the operands of the nest's own instruction."""

    number: int
    is_address: bool = False
    # If not 0, all accesses are within so many bytes from this address, and the nest has a copy of those.
    copied_bytes: int = 0
    is_written: bool = False
    # Whether its contents come from before the nest, or are needed after it.
    is_outer: bool = False

    @property
    def is_private(self) -> bool:
        """Whether the nest needs no address for it, so that each thread has its own."""
        return bool(self.copied_bytes) and not self.is_outer


class Local(NamedTuple):
    """A variable that the nest sets."""

    variable: int


Operand = int | Given | Local


class Step(NamedTuple):
    """An instruction. The immediate of a jump is the number of the step that it leads to."""

    opcode: int
    target: Local | None
    immediate: int
    operands: tuple[Operand, ...]


class Nest(NamedTuple):
    steps: tuple[Step, ...]
    # The first is the address of the status words.
    given: tuple[Given, ...]
    # Whether no two addresses lead to the same memory, where that is written.
    are_apart: bool
    # After a failure, each of these variables of the run gets the value of its local.
    shown: tuple[tuple[int, Local], ...]
    # Whether the first step is a loop of which a call takes only the steps from `begin` to `end`.
    is_shared: bool


def render_nest(nest: Nest, inlined: Mapping[int, Kernel]) -> str:
    """A module with the nest's kernel. `inlined` has the kernels of some launches, by their step."""
    declarations = dict.fromkeys(_DECLARATIONS)
    steps = [definition(kernel, declarations, f"step{number}") for number, kernel in inlined.items()]
    # LLVM makes the most of `noalias` on a function's parameters, so the loops have a function of their own.
    pointer = "ptr noalias" if nest.are_apart else "ptr"
    given, rest = [each for each in nest.given if not each.is_private], "i64 %begin, i64 %end, ptr %run"
    parameters = [f"{pointer if each.is_address else 'i64'} %g{each.number}" for each in given]
    signature = f"i64 @loops({', '.join([*parameters, rest])})"
    entry = [
        f"%p{each.number} = getelementptr i64, ptr %given, i64 {position}\n"
        f"%g{each.number} = load {'ptr' if each.is_address else 'i64'}, ptr %p{each.number}"
        for position, each in enumerate(given)
    ]
    lines = [
        *(f"define internal {signature} noinline #0 {{", *_Writer(nest, inlined).lines, "}"),
        *(f"define i64 @{KERNEL_ENTRY}(ptr %given, {rest}) #0 {{", *entry),
        *(f"%outcome = call {signature}", "ret i64 %outcome", "}"),
    ]
    return ALL_PASSES + module([*steps, *lines], declarations)


class _Writer:
    """Variables and copies are on the stack, from where LLVM promotes them to registers."""

    def __init__(self, nest: Nest, inlined: Mapping[int, Kernel]) -> None:
        self._steps, self._inlined, self._status = nest.steps, inlined, nest.given[0]
        self._is_shared, self._names = nest.is_shared, count()
        copied = [each for each in nest.given if each.copied_bytes]
        targets = dict.fromkeys(each.target for each in nest.steps if each.target is not None)
        launches = {number: each for number, each in enumerate(nest.steps) if each.opcode in _CALLS}
        self._can_fail = any(map(self._has_checks, nest.steps))
        calls = [len(each.operands) for number, each in launches.items() if number not in inlined]
        self.lines = [
            *(f"%{name} = alloca i64" for name in ("unwatched", "site", "outcome")),
            *(f"%x{each.variable} = alloca i64" for each in targets),
            *(f"%s{each.number} = alloca [{each.copied_bytes} x i8], align 8" for each in copied),
            *(
                f"%g{each.number} = alloca [{each.copied_bytes} x i8], align 8"
                for each in copied
                if each.is_private
            ),
            *(f"%words{number} = alloca [{len(launches[number].operands)} x i64]" for number in inlined),
            f"%words = alloca [{max(calls, default=1)} x i64]",
        ]
        self._store(self._load(self._word(_UNWATCHED)), "%unwatched")
        self._store(Outcome.DONE, "%outcome")
        self._copy(filter(lambda each: each.is_outer, copied), is_inward=True)
        self._read_site()
        if not self._can_fail:
            # What failed before the nest is to blame, unless something that does not depend on the nest is.
            self._go_on_if(self._is_sound(), "exit")
        for number, step in enumerate(nest.steps):
            self._start(f"at{number}")
            self._step(number, step)
        self._start(f"at{len(nest.steps)}")
        self._start("exit")
        self._copy((each for each in copied if each.is_outer and each.is_written), is_inward=False)
        self._store(self._load("%unwatched"), self._word(_UNWATCHED))
        if self._can_fail:
            variables = self._pointer(_VARIABLES)
            for variable, local in nest.shown:
                self._store(
                    self._integer(local), self._new(f"getelementptr i64, ptr {variables}, i64 {variable}")
                )
        self.lines.append(f"ret i64 {self._load('%outcome')}")
        for label, outcome in (("failed", Outcome.FAILED_CHECK), ("interrupted", Outcome.INTERRUPTED)):
            self.lines += f"{label}:", f"store i64 {outcome}, ptr %outcome", "br label %exit"

    def _new(self, text: str) -> str:
        self.lines.append(f"{(name := f'%t{next(self._names)}')} = {text}")
        return name

    def _load(self, pointer: str) -> str:
        return self._new(f"load i64, ptr {pointer}, align 1")

    def _store(self, value: str | int, pointer: str) -> None:
        self.lines.append(f"store i64 {value}, ptr {pointer}")

    def _extreme(self, name: str, left: str | int, right: str | int) -> str:
        return self._new(f"call i64 @llvm.{name}.i64(i64 {left}, i64 {right})")

    def _start(self, label: str) -> None:
        self.lines += f"br label %{label}", f"{label}:"

    def _go_on_if(self, condition: str, otherwise: str) -> None:
        label = f"on{next(self._names)}"
        self.lines += f"br i1 {condition}, label %{label}, label %{otherwise}", f"{label}:"

    def _leave_if(self, condition: str, label: str, hint: str = "") -> None:
        rest = f"on{next(self._names)}"
        self.lines += f"br i1 {condition}, label %{label}, label %{rest}{hint}", f"{rest}:"

    def _integer(self, operand: Operand) -> str:
        if isinstance(operand, int):
            return str(operand)
        if isinstance(operand, Given) and operand.is_address:
            return self._new(f"ptrtoint ptr %g{operand.number} to i64")
        return self._load(f"%x{operand.variable}") if isinstance(operand, Local) else f"%g{operand.number}"

    def _address(self, operand: Operand) -> str:
        assert isinstance(operand, Given)
        return f"%{'s' if operand.copied_bytes else 'g'}{operand.number}"

    def _copy(self, copied: Iterable[Given], is_inward: bool) -> None:
        """Between their memory and their registers. Unlike a load, this leaves their types open."""
        for each in copied:
            ends = ", ".join(f"ptr %{kind}{each.number}" for kind in ("sg" if is_inward else "gs"))
            self.lines.append(f"call void @llvm.memcpy.p0.p0.i64({ends}, i64 {each.copied_bytes}, i1 false)")

    def _read_site(self) -> None:
        self._store(self._load(self._address(self._status)), "%site")

    def _is_sound(self) -> str:
        return self._new(f"icmp eq i64 {self._load('%site')}, 0")

    def _step(self, number: int, step: Step) -> None:
        target, jump = f"%x{step.target and step.target.variable}", f"at{step.immediate}"
        match step.opcode:
            case Opcode.LAUNCH | Opcode.NEST:
                self._launch(number, step)
            case Opcode.READ:
                self._store(self._load(self._address(step.operands[0])), target)
            case Opcode.WRITE:
                self._store(self._integer(step.operands[1]), self._address(step.operands[0]))
            case Opcode.BRANCH | Opcode.WHILE:
                self._go_on_if(self._new(f"icmp ne i64 {self._integer(step.operands[0])}, 0"), jump)
            case Opcode.LOOP:
                self._loop(number, target, step)
            case Opcode.NEXT:
                self._next(step.immediate - 1, target)
            case _:
                self._store(self._calculate(step.opcode, *map(self._integer, step.operands)), target)

    def _calculate(self, opcode: int, left: str, right: str) -> str:
        if opcode in _ARITHMETIC:
            return self._new(f"{_ARITHMETIC[opcode]} i64 {left}, {right}")
        if opcode in _EXTREMES:
            return self._extreme(_EXTREMES[opcode], left, right)
        if opcode in _COMPARISONS:
            return self._new(
                f"zext i1 {self._new(f'icmp {_COMPARISONS[opcode]} i64 {left}, {right}')} to i64"
            )
        assert opcode == Opcode.DIVIDE, f"no LLVM form for opcode {opcode}"
        # For n < 0, the floor of n / d is ~(~n / d).
        sign, divisor = self._new(f"ashr i64 {left}, 63"), self._extreme("smax", right, 1)
        quotient = self._new(f"udiv i64 {self._new(f'xor i64 {left}, {sign}')}, {divisor}")
        return self._new(f"xor i64 {quotient}, {sign}")

    # Loops

    def _is_simple(self, loop: int) -> bool:
        """Whether its steps are all inlined, and only a failure can end it early."""
        return all(
            number in self._inlined or self._steps[number].opcode not in (*_CALLS, Opcode.LOOP, Opcode.WHILE)
            for number in range(loop + 1, self._steps[loop].immediate)
        )

    def _has_strips(self, loop: int) -> bool:
        """A simple loop looks for Ctrl-C between strips of steps. Having no call, a strip may vectorise."""
        (steps,) = self._steps[loop].operands
        return self._is_simple(loop) and not (isinstance(steps, int) and steps <= _WATCHED_STEPS)

    def _span(self, loop: int) -> tuple[str, str]:
        is_shared = self._is_shared and loop == 0
        return ("%begin", "%end") if is_shared else ("0", self._integer(self._steps[loop].operands[0]))

    def _loop(self, number: int, counter: str, step: Step) -> None:
        begin, end = self._span(number)
        self._store(begin, counter)
        self._go_on_if(self._new(f"icmp slt i64 {begin}, {end}"), f"at{step.immediate}")
        if self._has_strips(number):
            self._start(f"strip{number}")
            left = self._new(f"sub nsw i64 {end}, {(first := self._load(counter))}")
            self.lines.append(f"%length{number} = call i64 @llvm.smin.i64(i64 {left}, i64 {_WATCHED_STEPS})")
            self.lines.append(f"%end{number} = add nsw i64 {first}, %length{number}")

    def _next(self, loop: int, counter: str) -> None:
        following, (_, steps) = self._new(f"add nuw nsw i64 {self._load(counter)}, 1"), self._span(loop)
        head, after = f"at{loop + 1}", f"at{self._steps[loop].immediate}"
        if self._can_fail:
            self._go_on_if(self._is_sound(), after)
        self._store(following, counter)
        if self._is_simple(loop):
            end = f"%end{loop}" if self._has_strips(loop) else steps
            self._leave_if(self._new(f"icmp ne i64 {following}, {end}"), head, ", !llvm.loop !4")
            self._spend(f"%length{loop}" if self._has_strips(loop) else steps)
            if not self._has_strips(loop):
                return
            head = f"strip{loop}"
        self._go_on_if(self._new(f"icmp slt i64 {following}, {steps}"), after)
        is_due = self._new(f"icmp ugt i64 {self._spend(1)}, {_WATCHED_STEPS}")
        self.lines += f"br i1 {is_due}, label %watch{loop}, label %{head}, !prof !0", f"watch{loop}:"
        self._store(0, "%unwatched")
        is_interrupted = self._new(f"call i1 {self._pointer(_IS_STOPPED)}(ptr %run) cold")
        self.lines += f"br i1 {is_interrupted}, label %interrupted, label %{head}", f"unreached{loop}:"

    def _spend(self, steps: str | int) -> str:
        self._store(spent := self._new(f"add i64 {self._load('%unwatched')}, {steps}"), "%unwatched")
        return spent

    def _word(self, number: int) -> str:
        return self._new(f"getelementptr i64, ptr %run, i64 {number}")

    def _pointer(self, number: int) -> str:
        return self._new(f"load ptr, ptr {self._word(number)}")

    # Launches

    def _has_checks(self, step: Step) -> bool:
        return step.opcode == Opcode.LAUNCH and self._status in step.operands

    def _launch(self, number: int, step: Step) -> None:
        if self._can_fail and step.opcode == Opcode.LAUNCH:
            # After a failure the run goes on for as long as something earlier may yet be to blame.
            rank = self._new(f"sub i64 {self._load('%site')}, 1")
            self._leave_if(self._new(f"icmp ult i64 {rank}, {step.immediate - 1}"), "failed", ", !prof !0")
        units = self._integer(step.operands[1])
        self._go_on_if(self._new(f"icmp ne i64 {units}, 0"), f"at{number + 1}")
        if number in self._inlined:
            self._fill(words := f"%words{number}", step.operands[3:], is_inlined=True)
            self.lines.append(f"call void @step{number}(ptr {words}, i64 0, i64 {units})")
        else:
            self._call(number, step, units)
        if self._has_checks(step):
            self._read_site()

    def _call(self, number: int, step: Step, units: str) -> None:
        """Directly, unless the pool may find its work worth threads."""
        operands, is_nest = step.operands, step.opcode == Opcode.NEST
        copied = [
            each for each in operands if isinstance(each, Given) and each.copied_bytes and each.is_written
        ]
        self._copy(copied, is_inward=False)
        self._fill("%words", operands, is_inlined=False)
        work = self._integer(operands[2])
        self._spend(self._new(f"lshr i64 {work}, {_WORK_SHIFT}"))
        if is_nest:
            self._store(self._load("%unwatched"), self._word(_UNWATCHED))
        self._go_on_if(self._new(f"icmp slt i64 {work}, {2 * WORK_PER_THREAD}"), f"shared{number}")
        kernel = self._new(f"inttoptr i64 {self._integer(operands[0])} to ptr")
        arguments = self._new("getelementptr i64, ptr %words, i64 3")
        self._invoke(is_nest, f"{kernel}(ptr {arguments}, i64 0, i64 {units}{', ptr %run' * is_nest})")
        self.lines += f"br label %called{number}", f"shared{number}:"
        self._invoke(
            is_nest, f"{self._pointer(_LAUNCH_NEST if is_nest else _LAUNCH_STEP)}(ptr %run, ptr %words)"
        )
        self._start(f"called{number}")
        self._copy(copied, is_inward=True)

    def _invoke(self, is_nest: bool, call: str) -> None:
        """An inner nest has no checks, but looks for Ctrl-C."""
        if is_nest:
            outcome = self._new(f"call i64 {call}")
            self._store(self._load(self._word(_UNWATCHED)), "%unwatched")
            self._go_on_if(self._new(f"icmp eq i64 {outcome}, {Outcome.DONE}"), "interrupted")
        else:
            self.lines.append(f"call void {call}")

    def _fill(self, words: str, operands: Sequence[Operand], is_inlined: bool) -> None:
        for position, each in enumerate(operands):
            word = self._new(f"getelementptr i64, ptr {words}, i64 {position}")
            if isinstance(each, Given) and each.is_address:
                address = self._address(each) if is_inlined else f"%g{each.number}"
                self.lines.append(f"store ptr {address}, ptr {word}")
            else:
                self._store(self._integer(each), word)
