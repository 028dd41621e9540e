"""`jit`."""

from __future__ import annotations

import functools
import inspect
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, SupportsIndex, Unpack, overload

import numpy as np

from inloco._base.errors import TORCH_COMPILE, ArgumentError, DTypeError
from inloco._base.fingerprint import fingerprint
from inloco._base.recent import Recent
from inloco._dispatch.descriptions import TensorDesc
from inloco._dispatch.interface import Interface
from inloco._dispatch.program import Program
from inloco._dispatch.scopes import Scopes
from inloco._dispatch.variants import Copied
from inloco._graph.origin import checked_as
from inloco._pickles import reduced
from inloco._runtime.arrays import is_dask_array
from inloco._tracing.arguments import normalised
from inloco._tracing.capture.forms import Form
from inloco._tracing.capture.frozen import Frozen
from inloco._tracing.capture.kinds import Wrapper, stand_ins_in
from inloco._tracing.capture.records import Snapshot
from inloco._tracing.capture.rewriting import performer
from inloco._tracing.composites import Composite
from inloco._tracing.operands import as_operand, write_results
from inloco._tracing.options import OptionKeywords, Options
from inloco._tracing.trace import active_trace, hide_own_frames, operating
from inloco._tracing.trees import is_branch
from inloco._tracing.variable import Variable

_WRAPPED = ".__wrapped__"
_shared: Recent[Scopes] = Recent(16)


