"""The files that commands write."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from inloco._base.errors import ArgumentError


def check_destination(path: Path, suffix: str, sources: Iterable[Path]) -> None:
    """Refuses, before any work is done, a place where the results cannot or must not go."""
    try:
        if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
            raise ArgumentError(f"cannot write {path}: it is the model or one of the inputs")
        if path.suffix != suffix:
            raise ArgumentError(f"cannot write {path}: the output's name must end in {suffix}")
        if path.exists() and not path.is_file():
            raise ArgumentError(f"cannot write {path}: it is not a regular file")
        if not path.parent.is_dir():
            raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """A file to write. It is removed afterwards, unless it has been moved to `path`."""
    temporary = path.with_name(f".inloco-{secrets.token_hex(8)}.tmp")
    try:
        yield temporary
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which becomes `path` only if all goes well."""
    with temporary_beside(path) as temporary:
        yield temporary
        temporary.replace(path)
