"""Digests of large files, chunk by chunk so that several threads can share the work."""

import hashlib
import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import BufferedReader

from inloco._base.threads import thread_count

CHUNK_BYTES = 1 << 18
_BYTES_PER_THREAD = 1 << 21
# Reading is serial, and keeps up with no more.
_MOST_THREADS = 6

Digest = Callable[[memoryview], bytes]


def sha256(data: memoryview) -> bytes:
    return hashlib.sha256(data).digest()


def crc32(data: memoryview) -> bytes:
    """Three times as fast, and enough to find damage."""
    return zlib.crc32(data).to_bytes(4)


def digest_of(data: memoryview, digest: Digest) -> bytes:
    """Those of its chunks, one after another."""
    return b"".join(digest(data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES))


def digest_of_spans(file: BufferedReader, spans: Sequence[Sequence[int]], digest: Digest) -> bytes:
    """`digest_of` each span's bytes, by offset and length. Raises `OSError` if some cannot be read."""
    chunks = [
        (offset + start, min(CHUNK_BYTES, length - start))
        for offset, length in spans
        for start in range(0, length, CHUNK_BYTES)
    ]
    digests, numbers, reading = [b""] * len(chunks), iter(range(len(chunks))), threading.Lock()

    def work() -> None:
        # Not mapped: the process would then count all of it as its memory, and die if the file were cut.
        buffer = memoryview(bytearray(max((length for _, length in chunks), default=0)))
        with suppress(OSError, ValueError):
            for number in numbers:
                offset, length = chunks[number]
                with reading:
                    file.seek(offset)
                    is_whole = file.readinto(buffer[:length]) == length
                if is_whole:
                    digests[number] = digest(buffer[:length])

    size = sum(length for _, length in spans)
    count = min(size // _BYTES_PER_THREAD, thread_count(None), _MOST_THREADS)
    together(*[work] * max(count, 1))
    if not all(digests):
        raise OSError("the file is cut short, or cannot be read")
    return b"".join(digests)


def together(first: Callable[[], object], *others: Callable[[], object]) -> None:
    """Runs the first here, and meanwhile each of the others on a thread, or afterwards if there is none."""
    threads = [threading.Thread(target=each, name="inloco cache") for each in others]
    try:
        with suppress(RuntimeError):
            for thread in threads:
                thread.start()
        first()
    finally:
        for thread, job in zip(threads, others, strict=True):
            if thread.ident is None:
                job()
            else:
                thread.join()
