"""Object code on disk. Any fault in reading or writing is a miss: the cache only saves time."""

import hashlib
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

_SUFFIX = ".kernel"
_DIGEST_BYTES = 32
# About 100 MB of typical kernels.
ENTRY_LIMIT = 20_000
_PRUNE_ONE_WRITE_IN = 500


def _folder() -> Path:
    """Raises `OSError` if it would lie in an unknown home folder, as for a container's bare user id."""
    try:
        if not (folder := os.environ.get("INLOCO_CACHE_DIR")):
            import platformdirs

            folder = platformdirs.user_cache_dir("inloco")
        return Path(folder).expanduser()
    except (RuntimeError, KeyError, ValueError) as error:
        raise OSError(f"there is no cache folder: {error}") from None


def _seal(key: str, code: bytes) -> bytes:
    # Covers the key too, so that a sound entry under another's name is refused.
    return hashlib.sha256(key.encode() + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is run, so whoever could have written it could act as this user."""
    if sys.platform == "win32":
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(key: str) -> bytes | None:
    try:
        with (_folder() / f"{key}{_SUFFIX}").open("rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            entry = file.read()
    except OSError:
        return None
    code = entry[_DIGEST_BYTES:]
    return code if entry[:_DIGEST_BYTES] == _seal(key, code) else None


def write(key: str, code: bytes) -> None:
    with suppress(OSError):
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = folder / f"{key}.{os.urandom(8).hex()}{_SUFFIX}"
        try:
            # A umask that lets the group write would make it untrusted.
            partial.touch(0o644, exist_ok=False)
            partial.write_bytes(_seal(key, code) + code)
            partial.replace(folder / f"{key}{_SUFFIX}")
        finally:
            partial.unlink(missing_ok=True)
        if int(key[:8], 16) % _PRUNE_ONE_WRITE_IN == 0:
            prune(ENTRY_LIMIT)


def prune(limit: int) -> None:
    """Keep the `limit` newest entries."""
    entries = sorted(_folder().glob(f"*{_SUFFIX}"), key=lambda entry: entry.stat().st_mtime, reverse=True)
    for entry in entries[limit:]:
        entry.unlink()
