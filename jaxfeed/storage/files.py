"""Reads byte ranges of a local or remote file, and detects that the file has changed."""

import contextlib
import dataclasses
import hashlib
import io
import os
import re
import time
from collections.abc import Hashable, Sequence
from typing import Any, BinaryIO

from jaxfeed.errors import DataError, MissingFileError
from jaxfeed.runtime.context import Context
from jaxfeed.storage import urls
from jaxfeed.storage.stores import Store, put_back

_SAMPLE_BYTES = 1024
_SAMPLED_FILES = 4
_REBUILD = "Build the plan again, which restores it; if it is part of a save, run that again first."


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """A file, with the size and version that it had when the plan was built.

    Attributes:
        path: An absolute path, or a URL without its password and query.
        stamp: Its modification time or ETag. It is empty for files that jaxfeed wrote.
        name: Its path within `store`, if it is remote.
        modified: When it was written, in seconds, if the listing says.
    """

    path: str
    size: int
    stamp: str = ""
    store: Store | None = None
    name: str = ""
    modified: float = dataclasses.field(default=0, compare=False)

    @property
    def key(self) -> str:
        """Tells the file from any other in the index cache."""
        query = urls.query_hash(self.name)
        return f"{self.path}?{query}" if query else self.path

    def read(self, start: int, stop: int) -> bytes:
        """Returns the bytes from `start` to `stop`, or to the end of the file if that is sooner."""
        stop = min(stop, self.size)
        if self.store is not None:
            return self.store.read(self.name, start, stop)
        if len(data := self._read_locally(start, stop - start)) < stop - start:
            self.check_unchanged()
        return data

    def read_checked(self, start: int, stop: int, context: Context) -> bytes:
        """Like `read`, but raises if the file is no longer the one that the plan was built from."""
        if self.store is not None and self.store.has_costly_lookups:
            self.check_once(context)
            return self.read(start, stop)
        if self.store is not None:
            return self.store.read_checked(self.name, start, stop, self.size, self.stamp)
        data = self.read(start, stop)
        self.check_unchanged()
        return data

    def read_all(self) -> bytes:
        """Returns all of a small file. A local one must still have its size."""
        if self.store is not None:
            return self.read(0, self.size)
        if len(data := self._read_locally(0, self.size + 1)) != self.size:
            self.check_unchanged()
        return data

    def _read_locally(self, start: int, count: int) -> bytes:
        """Makes few system calls, since each gives up the GIL. A missing file has no bytes."""
        data = b""
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                while len(data) < min(count, self.size - start) and (
                    more := os.pread(descriptor, count - len(data), start + len(data))
                ):
                    data += more
            finally:
                os.close(descriptor)
        return data

    def open(self, buffer: int = 1 << 22) -> BinaryIO:
        """Opens the file for sequential reading. A remote file is read `buffer` bytes at a time."""
        if self.store is None:
            return open(self.path, "rb")
        return io.BufferedReader(RangeReader(self), buffer)

    def check_once(self, context: Context) -> None:
        """Checks a remote file once a minute. A check per read would double the requests."""
        if self.store is not None:
            checked = context.resource((File, int(time.monotonic() // 60)), set[Hashable])
            if id(self.store.fs) not in checked:
                checked.add(id(self.store.fs))
                self.store.refresh()
            if (self.store, self.name) not in checked:
                self.check_unchanged()
                checked.add((self.store, self.name))

    def check_unchanged(self) -> None:
        if self.store is not None:
            return self.store.check_unchanged(self.name, self.size, self.stamp)
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            cure = put_back(self.size) if self.stamp else _REBUILD
            raise MissingFileError(
                f"{self.path!r} has been removed since the plan was built. {cure}"
            ) from None
        if status.st_size != self.size:
            raise DataError(
                f"{self.path!r} has {status.st_size} bytes, but had {self.size} when the plan was "
                "built. Restore it; or finish writing it, build the plan again and start afresh."
            )
        if self.stamp and str(status.st_mtime_ns) != self.stamp:
            raise DataError(
                f"{self.path!r} has been written to since the plan was built. Build it again."
            )


class RangeReader(io.RawIOBase):
    """A seekable file object over a `File`. `prefetched` holds `(start, bytes)` read earlier."""

    def __init__(self, file: File, prefetched: Sequence[tuple[int, bytes]] = ()) -> None:
        self._file, self._prefetched, self._position = file, prefetched, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._file.size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._file.size)
        for offset, cached in self._prefetched:
            if offset <= start and stop <= offset + len(cached):
                data: bytes | memoryview = memoryview(cached)[start - offset : stop - offset]
                break
        else:
            data = self._file.read(start, stop)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def identity(files: Sequence[File]) -> list[tuple[str, int]]:
    """Returns relative names and sizes, which stay the same if the files are moved together."""
    paths = (
        re.split(r"::(?=\w+://)|\?", file.path)[0] if file.store else file.path for file in files
    )
    names = ["/" + path.rpartition("://")[2] for path in paths]
    root = os.path.commonpath(list(map(os.path.dirname, names)))
    return [
        (os.path.relpath(name, root), file.size) for name, file in zip(names, files, strict=True)
    ]


def sample(files: Sequence[File]) -> str:
    """Hashes the middle of a few files, to tell apart datasets with the same names and sizes."""
    digest, last = hashlib.blake2b(digest_size=8), len(files) - 1
    for number in sorted({last * n // (_SAMPLED_FILES - 1) for n in range(_SAMPLED_FILES)}):
        start = max((files[number].size - _SAMPLE_BYTES) // 2, 0)
        digest.update(files[number].read(start, start + _SAMPLE_BYTES))
    return digest.hexdigest()
