"""A copy of a function's code in which every operation goes through `performer`.

An operation is a plain function of its operands, such as `getattr` or `operator.add`. Those that Python
has no function for are defined here. Where nothing watches, the copy does what the original does.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any

from inloco._tracing.capture.bytecode import Instruction, assembled, instructions
from inloco._tracing.protocols import ARITHMETIC

performer: ContextVar[Callable[..., Any]] = ContextVar("performer", default=operator.call)


def is_watched() -> bool:
    return performer.get() is not operator.call


def callee(function: Any) -> Any:
    """What is about to be called."""
    return function


def iterable(value: Any) -> Any:
    """What is about to be iterated or unpacked."""
    return value


def looped(value: Any) -> Any:
    """What a `for` is about to go through."""
    return value


def compared(value: Any) -> Any:
    """What is about to be compared with None."""
    return value


def caught(error: BaseException) -> BaseException:
    """What a handler is about to get."""
    return error


def inspected(value: Any) -> Any:
    """What is about to be unpacked by name, or matched against a pattern."""
    return value


def formatted(value: Any) -> Any:
    """What is about to become part of a string."""
    return value


def manager(value: Any) -> Any:
    """What a `with` is about to enter."""
    return value


def pattern_class(subject: Any, kind: Any) -> Any:
    """The class of a `case`."""
    return kind


def global_value(value: Any, namespace: dict[str, Any], name: str) -> Any:
    """What a name has given that is not local."""
    return value


def store_item(value: Any, owner: Any, key: Any) -> None:
    owner[key] = value


def store_attribute(value: Any, owner: Any, name: str) -> None:
    setattr(owner, name, value)


class _Hook:
    """Code reaches it by `hook @ operands`, which unlike a call is the same in all versions.

    The result comes in a tuple, as Python would not hand on a bare `NotImplemented`.
    """

    def __init__(self, operation: Callable[..., Any], *fixed: Any) -> None:
        self._operation, self._fixed = operation, fixed

    def __matmul__(self, operands: tuple[Any, ...]) -> tuple[Any]:
        return (performer.get()(self._operation, *operands, *self._fixed),)


class _Namespace:
    def __matmul__(self, _: tuple[()]) -> tuple[dict[str, Any]]:
        return (sys._getframe(1).f_globals,)


_VERSION = sys.version_info[:2]
_SAMPLES = {each.name: each for each in instructions(compile("[c] = a @ b", "", "exec"))}
_POP, _NULL = Instruction("POP_TOP"), Instruction("PUSH_NULL")
# The most that a replacement adds to the stack.
_STACK = 4
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_BINARY = {
    **{symbol: f"__{name}__" for symbol, name in (ARITHMETIC | _COMPARISONS).items()},
    **{f"{symbol}=": f"__i{name}__" for symbol, name in ARITHMETIC.items()},
    "[]": "getitem",
}
_UNARY: dict[str, Callable[..., Any]] = {
    "UNARY_NEGATIVE": operator.neg,
    "UNARY_POSITIVE": operator.pos,
    "UNARY_INVERT": operator.invert,
}
_INTRINSIC_POSITIVE, _COMPARISON_TO_BOOL, _FORMAT_HAS_SPEC = 5, 16, 4
# Instructions that stay as they are, once the operand at some depth has gone through an operation.
_PREPARED: dict[str, tuple[Callable[..., Any], int]] = {
    **dict.fromkeys(("GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX"), (iterable, 1)),
    **dict.fromkeys(("LIST_EXTEND", "SET_UPDATE"), (iterable, 1)),
    **dict.fromkeys(("DICT_UPDATE", "DICT_MERGE", "MATCH_MAPPING", "MATCH_SEQUENCE"), (inspected, 1)),
    **dict.fromkeys(("FORMAT_SIMPLE", "CONVERT_VALUE"), (formatted, 1)),
    "GET_ITER": (looped, 1),
    "FORMAT_WITH_SPEC": (formatted, 2),
    "BEFORE_WITH": (manager, 1),
    "TO_BOOL" if _VERSION >= (3, 13) else "UNARY_NOT": (bool, 1),
}
_Code = list[Instruction]


def _reaching(hook: object, count: int) -> _Code:
    load = Instruction("LOAD_CONST", value=hook)
    return [
        Instruction("BUILD_TUPLE", count),
        load,
        Instruction("SWAP", 2),
        _SAMPLES["BINARY_OP"],
        _SAMPLES["UNPACK_SEQUENCE"],
    ]


def _perform(operation: Callable[..., Any], count: int, *fixed: Any) -> _Code:
    """Replaces the top `count` values by the operation's result for them and the `fixed` ones."""
    return _reaching(_Hook(operation, *fixed), count)


