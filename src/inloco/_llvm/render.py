"""Kernel IR as LLVM text.

No instruction carries a fast-math flag: LLVM may neither contract nor reassociate, and keeps every
test for NaN. The text holds nothing that a user wrote.
"""

import struct
from collections.abc import Iterable
from functools import cache
from itertools import count

import numpy as np

from inloco._artifact.image import KERNEL_ENTRY
from inloco._base.dtypes import BOOL, DType
from inloco._kernel.ir import (
    Branch,
    Buffer,
    Instruction,
    Kernel,
    Loop,
    Statement,
    Value,
    Variable,
)
from inloco._llvm.linker import ROUTINES
from inloco._llvm.report import REPORT

# The first line of a kernel that `needs_few_passes`.
FEW_PASSES = "; few passes\n"
# That of a loop nest, whose loops no schedule has shaped.
ALL_PASSES = "; all passes\n"
# All arguments travel in registers, and the routine saves none.
_ROUTINE_CONVENTION = "preserve_nonecc"

# By operation: the spelling for floats, signed integers and unsigned integers.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "remainder": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
_COLUMN = {"f": 0, "i": 1, "u": 2, "b": 2}
_INTRINSICS = {
    "sqrt": "sqrt",
    "fma": "fma",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "rint": "roundeven",
    "count_ones": "ctpop",
}
# By the bytes of an operand's element, and its lanes.
_PAIR_MULTIPLIERS = {
    (1, 32): "avx2.pmadd.ub.sw",
    (1, 64): "avx512.pmaddubs.w.512",
    (2, 16): "avx2.pmadd.wd",
    (2, 32): "avx512.pmaddw.d.512",
}
# no-builtins stops LLVM from turning loops into calls to the C library, which we do not link. Windows
# may overwrite what lies past the stack pointer, so there is no red zone.
_ATTRIBUTES = (
    'nounwind noredzone "no-builtins" "probe-stack"="inline-asm" '
    '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
)


@cache
def _element(dtype: DType) -> str:
    if dtype.kind == "f":
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _type(value: Value | Variable) -> str:
    return _type_of(value.dtype, value.lanes)


@cache
def _type_of(dtype: DType, lanes: int) -> str:
    return _vector(_element(dtype), lanes)


def _suffix(value: Value) -> str:
    element = f"f{8 * value.dtype.itemsize}" if value.dtype.kind == "f" else _element(value.dtype)
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


def _literal(number: float, dtype: DType) -> str:
    if dtype.kind == "b":
        return "true" if number else "false"
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", dtype.type(number)).hex().upper()
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(number) + half) % (2 * half) - half)


def _name(value: Value) -> str:
    if value.constant is None:
        return f"%v{value.number}"
    element = _element(value.dtype)
    if isinstance(value.constant, tuple):
        return f"<{', '.join(f'{element} {_literal(each, value.dtype)}' for each in value.constant)}>"
    literal = _literal(value.constant, value.dtype)
    return literal if value.lanes == 1 else f"splat ({element} {literal})"


def _typed(value: Value) -> str:
    return f"{_type(value)} {_name(value)}"


def _base(buffer: Buffer) -> str:
    return f"%b{buffer.number}" if buffer.table is None else f"@table{buffer.number}"


def _passed(argument: Buffer | Value) -> str:
    return f"ptr {_base(argument)}" if isinstance(argument, Buffer) else _typed(argument)


