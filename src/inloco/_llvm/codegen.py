"""LLVM text to object code or assembly. Any number of threads may do this at once."""

import ctypes
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from inloco._base.target import Target
from inloco._llvm import calls
from inloco._llvm.passes import optimise
from inloco._llvm.render import ALL_PASSES, FEW_PASSES

# Set by the tests. Malformed text is then an exception, where LLVM would stop the process.
verifies = False


class _Machine:
    """One of LLVM's target machines, which one thread at a time may use."""

    def __init__(self, target: Target, optimises: bool) -> None:
        _initialise(target.triple)
        self.llvm = llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=llvm.get_host_cpu_name() if target.host else target.processor,
            features=_host_features() if target.host else target.features,
            opt=2 * optimises,
            reloc="pic",
            codemodel="small",
        )
        self.heading = f'target datalayout = "{self.llvm.target_data}"\ntarget triple = "{target.triple}"\n'


def _host_features() -> str:
    # LLVM shuffles bytes by SSE4a's `insertq`, which has no AVX form, and takes 100 ns among AVX code.
    return f"{llvm.get_host_cpu_features().flatten()},-sse4a"


_idle: defaultdict[tuple[Target, bool], list[_Machine]] = defaultdict(list)


@cache
def _initialise(triple: str) -> None:
    # Setting up the other processors' back ends would bring 10 MB of their code into memory.
    if triple.startswith("x86_64") == llvm.get_process_triple().startswith("x86_64"):
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


def object_code(text: str, target: Target, optimises: bool = True) -> bytes:
    return _generate(text, target, optimises, is_object=True)


def assembly(text: str, target: Target) -> str:
    return _generate(text, target, optimises=True, is_object=False).decode()


def _generate(text: str, target: Target, optimises: bool, is_object: bool) -> bytes:
    idle, message = _idle[target, optimises], ctypes.c_char_p()
    try:
        machine = idle.pop()
    except IndexError:
        machine = _Machine(target, optimises)

    def require(success: Any) -> Any:
        if not success:
            raise RuntimeError(f"LLVM refuses the code: {(message.value or b'').decode(errors='replace')}")
        return success

    with ExitStack() as stack:
        stack.callback(idle.append, machine)
        # The module goes with its context.
        stack.callback(calls.dispose_context, context := calls.create_context())
        module = require(calls.parse(context, (machine.heading + text).encode(), message))
        require(not (verifies and calls.verify(module, message)))
        level = 2 if text.startswith(ALL_PASSES) else int(optimises)
        optimise(module, machine.llvm, level, text.startswith(FEW_PASSES))
        buffer = require(calls.emit(machine.llvm, module, is_object, message))
        stack.callback(calls.dispose_buffer, buffer)
        return ctypes.string_at(calls.buffer_start(buffer), calls.buffer_size(buffer))
