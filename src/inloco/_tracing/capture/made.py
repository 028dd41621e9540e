"""The calls that make an array or write into a made one. `fresh.py` keeps the choices that they lead to."""

from __future__ import annotations

import inspect
import operator
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import MethodDescriptorType
from typing import Any, NamedTuple

import numpy as np

from inloco._base.errors import AliasingError, ArgumentError, InlocoError
from inloco._tracing.capture import kinds
from inloco._tracing.capture.outside import Outside
from inloco._tracing.capture.promoted import Promoted, owner_of, promoted, with_numpy
from inloco._tracing.fresh import Site, Table
from inloco._tracing.number import Number
from inloco._tracing.operands import as_operand, as_tensor, write_results
from inloco._tracing.protocols import ARITHMETIC, OPERATORS, call_numpy
from inloco._tracing.strides import Given, Made, Placed
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace, operating, user_frames

_MAKERS = {
    id(getattr(np, name)): name
    for name in ("zeros", "ones", "empty", "full", "eye", "identity", "tri", "indices", "arange", "linspace")
}
_LIKES = {id(np.zeros_like): 0, id(np.empty_like): 0, id(np.ones_like): 1, id(np.full_like): None}
_JOINERS = {id(np.r_): "r_", id(np.c_): "c_"}
CONVERSIONS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.from_dlpack)
# By name: the operators, functions and methods that write to their first argument.
_WRITERS = {"setitem", "__setitem__", *(f"i{name}" for name in ARITHMETIC.values()), "fill", "at", "copyto"}
_WRITERS |= {"put", "putmask", "place", "put_along_axis", "fill_diagonal"}
# A table that Python indexes this often is quicker to leave to NumPy than to compile.
_TRACED_INDEXINGS = 32


class _Birth(NamedTuple):
    """Where NumPy made an array: the call, and the body of the loop or branch around it."""

    array: weakref.ref[Any]
    site: Site
    body: Any