def _prepare(operation: Callable[..., Any], depth: int) -> _Code:
    swap = [Instruction("SWAP", depth)] * (depth > 1)
    return [*swap, *_perform(operation, 1), *swap]


def _as_callable(is_wanted: int) -> _Code:
    """A call takes a null beside the function: above it since 3.13, and below it before."""
    return [] if not is_wanted else [_NULL] if _VERSION >= (3, 13) else [_NULL, Instruction("SWAP", 2)]


def _access(old: Instruction) -> _Code | None:
    """For what reads or writes a name, an attribute or an item."""
    namespace = _reaching(_Namespace(), 0)
    cell = Instruction("LOAD_FAST" if _VERSION >= (3, 13) else "LOAD_CLOSURE", old.argument)
    match old.name:
        case "LOAD_GLOBAL" | "LOAD_NAME":
            is_called = old.argument & (old.name == "LOAD_GLOBAL")
            load = old._replace(argument=old.argument - is_called)
            return [load, *namespace, *_perform(global_value, 2, old.value), *_as_callable(is_called)]
        case "STORE_GLOBAL":
            return [*namespace, *_perform(store_item, 2, old.value), _POP]
        case "LOAD_DEREF":
            # The old instruction raises the right error for an empty cell.
            return [old, _POP, cell, *_perform(getattr, 1, "cell_contents")]
        case "STORE_DEREF":
            return [cell, *_perform(store_attribute, 2, "cell_contents"), _POP]
        case "LOAD_ATTR" | "LOAD_METHOD":
            is_called = old.argument & 1 if _VERSION >= (3, 12) else old.name == "LOAD_METHOD"
            return [*_perform(getattr, 1, old.value), *_as_callable(is_called)]
        case "LOAD_SUPER_ATTR":
            return [
                *_perform(operator.call, 3),
                *_perform(getattr, 1, old.value),
                *_as_callable(old.argument & 1),
            ]
        case "IMPORT_FROM":
            return [Instruction("COPY", 1), old, _POP, *_perform(getattr, 1, old.value)]
        case "STORE_ATTR":
            return [*_perform(store_attribute, 2, old.value), _POP]
        case "BINARY_SUBSCR":
            return _perform(operator.getitem, 2)
        case "BINARY_SLICE":
            return [Instruction("BUILD_SLICE", 2), *_perform(operator.getitem, 2)]
        case "STORE_SUBSCR":
            return [*_perform(store_item, 3), _POP]
        case "STORE_SLICE":
            return [Instruction("BUILD_SLICE", 2), *_perform(store_item, 3), _POP]
        case "DELETE_ATTR":
            return [*_perform(delattr, 1, old.value), _POP]
        case "DELETE_SUBSCR":
            return [*_perform(operator.delitem, 2), _POP]
    return None


