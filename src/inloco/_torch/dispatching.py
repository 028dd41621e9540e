"""A dispatcher that runs on PyTorch's threads, and on tensors' addresses without making arrays of them."""

import ctypes
from collections.abc import Sequence
from functools import cache
from types import BuiltinFunctionType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from inloco._base.dtypes import Array
from inloco._base.threads import thread_count
from inloco._devices.device import AnyArray
from inloco._dispatch.adapting import Adapted
from inloco._dispatch.calls import Call, Misfit, NeedsCopies
from inloco._dispatch.dispatcher import Dispatcher
from inloco._runtime import native
from inloco._runtime.executable import Executable


class _Arenas(list[Array]):
    """Unlike a list, it can be referred to weakly."""


# The parts of all graphs take turns, so they share their scratch memory, for as long as any of them lives.
_shared: WeakValueDictionary[str, _Arenas] = WeakValueDictionary()


@cache
def _openmp() -> native.OpenMP | None:
    """That which PyTorch's library is linked to."""
    if not torch.backends.openmp.is_available():
        return None
    try:
        library = ctypes.CDLL(torch._C.__file__)
        return native.OpenMP.of(library)
    except (AttributeError, OSError):
        return None


class TorchDispatcher(Dispatcher):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arenas = _shared.setdefault("arenas", _Arenas())

    def prepare(
        self, arguments: Sequence[Any], outs: Sequence[AnyArray] | None, adapted: Adapted
    ) -> Call | NeedsCopies | Misfit:
        """Idle threads of two pools would each spin while the other's work, so we borrow PyTorch's."""
        call = super().prepare(arguments, outs, adapted)
        if isinstance(call, Call) and _is_native(call) and (openmp := _openmp()):
            assert call.executable.artifact.runner is not None
            if thread_count(self.variants.options.threads) <= torch.get_num_threads():
                call.run = native.runner(call.executable.artifact.runner, openmp).run
        return call

    def call_by_address(self, arguments: Sequence[Any]) -> Call | None:
        """The call for `run_at`, if that can serve arrays like these."""
        call = self.adapt(arguments, None, self.prepare)
        is_direct = isinstance(call, Call) and not (call.traced.is_indirect or call.fixed_arrays)
        return call if is_direct and _is_native(call) else None

    def run_at(self, call: Call, leading: list[Any], inputs: Sequence[Any], outputs: list[Any]) -> bool:
        """`leading` are the arguments before the `inputs`. These and the packed `outputs` are addresses.

        False, with nothing written, if they overlap otherwise than the call expects.
        """
        arrays = [each for each in leading if type(each) is np.ndarray]
        return self._run(call, [*leading, *inputs], [*arrays, *inputs], outputs, None) is not None


def _is_native(call: Call) -> bool:
    """Whether it is the runner's own function, with no Python around it."""
    return isinstance(call.executable, Executable) and isinstance(call.run, BuiltinFunctionType)