class _Renderer:
    def __init__(self, declarations: dict[str, None]) -> None:
        self.lines: list[str] = []
        self.declarations = declarations
        self._numbers = count()
        self._label = "entry"
        self._loops: list[str] = []

    def temporary(self, text: str) -> str:
        name = f"%t{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._label = label

    def call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        self.declarations[f"declare {result} @llvm.{name}({', '.join(kind for kind, _ in arguments)})"] = None
        return f"call {result} @llvm.{name}({', '.join(' '.join(argument) for argument in arguments)})"

    def address(self, buffer: Buffer, offset: Value) -> str:
        return self.temporary(f"getelementptr i8, ptr {_base(buffer)}, {_typed(offset)}")

    def block(self, statements: list[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, Branch):
                self.branch(statement)
            elif statement.result is None:
                self.effect(statement)
            else:
                text = self.computation(statement, statement.result)
                self.lines.append(f"{_name(statement.result)} = {text}")

    def loop(self, loop: Loop) -> None:
        label, before = f"loop{next(self._numbers)}", self._label
        counter, start, stop = _name(loop.counter), _name(loop.start), _name(loop.stop)
        enters = self.temporary(f"icmp slt i64 {start}, {stop}")
        self.lines.append(f"br i1 {enters}, label %{label}, label %{label}.end")
        self.start(label)
        self.lines.append(f"{counter} = phi i64 [{start}, %{before}], [{counter}.next, %{label}.latch]")
        self._loops.append(label)
        self.block(loop.body)
        self._loops.pop()
        self.lines.append(f"br label %{label}.latch")
        self.start(f"{label}.latch")
        self.lines.append(f"{counter}.next = add nsw i64 {counter}, {_name(loop.step)}")
        repeats = self.temporary(f"icmp slt i64 {counter}.next, {stop}")
        # A short loop that straddles two cache lines can take a third longer.
        is_innermost = all(isinstance(each, Instruction) for each in loop.body)
        self.lines.append(
            f"br i1 {repeats}, label %{label}, label %{label}.end" + ", !llvm.loop !2" * is_innermost
        )
        self.start(f"{label}.end")

    def branch(self, branch: Branch) -> None:
        label = f"branch{next(self._numbers)}"
        weights = ", !prof !0" if branch.rare else ""
        self.lines.append(f"br {_typed(branch.condition)}, label %{label}.yes, label %{label}.no{weights}")
        for arm, statements in (("yes", branch.taken), ("no", branch.otherwise)):
            self.start(f"{label}.{arm}")
            self.block(statements)
            self.lines.append(f"br label %{label}.end")
        self.start(f"{label}.end")

    def effect(self, instruction: Instruction) -> None:
        operands, detail = instruction.operands, instruction.detail
        match instruction.operation:
            case "set":
                text = f"store {_typed(operands[0])}, ptr %r{detail.number}"
            case "store":
                text = f"store {_typed(operands[1])}, ptr {self.address(detail, operands[0])}, align 1"
            case "stream":
                address, size = (
                    self.address(detail, operands[0]),
                    operands[1].lanes * operands[1].dtype.itemsize,
                )
                text = f"store {_typed(operands[1])}, ptr {address}, align {size}, !nontemporal !1"
            case "move":
                text = f"{_base(detail[1])} = getelementptr i8, ptr {_base(detail[0])}, {_typed(operands[0])}"
            case "arguments":
                text = f"{_base(detail)} = getelementptr i8, ptr %arguments, i64 0"
            case "either":
                first, second, chosen = map(_base, detail)
                text = f"{chosen} = select {_typed(operands[0])}, ptr {first}, ptr {second}"
            case "leave_unless":
                label = f"stay{next(self._numbers)}"
                self.lines.append(f"br {_typed(operands[0])}, label %{label}, label %{self._loops[-1]}.end")
                self.start(label)
                return
            case "barrier":
                text = 'fence syncscope("singlethread") seq_cst'
            case "fence":
                text = "fence seq_cst"
            case "masked_store":
                offset, value, mask = operands
                text = self.call(
                    "void",
                    f"masked.store.{_suffix(value)}.p0",
                    (_type(value), _name(value)),
                    ("ptr", self.address(detail, offset)),
                    ("i32", "1"),
                    (_type(mask), _name(mask)),
                )
            case "prefetch":
                buffer, level, writes = detail
                pointer = ("ptr", self.address(buffer, operands[0]))
                text = self.call(
                    "void",
                    "prefetch.p0",
                    pointer,
                    ("i32", str(int(writes))),
                    ("i32", str(4 - level)),
                    ("i32", "1"),
                )
            case "call":
                number, arguments = detail
                slot = f"getelementptr (i32, ptr @{ROUTINES}, i64 {number})"
                distance = self.temporary(f"load volatile i32, ptr {slot}")
                routine = self.temporary(f"getelementptr i8, ptr @{ROUTINES}, i32 {distance}")
                text = f"call {_ROUTINE_CONVENTION} void {routine}({', '.join(map(_passed, arguments))})"
            case "report":
                self.declarations[REPORT] = None
                text = f"call void @report(ptr {_base(detail)}, {', '.join(map(_typed, operands))})"
            case unknown:
                raise AssertionError(f"no LLVM form for {unknown}")
        self.lines.append(text)

    def computation(self, instruction: Instruction, result: Value) -> str:
        operation, operands, detail = instruction.operation, instruction.operands, instruction.detail
        kind = _type(result)
        if operation == "get":
            return f"load {kind}, ptr %r{detail.number}"
        if operation == "address":
            return f"ptrtoint ptr {_base(detail)} to i64"
        first = operands[0]
        if operation in _BINARY:
            return f"{_BINARY[operation][_COLUMN[first.dtype.kind]]} {_typed(first)}, {_name(operands[1])}"
        if operation == "load":
            return f"load {kind}, ptr {self.address(detail, first)}, align 1"
        suffix, arguments = _suffix(result), [(_type(operand), _name(operand)) for operand in operands]
        if operation in _INTRINSICS:
            return self.call(kind, f"{_INTRINSICS[operation]}.{suffix}", *arguments)
        is_float = first.dtype.kind == "f"
        match operation:
            case "negate":
                return f"fneg {_typed(first)}" if is_float else f"sub {kind} zeroinitializer, {_name(first)}"
            case "not":
                return f"xor {_typed(first)}, {_name(Value(first.builder, 0, first.dtype, first.lanes, -1))}"
            case "absolute" if is_float:
                return self.call(kind, f"fabs.{suffix}", *arguments)
            case "absolute":
                return self.call(kind, f"abs.{suffix}", *arguments, ("i1", "false"))
            case "select":
                return f"select {', '.join(map(_typed, operands))}"
            case "convert":
                return self.conversion(first, result)
            case "bitcast":
                return f"bitcast {_typed(first)} to {kind}"
            case "widen_half":
                halves = _vector("half", first.lanes)
                return f"fpext {halves} {self.temporary(f'bitcast {_typed(first)} to {halves}')} to {kind}"
            case "narrow_half":
                halves = _vector("half", first.lanes)
                return f"bitcast {halves} {self.temporary(f'fptrunc {_typed(first)} to {halves}')} to {kind}"
            case "splat":
                single = self.temporary(f"insertelement {kind} poison, {_typed(first)}, i64 0")
                return f"shufflevector {kind} {single}, {kind} poison, <{result.lanes} x i32> zeroinitializer"
            case "shuffle":
                lanes = ", ".join(f"i32 {lane}" for lane in detail)
                return (
                    f"shufflevector {_typed(first)}, {_typed(operands[1])}, <{len(detail)} x i32> <{lanes}>"
                )
            case "extract":
                return f"extractelement {', '.join(map(_typed, operands))}"
            case "insert":
                return f"insertelement {', '.join(map(_typed, operands))}"
            case "int8_matmul":
                return self.int8_matmul(detail, *operands)
            case "pin":
                return f'call {kind} asm sideeffect "", "={detail},0"({_typed(first)})'
            case "multiply_pairs":
                return self.call(
                    kind, f"x86.{_PAIR_MULTIPLIERS[first.dtype.itemsize, first.lanes]}", *arguments
                )
            case "is_not_finite":
                # The classes are both kinds of NaN and both infinities.
                name = f"x86.avx512.fpclass.p{'s' if first.dtype.itemsize == 4 else 'd'}.512"
                return self.call(kind, name, *arguments, ("i32", "153"))
            case "any":
                return self.call("i1", f"vector.reduce.or.{_suffix(first)}", *arguments)
            case "mask_bits":
                bits = self.temporary(f"bitcast {_typed(first)} to i{first.lanes}")
                return f"zext i{first.lanes} {bits} to i64"
            case "compress":
                return self.call(kind, f"x86.avx512.mask.compress.{suffix}", *arguments)
            case "permute":
                return self.call(kind, "x86.avx2.permd", *arguments)
            case "shuffle_bytes":
                return self.call(kind, "x86.avx2.pshuf.b", *arguments)
            case "masked_load":
                pointer = ("ptr", self.address(detail, first))
                rest = (("i32", "1"), arguments[1], (kind, "zeroinitializer"))
                return self.call(kind, f"masked.load.{suffix}.p0", pointer, *rest)
            case "gather":
                pointers = (_vector("ptr", result.lanes), self.address(detail, first))
                rest = (("i32", "1"), (_vector("i1", result.lanes), "splat (i1 true)"), (kind, "poison"))
                return self.call(kind, f"masked.gather.{suffix}.v{result.lanes}p0", pointers, *rest)
        raise AssertionError(f"no LLVM form for {operation}")

    def int8_matmul(self, instruction: str, total: Value, left: Value, right: Value) -> str:
        kind, bits = _type(total), 32 * total.lanes
        sums, *factors = ((_type(each), _name(each)) for each in (total, left, right))
        if instruction == "signed":
            return self.call(kind, "aarch64.neon.sdot.v4i32.v16i8", sums, *factors)
        # Every LLVM that we support reads this older spelling, with the bytes as words.
        words = [(kind, self.temporary(f"bitcast {_typed(each)} to {kind}")) for each in (left, right)]
        return self.call(kind, f"x86.avx512.vpdpbusd.{bits}", sums, *words)

    def conversion(self, source: Value, result: Value) -> str:
        old, new = source.dtype, result.dtype
        assert new != BOOL, "compare with 0 instead"
        rest = f"{_typed(source)} to {_type(result)}"
        if old.kind == "f" and new.kind == "f":
            return f"{'fpext' if new.itemsize > old.itemsize else 'fptrunc'} {rest}"
        if old.kind == "f":
            # Out of range the result would be poison, which could spread to an address or a branch.
            converted = self.temporary(f"{'fptosi' if new.kind == 'i' else 'fptoui'} {rest}")
            return f"freeze {_type(result)} {converted}"
        if new.kind == "f":
            return f"{'sitofp' if old.kind == 'i' else 'uitofp'} {rest}"
        if old == BOOL or new.itemsize > old.itemsize:
            return f"{'sext' if old.kind == 'i' else 'zext'} {rest}"
        return f"{'trunc' if new.itemsize < old.itemsize else 'bitcast'} {rest}"


def render(kernel: Kernel) -> str:
    """A module that defines `void kernel(i64 *arguments, i64 begin, i64 end)`, or a routine by that name."""
    declarations: dict[str, None] = {}
    return FEW_PASSES * kernel.needs_few_passes + module([definition(kernel, declarations)], declarations)


def definition(kernel: Kernel, declarations: dict[str, None], inlined_as: str = "") -> str:
    """The function and its tables. `declarations` gains what it calls. Many can be inlined in one module."""
    renderer = _Renderer(declarations)
    tables = []
    if kernel.routines:
        tables.append(f"@{ROUTINES} = dso_local constant [{len(kernel.routines)} x i32] zeroinitializer")
    for position, parameter in enumerate(() if kernel.is_routine else kernel.parameters):
        slot = renderer.temporary(f"getelementptr i64, ptr %arguments, i64 {position}")
        if isinstance(parameter, Buffer):
            renderer.lines.append(f"{_base(parameter)} = load ptr, ptr {slot}")
        else:
            renderer.lines.append(f"{_name(parameter)} = load i64, ptr {slot}")
    for buffer in kernel.local_buffers:
        if buffer.table is None:
            renderer.lines.append(f"{_base(buffer)} = alloca [{buffer.scratch_bytes} x i8], align 64")
            # This keeps the prologue first. LLVM would move it down, where its stack probe ruins a register.
            renderer.lines.append(f"store volatile i8 0, ptr {_base(buffer)}")
        else:
            contents = "\\" + buffer.table.tobytes().hex("\\")
            tables.append(
                f'{_base(buffer)} = private constant [{buffer.table.nbytes} x i8] c"{contents}", align 64'
            )
    renderer.lines += [f"%r{variable.number} = alloca {_type(variable)}" for variable in kernel.variables]
    renderer.block(kernel.body)
    parameters = f"ptr %arguments, {_typed(kernel.begin)}, {_typed(kernel.end)}"
    header = f"define void @{KERNEL_ENTRY}({parameters}) #0 {{"
    if inlined_as:
        header = f"define internal void @{inlined_as}({parameters}) alwaysinline #0 {{"
    elif kernel.is_routine:
        parameters = ", ".join(map(_passed, kernel.parameters))
        header = f"define {_ROUTINE_CONVENTION} void @{KERNEL_ENTRY}({parameters}) #0 {{"
    text = "\n".join([*tables, header, "entry:", *renderer.lines, "ret void", "}"])
    return text.replace("@table", f"@{inlined_as}table")


def module(definitions: Iterable[str], declarations: Iterable[str]) -> str:
    footer = [
        f"attributes #0 = {{ {_ATTRIBUTES} }}",
        '!0 = !{!"branch_weights", i32 1, i32 2000}',
        "!1 = !{i32 1}",
        "!2 = distinct !{!2, !3}",
        '!3 = !{!"llvm.loop.align", i32 32}',
    ]
    return "\n".join([*definitions, *declarations, *footer, ""])