class MadeArrays:
    def __init__(self, outside: Outside) -> None:
        self._outside, self._trace = outside, current_trace()
        # By the identity of each array that owns memory.
        self._births: dict[int, _Birth] = {}
        self._indexings: Counter[int] = Counter()

    def traced(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """The result of a call with stand-ins; `NotImplemented` if it is an ordinary one."""
        if (result := with_numpy(function, arguments, keywords, self.call)) is not NotImplemented:
            return result
        if function is operator.getitem or function is operator.setitem:
            self._count_indexing(arguments[0])
        if function is operator.getitem and id(arguments[0]) in _JOINERS and _has_run_time_values(arguments):
            return OPERATORS[_JOINERS[id(arguments[0])]](arguments[1])
        if id(function) in _LIKES:
            return self._made_like(function, arguments, keywords)
        if id(function) in _MAKERS:
            return self._made(_MAKERS[id(function)], arguments, keywords)
        is_conversion = any(function is each for each in CONVERSIONS) and arguments
        if is_conversion and not isinstance(arguments[0], Tensor) and _has_run_time_values(arguments[0]):
            least = {"ndmin": 1} if function is np.ascontiguousarray else {}
            return OPERATORS["array of items"](*arguments[:2], **least, **keywords)
        return NotImplemented

    def _made(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        given, fresh = [*arguments, *keywords.values()], self._trace.fresh
        if _has_run_time_values(given):
            return OPERATORS[name](*arguments, **keywords)
        if (site := _site()) in fresh.real:
            return NotImplemented
        try:
            result = OPERATORS[name](*arguments, **keywords)
        except (InlocoError, TypeError):
            # NumPy has more types and parameters.
            return NotImplemented
        symbols = frozenset().union(*(each.symbols for each in kinds.stand_ins_in(given)))
        for tensor in kinds.stand_ins_in(result):
            fresh.tables |= {part.node: Table(site, part, symbols) for part in tensor.parts}
        return result

    def _made_like(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """For a model that is NumPy's, or with `shape=`. Otherwise the function's own operator will do."""
        value = _LIKES[id(function)]
        signature = inspect.signature(np.full_like if value is None else np.zeros_like)
        given = {"fill_value": value, **signature.bind(*arguments, **keywords).arguments}
        model, order = given.pop("a"), given.pop("order", None) or "K"
        if type(model) is not np.ndarray and (given.get("shape") is None or not isinstance(model, Tensor)):
            return NotImplemented
        given.pop("subok", None)
        given |= {name: getattr(model, name) for name in ("shape", "dtype") if given.get(name) is None}
        given["order"] = "C" if (follows_model := order in ("K", "A")) else order
        result = self._made("full", (), given)
        if result is NotImplemented:
            return self.call(np.full, (), given) if isinstance(model, Tensor) else result
        if follows_model:
            layout = model.layout if isinstance(model, Tensor) else Given(model.shape, array=Placed.of(model))
            result.layout = Made(result.sizes, (layout,), order="plain")
        return result

    def _count_indexing(self, tensor: Any) -> None:
        if isinstance(tensor, Tensor) and self._trace.fresh.tables:
            owner = tensor.parts[0].root
            self._indexings[id(owner)] += 1
            count = self._indexings[id(owner)]
            if count >= _TRACED_INDEXINGS and count.bit_count() == 1 and owner.position is None:
                self._trace.fresh.make_real(owner, self._trace.size_inputs, or_all=False)

    def call(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Calls it, unless that would write to one of NumPy's arrays what only a run can."""
        given = [*arguments, *keywords.values()]
        targets = list(filter(kinds.is_array, _writable(_written(function, arguments, keywords))))
        if targets and (self._is_older(targets[0]) or _has_run_time_values(given)):
            self._promote(targets[0])
        if function is np.empty_like and arguments and isinstance(arguments[0], Tensor):
            function = np.zeros_like
        elif _is_array_method(function) and any(isinstance(each, Tensor) for each in given):
            function, arguments = getattr(as_tensor(arguments[0]), function.__name__), arguments[1:]
        elif function is np.take and arguments and _has_run_time_values(given):
            # NumPy does not pass on a call in which only the indices are traced.
            arguments = as_tensor(arguments[0]), *arguments[1:]
        # The body of a compiled loop runs here only once, so it must change none of them in any other way.
        before = [(each, each.tobytes()) for each in _writable(given) if self._is_older(each)]
        try:
            result = self._tracked(partial(function, *arguments, **keywords))
        except (ArgumentError, TypeError):
            # NumPy does not pass on a call whose traced values are all numbers, or in a list.
            if kinds.package_of(function) == "numpy" and arguments:
                with suppress(InlocoError):
                    if _is_traced_list(arguments[0]):
                        return function(OPERATORS["array of items"](arguments[0]), *arguments[1:], **keywords)
                    if hasattr(function, "_implementation") and _has_only_numbers(given):
                        return call_numpy(function, tuple(arguments), dict(keywords))
            raise
        for array, values in before:
            if array.tobytes() != values:
                self._promote(array)
        if function is as_operand:
            self._trace.fresh.lent.update(birth.site for birth in map(self._birth, _writable(given)) if birth)
        return result

    def _tracked(self, make: partial[Any]) -> Any:
        result = make()
        if type(result) is not np.ndarray and type(result) not in (tuple, list):
            return result
        if (make.func is np.empty or make.func is np.empty_like) and not result.dtype.hasobject:
            result = np.zeros_like(result)
        is_single = type(result) is np.ndarray
        items, kind = [result] if is_single else list(result), type(result)
        owners = {
            place: weakref.ref(owner_of(each)) for place, each in enumerate(items) if self._is_new(each)
        }
        if not owners:
            return result
        site = _site()
        self._births |= {id(owner()): _Birth(owner, site, self._trace.body) for owner in owners.values()}
        if site not in self._trace.fresh.traced:
            return result
        del result
        for place in owners:
            items[place] = tensor = promoted(items[place])
            if isinstance(tensor, Promoted):
                self._births[id(tensor.values)] = _Birth(weakref.ref(tensor.values), site, self._trace.body)
        if len({id(owner) for owner in owners.values()}) < len(owners) or any(
            owner() is not None for owner in owners.values()
        ):
            # Something else holds it, and would miss the writes.
            raise _refusal()
        return items[0] if is_single else kind(items)

    def _is_new(self, value: Any) -> bool:
        if type(value) is not np.ndarray or not value.flags.writeable:
            return False
        owner = owner_of(value)
        return owner.flags.owndata and self._birth(owner) is None and self._outside.source(owner) is None

    def _birth(self, array: Any) -> _Birth | None:
        birth = self._births.get(id(owner := owner_of(array)))
        return birth if birth is not None and birth.array() is owner else None

    def _is_older(self, array: Any) -> bool:
        """Whether it is from before the body that is being traced."""
        body = self._trace.body
        return body is not None and ((birth := self._birth(array)) is None or birth.body is not body)

    def make_traced(self, array: Any) -> None:
        """Has the function traced again with a tensor for it, if it made the array and that is untried."""
        if birth := self._birth(array):
            self._trace.fresh.make_traced(birth.site)

    def _promote(self, array: Any) -> None:
        self.make_traced(array)
        raise _refusal()


def _refusal() -> InlocoError:
    with operating("assign"):
        raise AliasingError(
            "a traced value is written into an array whose memory belongs to another object; write into a "
            "copy() of it, or pass it as an argument"
        )


def _site() -> Site:
    return tuple((each.f_code.co_filename, each.f_lineno, each.f_lasti) for each in user_frames())


def _has_run_time_values(value: Any) -> bool:
    """Whether it holds a stand-in that could not be fixed under a guard."""
    return any(
        not (isinstance(each, Number) and each.is_visible) or each.varies
        for each in kinds.stand_ins_in(value)
    )


def _is_traced_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and _has_run_time_values(value)


def _has_only_numbers(values: Sequence[Any]) -> bool:
    """As its stand-ins; and no array that could change under a view of its constant copy."""
    return set(map(type, kinds.stand_ins_in(values))) == {Number} and not _writable(values)


def _writable(values: Iterable[Any]) -> list[Any]:
    return [each for each in values if isinstance(each, np.ndarray) and each.flags.writeable]


def _written(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Sequence[Any]:
    out = arguments[1] if function is write_results else keywords.get("out")
    if out is not None:
        return out if isinstance(out, tuple | list) else [out]
    if isinstance(function, np.ufunc):
        return arguments[function.nin :]
    if getattr(function, "__name__", None) not in _WRITERS:
        return ()
    # The methods of a ufunc come unbound.
    return arguments[1:2] if arguments and isinstance(arguments[0], np.ufunc) else arguments[:1]


def _is_array_method(function: Any) -> bool:
    return type(function) is MethodDescriptorType and function.__objclass__ is np.ndarray
