"""A file on a disk or in an object store."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

from jaxfeed.context import Context
from jaxfeed.errors import DataError, MissingFileError
from jaxfeed.storage.stores import Store

_SAMPLE_BYTES = 1024
_SAMPLED_FILES = 4


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """A file as it was when the plan was built.

    Attributes:
        path: Absolute, or a URL.
        stamp: Changes when the file is written. It is empty for the library's own files.
        name: The path within `store`.
    """

    path: str
    size: int
    stamp: str = ""
    store: Store | None = None
    name: str = ""

    def read(self, start: int, stop: int) -> bytes:
        """Returns a range of the bytes, cut at the file's end."""
        stop = min(stop, self.size)
        if self.store is not None:
            return self.store.read(self.name, start, stop)
        try:
            with open(self.path, "rb") as opened:
                opened.seek(start)
                data = opened.read(max(stop - start, 0))
        except FileNotFoundError:
            data = b""
        if len(data) < stop - start:
            self.check_unchanged()
        return data

    def read_all(self) -> bytes:
        """Returns the bytes of a small file. A local one takes as few system calls as it can."""
        if self.store is not None:
            return self.read(0, self.size)
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            return self.read(0, self.size)
        try:
            data = os.read(descriptor, self.size + 1)
        finally:
            os.close(descriptor)
        if len(data) == self.size:
            return data
        self.check_unchanged()
        return self.read(0, self.size)

    def open(self, buffer: int = 1 << 22) -> BinaryIO:
        """Opens the file for reading in order. A remote one comes `buffer` bytes at a time."""
        if self.store is None:
            return open(self.path, "rb")
        return io.BufferedReader(Ranges(self), buffer)

    def check_once(self, context: Context) -> None:
        """Checks a remote file at a run's first read of it. Each time would double the requests."""

        def check() -> bool:
            self.check_unchanged()
            return True

        context.resource(("unchanged", self.path), check)

    def check_unchanged(self) -> None:
        if self.store is not None:
            return self.store.check_unchanged(self.name, self.size, self.stamp)
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            cure = "Put it back." if self.stamp else "Build the plan again, which restores it."
            raise MissingFileError(
                f"{self.path!r} has been removed since the plan was built. {cure}"
            ) from None
        if status.st_size != self.size:
            raise DataError(
                f"{self.path!r} has {status.st_size} bytes, but had {self.size} when the plan was "
                "built. Restore it, or finish writing it and build the plan again."
            )
        if self.stamp and str(status.st_mtime_ns) != self.stamp:
            raise DataError(
                f"{self.path!r} has been written to since the plan was built. Build it again."
            )


class Ranges(io.RawIOBase):
    """Shows ranged reads as a file. `held` lists ranges, by their start, that need no read."""

    def __init__(self, file: File, held: Sequence[tuple[int, bytes]] = ()) -> None:
        self._file, self._held, self._at = file, held, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self._file.size)[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        start, stop = self._at, min(self._at + len(buffer), self._file.size)
        for first, held in self._held:
            if first <= start and stop <= first + len(held):
                data: bytes | memoryview = memoryview(held)[start - first : stop - first]
                break
        else:
            data = self._file.read(start, stop)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def identity(files: Sequence[File]) -> list[tuple[str, int]]:
    """Returns names and sizes that stay the same when the files are moved or uploaded together."""
    names = [
        "/" + file.path.rpartition("://")[2].partition("?" if file.store else "\0")[0]
        for file in files
    ]
    root = os.path.commonpath(list(map(os.path.dirname, names)))
    return [
        (os.path.relpath(name, root), file.size) for name, file in zip(names, files, strict=True)
    ]


def sample(files: Sequence[File]) -> str:
    """Hashes the middle of a few of the files, to tell apart files of the same names and sizes."""
    digest, last = hashlib.blake2b(digest_size=8), len(files) - 1
    for number in sorted({last * n // (_SAMPLED_FILES - 1) for n in range(_SAMPLED_FILES)}):
        start = max((files[number].size - _SAMPLE_BYTES) // 2, 0)
        digest.update(files[number].read(start, start + _SAMPLE_BYTES))
    return digest.hexdigest()
