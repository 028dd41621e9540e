"""The cache's folder. Any fault in reading or writing is a miss: the cache only saves time.

A file is complete before it gets its name, and from then on is only ever replaced or unlinked.
"""

import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from inloco._base.errors import ArgumentError
from inloco._base.forks import imported
from inloco._base.version import __version__

KERNEL, PROGRAM, CONSTANTS = "kernel", "program", "constants"
PUBLIC, PRIVATE = 0o644, 0o600

_OWN_FILE = re.compile(rf"[0-9a-f]{{64}}(\.[0-9a-f]+)?\.({KERNEL}|{PROGRAM}|{CONSTANTS})")
_DEFAULT_LIMIT = 8 << 30
_SEAL_BYTES = 32
# Kernels are many and small, so they have a share of their own, which keeps the folder quick to list.
_KERNEL_SHARE, _MOST_KERNEL_BYTES = 8, 128 << 20
# Pruning them still takes longer than compiling one. So for each of these bytes in their share one write goes
# without, which overshoots it by about a fortieth.
_SLACK_BYTES = 1 << 18
_BLOCK_BYTES = 4096
# Those that a model passes through on its way to code, besides NumPy.
_LIBRARIES = ("llvmlite", "ml_dtypes", "onnx", "onnx_weekly", "tflite")
# What lies under an entry's name may be a pipe, which must not be waited for, or a link to any other file.
_PLAINLY = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def folder() -> Path:
    """Raises `OSError` if it would lie in an unknown home folder, as for a container's bare user id."""
    try:
        name = os.environ.get("INLOCO_CACHE_DIR") or imported("platformdirs").user_cache_dir("inloco")
        return Path(name).expanduser()
    except (RuntimeError, KeyError, ValueError) as error:
        raise OSError(f"there is no cache folder: {error}") from None


def limit() -> int:
    text = os.environ.get("INLOCO_CACHE_BYTES", "").strip()
    if text and not (text.isdecimal() and len(text) < 20):
        raise ArgumentError(f"INLOCO_CACHE_BYTES must be a whole number of bytes, not {text!r}")
    return int(text) if text else _DEFAULT_LIMIT


def _installation() -> bytes:
    """A digest of inloco's source and version, the system, and the versions of Python and the libraries."""
    versions = __version__, sys.platform, sys.version_info[:2], np.__version__, _versions()
    digest = hashlib.sha256(repr(versions).encode())
    for parent, folders, names in os.walk(_PACKAGE):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".ll", ".pyc")):
                with open(os.path.join(parent, name), "rb", buffering=0) as file:
                    digest.update(os.fsencode(name) + file.read())
    return digest.digest()


def _versions() -> list[str]:
    """From the names of their records, since `importlib.metadata` takes longer than a warm load."""
    starts, found = tuple(f"{name}-" for name in _LIBRARIES), dict[str, list[str]]()
    for path in sys.path:
        with suppress(OSError):
            names = [each for each in os.listdir(path or ".") if each.startswith(starts)]
            for start in starts:
                # A later folder's is never imported.
                if records := [each for each in names if each.startswith(start) and each.endswith("-info")]:
                    found.setdefault(start, records)
    return sorted(each for records in found.values() for each in records)


# Taken now, since an upgrade may replace the files while this process runs.
_INSTALLATION = _installation()


def key_of(*parts: object) -> str:
    """The name of what this installation makes of the parts. Their `repr` must tell all about them."""
    # Escaping a kernel's text would take longer than hashing it.
    texts = [each if type(each) is str else repr(each) for each in parts]
    lengths = repr([(len(text), type(each) is str) for text, each in zip(texts, parts, strict=True)])
    spelled = "".join([lengths, *texts]).encode(errors="surrogatepass")
    return hashlib.sha256(_INSTALLATION + spelled).hexdigest()


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is run, so whoever could have written it could act as this user."""
    if sys.platform == "win32":
        return True
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid in (0, os.geteuid()) and not is_shared


def open_entry(key: str, kind: str, mode: int = PUBLIC) -> BufferedReader:
    """Raises `OSError` unless it can be trusted. It counts as used, and loses permissions beyond `mode`."""
    path = folder() / f"{key}.{kind}"
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | _PLAINLY))  # noqa: SIM115
    status = os.fstat(file.fileno())
    if not _is_trusted(status):
        file.close()
        raise PermissionError(f"another user could have written {path}")
    with suppress(OSError):
        if sys.platform != "win32" and stat.S_IMODE(status.st_mode) & ~mode:
            os.fchmod(file.fileno(), status.st_mode & mode)
    touch(key, kind)
    return file


def share(key: str, kind: str) -> None:
    """Lets everybody read an entry, if it is this user's."""
    if sys.platform != "win32":
        with suppress(OSError), open_entry(key, kind) as file:
            os.fchmod(file.fileno(), PUBLIC)


def touch(key: str, kind: str) -> bool:
    """Counts an entry as used, if that is permitted. False if it is gone."""
    path = folder() / f"{key}.{kind}"
    try:
        os.utime(path)
    except OSError:
        return path.exists()
    return True


def put_entry(key: str, kind: str, pieces: Iterable[Any], mode: int = PUBLIC) -> None:
    """Writes the pieces' bytes, or raises `OSError`."""
    parent = folder()
    # A folder that the user names may be meant for others, as in a container.
    parent.mkdir(0o755 if os.environ.get("INLOCO_CACHE_DIR") else 0o700, parents=True, exist_ok=True)
    partial = parent / f"{key}.{os.urandom(8).hex()}.{kind}"
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(pieces)
        partial.replace(parent / f"{key}.{kind}")
    finally:
        partial.unlink(missing_ok=True)


def _seal(key: str, data: bytes | memoryview) -> bytes:
    # Covers the key too, so that a sound entry under another's name is refused.
    digest = hashlib.sha256(key.encode())
    digest.update(data)
    return digest.digest()


def read(key: str, kind: str = KERNEL, mode: int = PUBLIC) -> bytes | None:
    try:
        with open_entry(key, kind, mode) as file:
            entry = file.read()
    except (OSError, MemoryError):
        return None
    data = entry[_SEAL_BYTES:]
    return data if entry[:_SEAL_BYTES] == _seal(key, data) else None


def write(key: str, data: bytes) -> None:
    """Keeps a kernel, if it can."""
    with suppress(OSError):
        write_sealed(key, data, KERNEL, PUBLIC)


def write_sealed(key: str, data: bytes, kind: str, mode: int) -> None:
    """For `read`. It raises `OSError` if it cannot."""
    require_room(len(data) + _SEAL_BYTES, kind)
    put_entry(key, kind, (_seal(key, data), data), mode)
    if kind != KERNEL or int(key[:8], 16) % (1 + _room(kind) // _SLACK_BYTES) == 0:
        prune(kind)


def _room(kind: str) -> int:
    for_kernels = min(limit() // _KERNEL_SHARE, _MOST_KERNEL_BYTES)
    return for_kernels if kind == KERNEL else limit() - for_kernels


def require_room(size: int, kind: str = PROGRAM) -> None:
    if size > _room(kind):
        raise OSError(f"it takes {size} bytes, and INLOCO_CACHE_BYTES leaves room for {_room(kind)}")


def prune(kind: str) -> None:
    """Unlinks the kernels, or the other files, that were used longest ago, until the rest fit."""
    files = []
    for entry in os.scandir(folder()):
        if entry.name.endswith(KERNEL) == (kind == KERNEL) and _OWN_FILE.fullmatch(entry.name):
            with suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), entry.path))
    room = _room(kind)
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                os.unlink(path)
