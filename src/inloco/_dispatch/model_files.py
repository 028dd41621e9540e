"""A model's file and its external data, as the cache knows them: by their contents."""

from __future__ import annotations

import io
import os
import stat
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from inloco._artifact import cache
from inloco._artifact.digests import CHUNK_BYTES, digest_of, digest_of_spans, sha256
from inloco._base.dtypes import Array
from inloco._base.errors import ModelError

# The spans of other files that a model reads: offsets and lengths, by location.
Listing = dict[str, list[tuple[int, int]]]


class HashedFile(io.RawIOBase):
    """An open file with a digest. It notices if what is read from it later is not what was hashed."""

    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self.path, self._file, self._position = path, file, 0
        self.size = os.fstat(file.fileno()).st_size
        self._digests = digest_of_spans(file, [(0, self.size)], sha256)
        self.digest = sha256(memoryview(self._digests)).hex()
        # The permissions of what the cache keeps of it.
        self.mode = _mode_for(path)
        self.is_intact = True
        # The one that was read last.
        self._chunk_number, self._chunk = -1, memoryview(b"")
        self._external: dict[str, dict[tuple[int, int], bytes]] = {}

    @staticmethod
    def open(source: object) -> HashedFile | None:
        """None unless this is the path of an ordinary file that can be read."""
        if not isinstance(source, str | os.PathLike):
            return None
        path = Path(os.fsdecode(source))
        try:
            if not path.is_file():
                return None
            with ExitStack() as stack:
                hashed = HashedFile(path, stack.enter_context(path.open("rb")))
                stack.pop_all()
                return hashed
        except (OSError, ValueError):
            return None

    def __fspath__(self) -> str:
        return str(self.path)

    def close(self) -> None:
        self._chunk = memoryview(b"")
        self._file.close()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, count = memoryview(buffer), 0
        while count < len(target) and self._position < self.size:
            number, start = divmod(self._position, CHUNK_BYTES)
            piece = self._chunk_at(number)[start : start + len(target) - count]
            if not piece:
                break
            target[count : count + len(piece)] = piece
            count, self._position = count + len(piece), self._position + len(piece)
            piece.release()
        return count

    def _chunk_at(self, number: int) -> memoryview:
        if self._chunk_number != number:
            self._chunk_number, self._chunk = -1, memoryview(b"")
            self._file.seek(number * CHUNK_BYTES)
            self._chunk_number, self._chunk = number, memoryview(self._file.read(CHUNK_BYTES))
            digest = sha256(self._chunk)
            self.is_intact &= self._digests.startswith(digest, number * len(digest))
        return self._chunk

    def note_external(self, location: str, path: Path, offset: int, contents: Array) -> None:
        """For the front end to report each span of external data that it has read."""
        if location not in self._external:
            self.mode &= _mode_for(path)
        digest = digest_of(contents.data, sha256)
        known = self._external.setdefault(location, {}).setdefault((offset, len(contents)), digest)
        self.is_intact &= known == digest

    def total_size(self) -> int:
        return self.size + sum(length for spans in self._external.values() for _, length in spans)

    def external_as_read(self) -> tuple[Listing, bytes]:
        """With its digest."""
        spans = {location: list(digests) for location, digests in self._external.items()}
        return spans, b"".join(each for it in self._external.values() for each in it.values())

    def external_digest(self, listing: Listing) -> bytes:
        """As the files are now. Raises `OSError` or `ModelError` if they are missing or out of bounds."""
        digests = []
        for location, spans in listing.items():
            path = external_file(location, self.path)
            self.mode &= _mode_for(path)
            with path.open("rb") as file:
                digests.append(digest_of_spans(file, spans, sha256))
        return b"".join(digests)


def opened(path: str | os.PathLike[str]) -> Any:
    """As a binary stream."""
    return path if isinstance(path, HashedFile) else open(path, "rb")


def _mode_for(path: Path) -> int:
    """Everybody may read the copy only if everybody can reach and read the original."""
    reading, path = stat.S_IRGRP | stat.S_IROTH, path.resolve()
    is_public = path.stat().st_mode & reading == reading and is_open_to_all(path.parent)
    return cache.PUBLIC if is_public else cache.PRIVATE


def is_open_to_all(folder: Path) -> bool:
    entering, folder = stat.S_IXGRP | stat.S_IXOTH, folder.resolve()
    return all(each.stat().st_mode & entering == entering for each in (folder, *folder.parents))


def external_file(location: str, model: Path | None) -> Path:
    """The file that a tensor's `location` names, which must lie in the model's folder."""
    if model is None:
        raise ModelError(f"its data is in the file {location!r}; load the model by its path, to locate that")
    try:
        found = (model.parent / location).resolve()
        # Download caches link both the model and its data into one store, so that counts as its folder too.
        is_inside = found.is_relative_to(model.parent.resolve()) or found.parent == model.resolve().parent
        if Path(location).anchor or ".." in Path(location).parts or not is_inside:
            raise ModelError(f"its data file {location!r} is outside the model's folder")
        if not found.is_file():
            raise ModelError(f"its data file {location!r} is missing from {model.absolute().parent}")
    except ModelError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot find its data file {location!r}: {error}") from None
    return found
