"""llvmlite's C functions, for threads that share no context, module or target machine.

Its Python classes take one lock for each call, and give up the GIL, which takes 5 ms to win back from a
busy thread. Here there is no lock, and only the long calls give up the GIL.
"""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from llvmlite.binding import ffi

# Its symbols include those of the C++ library that it is linked to.
library = ctypes.PyDLL(ffi.lib._name, handle=ffi.lib._handle)
_Message = ctypes.POINTER(c_char_p)


def _brief(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((f"LLVMPY_{name}", library))


def _long(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"LLVMPY_{name}", library))


@cache
def adder_of(name: str) -> Any:
    """The function that adds this pass to a pipeline."""
    return _brief(f"module_Add{name}Pass", None, c_void_p)


create_context = _brief("ContextCreate", c_void_p)
dispose_context = _brief("ContextDispose", None, c_void_p)
parse = _brief("ParseAssembly", c_void_p, c_void_p, c_char_p, _Message)
verify = _brief("VerifyModule", c_int, c_void_p, _Message)
create_builder = _brief("CreatePassBuilder", c_void_p, c_void_p, c_void_p)
dispose_builder = _brief("DisposePassBuilder", None, c_void_p)
# Newer releases ignore the last argument, the level of optimisation for size.
standard_pipeline = _brief("buildPerModuleDefaultPipeline", c_void_p, c_void_p, c_int, c_int)
create_pipeline = _brief("CreateNewModulePassManager", c_void_p)
run_pipeline = _long("RunNewModulePassManager", None, c_void_p, c_void_p, c_void_p)
dispose_pipeline = _brief("DisposeNewModulePassManger", None, c_void_p)
emit = _long("TargetMachineEmitToMemory", c_void_p, c_void_p, c_void_p, c_int, _Message)
buffer_start = _brief("GetBufferStart", c_void_p, c_void_p)
buffer_size = _brief("GetBufferSize", c_size_t, c_void_p)
dispose_buffer = _brief("DisposeMemoryBuffer", None, c_void_p)