class Jitted(Wrapper):
    """A function that is traced and compiled on its first call, and runs as machine code from then on."""

    def __init__(self, function: Callable[..., Any], static: Iterable[str] | str, options: Options) -> None:
        if not callable(function):
            raise DTypeError(f"jit takes a function, and options by name, but was given {function!r}")
        if any(each.__module__ == "torch.nn.modules.module" for each in type(function).__mro__):
            raise DTypeError(f"jit takes functions of arrays; for a PyTorch module, use {TORCH_COMPILE}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._title = getattr(function, "__name__", type(function).__name__)
        # Not kept: in a pickle with a cycle, a function gets its defaults only after this.
        parameters = inspect.signature(function).parameters
        self._static = frozenset([static] if isinstance(static, str) else static)
        if unknown := self._static - parameters.keys():
            raise ArgumentError(
                f"static= names {sorted(map(str, unknown))}, but {self._title} takes {list(parameters)}"
            )
        options.refuse_unknown(
            [
                name
                for name, each in parameters.items()
                if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            ]
        )
        self._settings = repr((sorted(self._static), options))
        self._takes_out = "out" in parameters
        # One for each way of passing arguments: how many by position, and which by name.
        self._scopes: dict[Any, Scopes] = {}
        self._is_copy = False

    def __repr__(self) -> str:
        return f"<jitted function {self._title}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        function = self._function
        if _holder_of_name(function) is self:
            name = function.__qualname__.removesuffix(_WRAPPED)
            # The older protocols have no dotted names.
            if int(protocol) < 4:
                return name
            # A pickler then finds the function by name, or sends its code, as it would for any other.
            function.__qualname__ = name + _WRAPPED
        return reduced("jit", function, sorted(self._static), self._options.keywords())

    def __dask_tokenize__(self) -> str:
        return fingerprint(self) or uuid.uuid4().hex

    def __get__(self, instance: Any, _: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *arguments: Any, out: Any = None, **keywords: Any) -> Any:
        if self._takes_out and out is not None:
            keywords["out"], out = out, None
        if active_trace.get() is not None:
            return self._inline(arguments, keywords, out)
        key = (len(arguments), *keywords) if keywords else len(arguments)
        try:
            scopes = self._scopes.get(key)
            if scopes is None:
                form = self._form(len(arguments), list(keywords))
                scopes = self._scopes[key] = self._shared_scopes(form) if self._is_copy else Scopes(form)
            values = (*arguments, *keywords.values()) if keywords else arguments
            return scopes.call(self._function, values, out)
        except Exception as error:
            hide_own_frames(error)
            raise

    def _shared_scopes(self, form: Form) -> Scopes:
        """A function from a pickle may come again, with every task of a computation."""
        code = getattr(self._function, "__code__", type(self._function).__qualname__)
        return _shared.get((code, form), lambda: Scopes(form, is_shared=True))

    def compile(self, *arguments: Any, **keywords: Any) -> Program:
        """A program for arguments like these: a `TensorDesc` or an example for each array.

        It keeps what the function captures as it is now.
        """
        form = self._form(len(arguments), list(keywords))
        inputs, numbers, fixed, scalars = {}, {}, {}, []
        with operating(self._title):
            for name, value in zip(form.names, (*arguments, *keywords.values()), strict=True):
                if is_branch(value) and any(True for _ in stand_ins_in(value, TensorDesc)):
                    raise ArgumentError(
                        f"a program takes only arrays, and {name} is a {type(value).__name__}; compile a "
                        "function that takes its arrays one by one"
                    )
                if name in self._static or not (
                    isinstance(value, TensorDesc | list) or form.is_passed(name, value)
                ):
                    fixed[name] = value
                    continue
                if isinstance(value, Composite):
                    raise ArgumentError(
                        f"a program takes only arrays, and {name} is a {type(value).__name__}; "
                        "capture it, or name it in static="
                    )
                if isinstance(value, int | float | complex) and not isinstance(value, np.generic):
                    numbers[name], inputs[name] = value, TensorDesc((), type(value))
                    continue
                if isinstance(value, np.generic):
                    scalars.append(name)
                value = (
                    value
                    if isinstance(value, TensorDesc) or is_dask_array(value)
                    else normalised(value, name)
                )
                inputs[name] = (
                    value if isinstance(value, TensorDesc) else TensorDesc(value.shape, value.dtype)
                )
        try:
            return self._compiled(False, list(form.names), list(keywords), inputs, numbers, fixed, scalars)
        except Exception as error:
            hide_own_frames(error)
            raise

    def _compiled(
        self,
        is_copy: bool,
        names: list[str],
        keywords: list[str],
        inputs: dict[str, TensorDesc],
        numbers: dict[str, Any],
        fixed: dict[str, Any],
        scalars: Sequence[str] = (),
        stored: Mapping[str, Any] | None = None,
    ) -> Program:
        snapshot = Snapshot(stored)
        frozen = Frozen(
            self._function, self._form(len(names) - len(keywords), keywords), fixed, snapshot, scalars
        )
        if any(isinstance(size, str) for each in inputs.values() for size in each.shape):
            frozen.reach()
        interface = Interface(self._title, inputs, numbers=numbers)
        program = Program(Copied(frozen) if is_copy else frozen, interface, self._options)
        program._recipe = lambda: (
            "compile",
            self,
            names,
            keywords,
            inputs,
            numbers,
            fixed,
            scalars,
            frozen.stored(),
        )
        program.explain()
        return program

    def release(self) -> None:
        """Frees the scratch memory that no running call uses."""
        for scopes in list(self._scopes.values()):
            scopes.release()

    def _form(self, count: int, keywords: Sequence[str]) -> Form:
        try:
            bound = inspect.signature(self._function).bind(*range(count), **dict.fromkeys(keywords))
        except TypeError as error:
            with operating(self._title):
                raise ArgumentError(str(error)) from None
        names: list[str] = []
        for name, value in bound.arguments.items():
            names += (
                [f"{name}_{number}" for number in range(len(value))] if isinstance(value, tuple) else [name]
            )
        return Form(self._title, (*names[:count], *keywords), tuple(keywords), self._static, self._options)

    def _inline(self, arguments: Sequence[Any], keywords: dict[str, Any], out: Any) -> Any:
        form, perform = self._form(len(arguments), list(keywords)), performer.get()
        with operating(self._title):
            # Work on plain arrays is compiled too.
            values = [
                perform(as_operand, value)
                if isinstance(value, Variable | np.ndarray) and name not in self._static
                else value
                for name, value in zip(form.names, (*arguments, *keywords.values()), strict=True)
            ]
        named = dict(zip(keywords, values[len(arguments) :], strict=True))
        with checked_as(self._options.checking):
            result = perform(self._function, *values[: len(arguments)], **named)
            return result if out is None else perform(write_results, result, out)


def _holder_of_name(function: Callable[..., Any]) -> Any:
    """What a decorator has put in the function's place in its module or class."""
    if not isinstance(function, FunctionType):
        return None
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.removesuffix(_WRAPPED).split("."):
        found = getattr(found, name, None)
    return found


def restore_jitted(function: Callable[..., Any], static: list[str], keywords: dict[str, Any]) -> Jitted:
    options, holder = Options(**keywords), _holder_of_name(function)
    settings = (function, frozenset(static), options)
    if isinstance(holder, Jitted) and (holder._function, holder._static, holder._options) == settings:
        return holder
    jitted = Jitted(function, static, options)
    jitted._is_copy = True
    return jitted


def restore_compiled(jitted: Jitted, *description: Any) -> Program:
    # Also a module's own function makes a new program for each pickle, and these share their work.
    return jitted._compiled(True, *description)


@overload
def jit(
    function: Callable[..., Any], *, static: Iterable[str] | str = (), **options: Unpack[OptionKeywords]
) -> Jitted: ...
@overload
def jit(
    *, static: Iterable[str] | str = (), **options: Unpack[OptionKeywords]
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    static: Iterable[str] | str = (),
    **options: Unpack[OptionKeywords],
) -> Any:
    """Compiles a function of arrays into fused kernels. Use it as `@jit` or `@jit(...)`.

    `static` names the arguments whose values are fixed when compiling, and `threads` limits the
    threads of one call. `check_numerics=True` raises `NumericsError` for the first operator that makes
    a NaN or Inf, and `"nan"` for a NaN alone; `unchecked` names arguments and operators to exempt.
    `device` is "cpu", "cuda", "cuda:N", "opencl" or "opencl:N"; without it a call runs where its arrays are.
    """
    settings = Options.of(options, ["static"])
    return (
        functools.partial(Jitted, static=static, options=settings)
        if function is None
        else Jitted(function, static, settings)
    )