def _operation(old: Instruction) -> _Code:
    negation = _perform(operator.not_, 1) * old.argument if old.name in ("IS_OP", "CONTAINS_OP") else []
    match old.name:
        case "BINARY_OP" | "COMPARE_OP":
            is_truth = old.name == "COMPARE_OP" and _VERSION >= (3, 13) and old.argument & _COMPARISON_TO_BOOL
            return _perform(getattr(operator, _BINARY[old.value]), 2) + (
                _perform(bool, 1) if is_truth else []
            )
        case "IS_OP":
            return [*_perform(operator.is_, 2), *negation]
        case "CONTAINS_OP":
            return [Instruction("SWAP", 2), *_perform(operator.contains, 2), *negation]
        case "CALL_INTRINSIC_1" if old.argument == _INTRINSIC_POSITIVE:
            return _perform(operator.pos, 1)
        case "POP_JUMP_IF_TRUE" | "POP_JUMP_IF_FALSE" if _VERSION == (3, 12):
            return [*_perform(bool, 1), old]
        case name if _VERSION == (3, 11) and name.startswith("POP_JUMP") and not name.endswith("NONE"):
            return [*_perform(bool, 1), old]
        case name if name.startswith("POP_JUMP") and name.endswith("NONE"):
            return [*_perform(compared, 1), old]
        case "PUSH_EXC_INFO":
            return [old, *_perform(caught, 1)]
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
            return [Instruction("COPY", 1), *_perform(bool, 1), _POP, old]
        case "FORMAT_VALUE":
            return [*_prepare(formatted, 2 if old.argument & _FORMAT_HAS_SPEC else 1), old]
        case "MATCH_CLASS":
            return [
                *[Instruction("COPY", 3)] * 2,
                *_perform(pattern_class, 2),
                Instruction("SWAP", 3),
                _POP,
                old,
            ]
        case name if name in _UNARY:
            return _perform(_UNARY[name], 1)
        case name if name in _PREPARED:
            return [*_prepare(*_PREPARED[name]), old]
    return [old]


def _before_call(code: Sequence[Instruction], number: int) -> _Code:
    """Prepares the function, if a call starts at this instruction."""
    old, previous = code[number], code[number - 1]
    null = int(_VERSION >= (3, 13))
    if old.name == "CALL_FUNCTION_EX":
        depth = 2 if _VERSION >= (3, 14) else 1 + (old.argument & 1)
        return [*_prepare(iterable, depth), *_prepare(callee, depth + 1 + null)]
    # Nothing may come between a call and the instructions that lead it.
    if old.name not in ("KW_NAMES", "PRECALL", "CALL", "CALL_KW") or previous.name in ("KW_NAMES", "PRECALL"):
        return []
    count = code[number + (old.name == "KW_NAMES")].argument
    # Before 3.13, what a decorator is applied to lies where a function would. Only decorators run upwards.
    if not null and previous.name == "CALL" and not count and _last_line(old) < _last_line(previous):
        return []
    return _prepare(callee, count + 1 + null + (old.name == "CALL_KW"))


def _last_line(instruction: Instruction) -> int:
    return (instruction.positions and instruction.positions.end_lineno) or 0


# By the identity of the original, since code objects from different files can be equal.
_copies: dict[int, CodeType] = {}
_MARK = object()


def original_of(code: CodeType) -> CodeType | None:
    """An equal of what it was rewritten from. The original itself must be free to go."""
    return code.co_consts[-2][0] if code.co_consts[-1:] == (_MARK,) else None


def rewritten(code: CodeType) -> CodeType:
    if code.co_consts[-1:] == (_MARK,):
        return code
    if id(code) not in _copies:
        old = instructions(code)
        new = [
            _before_call(old, number) + (_access(each) or _operation(each)) for number, each in enumerate(old)
        ]
        copy = assembled(
            code,
            list(zip(old, new, strict=True)),
            lambda each: rewritten(each) if isinstance(each, CodeType) else each,
            _STACK,
        )
        _copies[id(code)] = copy.replace(co_consts=(*copy.co_consts, (code.replace(),), _MARK))
        weakref.finalize(code, _copies.pop, id(code), None)
    return _copies[id(code)]
