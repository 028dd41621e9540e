"""Memory that holds machine code. It is filled, then sealed, and is never writable and executable at once."""

import ctypes
import errno
import mmap
import os
import sys
import weakref
from functools import cache

from inloco._base.errors import DeviceError


class ExecutableMemory:
    """A copy of `code` at the start of a page. It stays mapped for as long as this object lives."""

    def __init__(self, code: bytes | bytearray) -> None:
        try:
            self.address = self._map(bytes(code))
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise DeviceError(f"there is no memory left for machine code ({error.strerror})") from None
            raise DeviceError(
                f"this system forbids executable memory, which inloco needs to run its kernels "
                f"({error.strerror})"
            ) from None

    if sys.platform == "win32":

        def _map(self, code: bytes) -> int:
            commit, release, read_write, execute_read = 0x3000, 0x8000, 0x04, 0x20
            system, size = _system(), ctypes.c_size_t(len(code))
            system.VirtualAlloc.restype = ctypes.c_void_p
            start = ctypes.c_void_p(system.VirtualAlloc(None, size, commit, read_write))
            if not start.value:
                raise ctypes.WinError(ctypes.get_last_error())
            weakref.finalize(self, system.VirtualFree, start, ctypes.c_size_t(0), release).atexit = False
            ctypes.memmove(start, code, len(code))
            if not system.VirtualProtect(start, size, execute_read, ctypes.byref(ctypes.c_ulong())):
                raise ctypes.WinError(ctypes.get_last_error())
            system.FlushInstructionCache(ctypes.c_void_p(-1), start, size)
            return start.value

    else:

        def _map(self, code: bytes) -> int:
            self._pages = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
            self._pages.write(code)
            address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
            start, size = ctypes.c_void_p(address), ctypes.c_size_t(len(code))
            if _system().mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            # ARM's instruction cache does not see stores. Linux brings it up to date when a new page first
            # becomes executable, and macOS has to be asked.
            if sys.platform == "darwin":
                _system().sys_icache_invalidate(start, size)
            return address


@cache
def _system() -> ctypes.CDLL:
    if sys.platform == "win32":
        return ctypes.WinDLL("kernel32", use_last_error=True)
    return ctypes.CDLL(None, use_errno=True)
