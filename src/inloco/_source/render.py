"""Kernel IR as C, in the words that both dialects define.

Each lane of a vector is a variable of its own; only loads and stores take several at once. Integers are
computed unsigned, so that they wrap. The text holds nothing that a user wrote.
"""

import math

import numpy as np

from inloco._artifact.source import Source
from inloco._base.dtypes import BOOL, FLOAT64, DType, unsigned_like
from inloco._kernel.ir import Branch, Buffer, Instruction, Kernel, Loop, Statement, Value, Variable
from inloco._source.report import REPORT

_OPERATORS = {
    "divide": "/",
    "remainder": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_right": ">>",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
}
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "shift_left": "<<"}
_FUNCTIONS = ("sqrt", "fma", "floor", "ceil", "trunc", "rint")
# The widest access that GPUs make in one instruction.
_ACCESS_BYTES = 16


def _type(dtype: DType) -> str:
    return "bool" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"


def _wide(dtype: DType) -> str:
    """C would promote anything narrower to a signed type."""
    return "u64" if dtype.itemsize == 8 else "u32"


def _literal(number: float, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype.kind != "f":
        return f"({_type(dtype)}){int(number) % (1 << 8 * dtype.itemsize)}u"
    with np.errstate(over="ignore"):
        rounded = dtype.type(number)
    if math.isfinite(rounded):
        return f"({float(rounded).hex()}{'f' * (dtype != FLOAT64)})"
    bits = unsigned_like(dtype)
    return f"FROM_BITS_{_type(dtype)}({_literal(rounded.view(bits), bits)})"


def _lanes(value: Value | Variable) -> list[str]:
    if isinstance(value, Value) and value.constant is not None:
        numbers = value.constant if isinstance(value.constant, tuple) else [value.constant] * value.lanes
        return [_literal(each, value.dtype) for each in numbers]
    name = f"v{value.number}"
    return [name] if value.lanes == 1 else [f"{name}_{lane}" for lane in range(value.lanes)]


def _scalar(value: Value) -> str:
    (name,) = _lanes(value)
    return name


def _expression(operation: str, source: DType, result: DType, operands: tuple[str, ...]) -> str:
    """One lane. The assignment that follows converts it to the result's type."""
    first, is_float, wide = operands[0], source.kind == "f", _wide(source)
    if operation in _OPERATORS:
        return f"{first} {_OPERATORS[operation]} {operands[1]}"
    if operation in _WRAPPING and is_float:
        return f"{first} {_WRAPPING[operation]} {operands[1]}"
    if operation in _WRAPPING:
        text = f"({wide}){first} {_WRAPPING[operation]} ({wide}){operands[1]}"
        return f"({text}) & 1" if result == BOOL else text
    if operation in _FUNCTIONS or (operation == "absolute" and is_float):
        return f"MATH_{_type(source)}({operation.replace('absolute', 'fabs')})({', '.join(operands)})"
    match operation:
        case "negate":
            return f"-{first}" if is_float else f"0 - ({wide}){first}"
        case "not":
            return f"{'!' if source == BOOL else '~'}{first}"
        case "absolute":
            return f"{first} < 0 ? 0 - ({wide}){first} : ({wide}){first}"
        case "count_ones":
            return f"COUNT_ONES((u64)({_type(unsigned_like(source))}){first})"
        case "select":
            return "{} ? {} : {}".format(*operands)
        case "convert" if is_float and result.kind != "f":
            # C leaves a float that does not fit undefined, which could spread to an address or a branch.
            return f"TRUNCATE_{result.kind}{max(8 * result.itemsize, 32)}({first})"
        case "bitcast" if is_float:
            return f"TO_BITS_{_type(source)}({first})"
        case "bitcast" if result.kind == "f":
            return f"FROM_BITS_{_type(result)}(({wide}){first})"
        case "convert" | "bitcast":
            return f"({_type(result)}){first}"
        case "widen_half" | "narrow_half":
            return f"{operation}({first})"
    raise AssertionError(f"no C form for {operation}")


def _waits(statements: list[Statement]) -> bool:
    return any(
        _waits(each.body) if isinstance(each, Loop) else getattr(each, "operation", "") == "synchronise"
        for each in statements
    )


class _Renderer:
    def __init__(self, kernel: Kernel) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.types: set[DType] = set()
        self._spaces: dict[Buffer, str] = {}
        for buffer in kernel.local_buffers:
            self._local(buffer)
        for position, parameter in enumerate(kernel.parameters):
            if isinstance(parameter, Buffer):
                self._pointer(parameter, "GLOBAL", f"p{position}")
            else:
                self._define(parameter, [f"p{position}"])
        for variable in kernel.variables:
            self.types.add(variable.dtype)
            self.lines.append(f"{_type(variable.dtype)} {', '.join(_lanes(variable))};")
        self._block(kernel.body)

    def _local(self, buffer: Buffer) -> None:
        name = f"b{buffer.number}"
        if buffer.table is not None:
            self.declarations[f"TABLE u8 {name}[] = {{{', '.join(map(str, buffer.table.tobytes()))}}};"] = (
                None
            )
            return
        self._spaces[buffer] = "LOCAL" if buffer.is_shared else "PRIVATE"
        storage = "SHARED " if buffer.is_shared else ""
        self.lines.append(f"{storage}ALIGNED({_ACCESS_BYTES}) char {name}[{buffer.scratch_bytes}];")

    def _pointer(self, buffer: Buffer, space: str, text: str) -> None:
        self._spaces[buffer] = space
        self.lines.append(f"{space} char *const b{buffer.number} = {text};")

    def _define(self, value: Value, expressions: list[str]) -> None:
        self.types.add(value.dtype)
        for name, text in zip(_lanes(value), expressions, strict=True):
            self.lines.append(f"const {_type(value.dtype)} {name} = {text};")

    def _block(self, statements: list[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, Branch):
                assert not _waits(statement.taken + statement.otherwise)
                condition = _scalar(statement.condition)
                self._braced(f"if ({f'RARE({condition})' if statement.rare else condition})", statement.taken)
                if statement.otherwise:
                    self._braced("else", statement.otherwise)
            elif statement.result is None:
                self._effect(statement)
            else:
                self.types.update(each.dtype for each in statement.operands)
                self._define(statement.result, self._computation(statement, statement.result))

    def _loop(self, loop: Loop) -> None:
        counter, start, stop, step = map(_scalar, (loop.counter, loop.start, loop.stop, loop.step))
        if _waits(loop.body):
            self._braced(f"i64 {counter} = {start}; do", loop.body)
            self.lines.append(f"while (({counter} += {step}) < {stop});")
        else:
            self._braced(f"for (i64 {counter} = {start}; {counter} < {stop}; {counter} += {step})", loop.body)

    def _braced(self, head: str, statements: list[Statement]) -> None:
        self.lines.append(f"{head} {{")
        self._block(statements)
        self.lines.append("}")

    def _effect(self, instruction: Instruction) -> None:
        operands, detail = instruction.operands, instruction.detail
        match instruction.operation:
            case "set":
                pairs = zip(_lanes(detail), _lanes(operands[0]), strict=True)
                self.lines += [f"{name} = {value};" for name, value in pairs]
            case "store":
                self._store(detail, _scalar(operands[0]), operands[1])
            case "move":
                whole, part = detail
                self._pointer(part, self._spaces[whole], f"b{whole.number} + {_scalar(operands[0])}")
            case "synchronise":
                self.lines.append("SYNCHRONISE_ALL();" if detail else "SYNCHRONISE();")
            case "barrier":
                # It only spares a processor's few registers.
                pass
            case "report":
                self.declarations[REPORT] = None
                self.lines.append(f"report(b{detail.number}, {', '.join(map(_scalar, operands))});")
            case unknown:
                raise AssertionError(f"no C form for {unknown}")

    def _computation(self, instruction: Instruction, result: Value) -> list[str]:
        operation, operands, detail = instruction.operation, instruction.operands, instruction.detail
        lanes = list(map(_lanes, operands))
        match operation:
            case "get":
                return _lanes(detail)
            case "group" | "thread":
                return [operation.upper()]
            case "splat":
                return lanes[0] * result.lanes
            case "shuffle":
                return [(lanes[0] + lanes[1])[lane] for lane in detail]
            case "any":
                return [" | ".join(lanes[0])]
            case "extract" if operands[1].constant is not None:
                return [lanes[0][operands[1].constant]]
            case "extract":
                *others, last = lanes[0]
                return [
                    "".join(f"{lanes[1][0]} == {at} ? {each} : " for at, each in enumerate(others)) + last
                ]
            case "insert" if operands[2].constant is not None:
                return [
                    lanes[1][0] if at == operands[2].constant else each for at, each in enumerate(lanes[0])
                ]
            case "insert":
                return [f"{lanes[2][0]} == {at} ? {lanes[1][0]} : {each}" for at, each in enumerate(lanes[0])]
            case "gather":
                return [self._element(detail, offset, result.dtype) for offset in lanes[0]]
            case "load":
                return self._load(detail, lanes[0][0], result)
        # A select may have one condition for all lanes.
        spread = (each * result.lanes if len(each) == 1 else each for each in lanes)
        return [
            _expression(operation, operands[-1].dtype, result.dtype, each)
            for each in zip(*spread, strict=True)
        ]

    def _element(self, buffer: Buffer, offset: str, dtype: DType) -> str:
        if buffer.table is None:
            return f"*({self._spaces[buffer]} {_type(dtype)} *)(b{buffer.number} + {offset})"
        # A table may be read from any byte.
        assert dtype.kind == "u"
        return " | ".join(
            f"({_type(dtype)})b{buffer.number}[{offset} + {byte}] << {8 * byte}"
            for byte in range(dtype.itemsize)
        )

    def _load(self, buffer: Buffer, offset: str, result: Value) -> list[str]:
        dtype, count = result.dtype, self._piece_lanes(buffer, result)
        places = [f"{offset} + {lane * dtype.itemsize}" for lane in range(0, result.lanes, count)]
        if count == 1:
            return [self._element(buffer, place, dtype) for place in places]
        piece, names = self._piece_type(dtype, count), []
        for number, place in enumerate(places):
            name, address = f"w{result.number}_{number}", f"b{buffer.number} + {place}"
            text = f"*(LOCAL {piece} *)({address})" if buffer.is_shared else f"load_{piece}({address})"
            self.lines.append(f"const {piece} {name} = {text};")
            names += [f"{name}.at[{lane}]" for lane in range(count)]
        return names

    def _store(self, buffer: Buffer, offset: str, value: Value) -> None:
        dtype, lanes = value.dtype, _lanes(value)
        count = 1 if buffer.is_shared else self._piece_lanes(buffer, value)
        self.types.add(dtype)
        for first in range(0, value.lanes, count):
            place = f"{offset} + {first * dtype.itemsize}"
            if count == 1:
                self.lines.append(f"{self._element(buffer, place, dtype)} = {lanes[first]};")
                continue
            piece, values = self._piece_type(dtype, count), ", ".join(lanes[first : first + count])
            call = f"store_{piece}(b{buffer.number} + {place}, piece)"
            self.lines.append(f"{{ const {piece} piece = {{{{{values}}}}}; {call}; }}")

    def _piece_lanes(self, buffer: Buffer, value: Value) -> int:
        if not buffer.is_shared and self._spaces.get(buffer) != "GLOBAL":
            return 1
        return math.gcd(value.lanes, _ACCESS_BYTES // value.dtype.itemsize)

    def _piece_type(self, dtype: DType, count: int) -> str:
        """A type for lanes that move as one, if their address allows it. A caller's array may not."""
        element, size = _type(dtype), count * dtype.itemsize
        piece, is_aligned = f"{element}x{count}", f"(size_t)address % {size} == 0"
        each = f"for (int lane = 0; lane < {count}; ++lane)"
        single = f"((GLOBAL {element} *)address)[lane]"
        self.declarations[
            f"typedef struct ALIGNED({size}) {{ {element} at[{count}]; }} {piece};\n"
            f"FUNCTION {piece} load_{piece}(GLOBAL char *address) {{\n"
            f"if ({is_aligned}) return *(GLOBAL {piece} *)address;\n"
            f"{piece} piece; {each} piece.at[lane] = {single};\nreturn piece;\n}}\n"
            f"FUNCTION void store_{piece}(GLOBAL char *address, {piece} piece) {{\n"
            f"if ({is_aligned}) *(GLOBAL {piece} *)address = piece;\n"
            f"else {each} {single} = piece.at[lane];\n}}"
        ] = None
        return piece


def render(kernel: Kernel) -> Source:
    renderer = _Renderer(kernel)
    return Source(
        tuple(isinstance(each, Buffer) for each in kernel.parameters),
        kernel.group_size,
        "\n".join(renderer.declarations),
        "\n".join(renderer.lines),
        FLOAT64 in renderer.types,
    )
