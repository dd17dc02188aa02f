"""Media files that rows name by a path below a `root=`, and reads of them by range."""

import contextlib
import errno
import functools
import os
import posixpath
import stat
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any, Self, TypeAlias

import numpy as np

from jaxfeed.errors import DataError, SpecError
from jaxfeed.storage import limits, urls
from jaxfeed.storage.files import File
from jaxfeed.storage.stores import Store

Root: TypeAlias = str | os.PathLike[str] | None

_SKIP = 'or leave such rows out with on_error="skip"'
_FEWEST_BYTES, _MOST_BYTES = 1 << 13, 1 << 22  # in a request whose size is a guess
_MOST_FILES = 64  # whose headers are kept
_LOOKUP_SECONDS = 60  # for which a remote file's size and version are trusted


def locate(root: str | os.PathLike[str], path: Any) -> File:
    """Returns the file that a row names. Rows are data, so the path must stay below `root`."""
    path = path[()] if isinstance(path, np.ndarray) else path
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"With root=, the field must hold a path, but it is a {type(path).__name__}. Name "
            "another with field=, decode the path to a str, or omit root= for a file's bytes."
        )
    root, given = os.fspath(root), str(os.fspath(path))
    folder = (root if "://" in root else os.path.abspath(root)).rstrip("/") + "/"
    name = posixpath.normpath(given.removeprefix(folder))
    if name.partition("/")[0] in ("", "..") or "://" in given.removeprefix(folder) or "\0" in name:
        raise DataError(
            f"The path {urls.redacted(given)!r} leaves root={urls.redacted(root)!r}. Give a root "
            f"that holds it, {_SKIP}."
        )
    try:
        if "://" in root:
            return _in_store(folder, name, time.monotonic() // _LOOKUP_SECONDS)
        if stat.S_ISREG((status := os.stat(folder + name)).st_mode):
            return File(folder + name, status.st_size, str(status.st_mtime_ns))
    except (FileNotFoundError, NotADirectoryError):
        _check_root(folder)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
    raise DataError(
        f"There is no file {name!r} in root={urls.redacted(root)!r}. Put it there, {_SKIP}."
    )


def _check_root(folder: str) -> None:
    """Under a wrong root every row would be missing, and `on_error="skip"` would hide it."""
    if urls.is_http(folder):  # a server need not list its folders
        return
    if not (_has_folder(folder) if "://" in folder else os.path.isdir(folder)):
        raise SpecError(f"root is {urls.redacted(folder)!r}, which is no folder. Check the path.")


def _has_folder(url: str) -> bool:
    store = _store(url)
    return bool(store.request(f"the lookup of {urls.redacted(url)!r}", "exists", store.root))


@functools.lru_cache(_MOST_FILES)
def _store(url: str) -> Store:
    return Store(url, None)


@functools.lru_cache(1 << 12)
def _in_store(folder: str, name: str, minute: float) -> File:
    store = _store(folder)
    own = urllib.parse.quote(name) if urls.is_http(folder) else name
    info = store.info(full := f"{store.root.rstrip('/')}/{own}")
    if info["type"] != "file" or info["size"] is None:
        raise FileNotFoundError(name)
    return File(store.url(full), info["size"], store.stamp(full, info), store, full)


@contextlib.contextmanager
def naming(file: File | bytes) -> Iterator[None]:
    """Says which file a `DataError` is about."""
    try:
        yield
    except DataError as error:
        if isinstance(file, File):
            error.add_note(f"jaxfeed: in the file {file.path!r}.")
        raise


def whole(file: File | bytes) -> bytes:
    if isinstance(file, bytes):
        return file
    if file.size > limits.RECORD_BYTES:
        raise DataError(
            f"{file.path!r} would have to be read whole, but has {file.size} bytes, over the limit "
            f"of {limits.RECORD_BYTES}. For sound or video, ask for seconds= of an MP4, Matroska, "
            f"FLAC or WAV file, {_SKIP}."
        )
    return file.read_all()


def head(file: File | bytes, count: int) -> bytes:
    if isinstance(file, bytes):
        return file[:count]
    with Reader(file) as reader:
        return bytes(memoryview(out := bytearray(count))[: reader.readinto(out)])


def tail(file: File | bytes, count: int) -> bytes:
    if isinstance(file, bytes):
        return file[-count:]
    return file.read(max(file.size - count, 0), file.size)


@functools.lru_cache(_MOST_FILES)
def _header(file: File) -> list[tuple[int, bytes]]:
    """Holds what was fetched of a remote file to open it, as `(start, bytes)`."""
    return []


class Reader:
    """A file object for a codec's callbacks. It holds no descriptor.

    A codec would take an error in a callback for damage, or print it. So a read that fails gives no
    bytes, and its error is raised on leaving `with`.
    """

    def __init__(self, file: File | bytes) -> None:
        self._file, self._at, self._guess = file, 0, _FEWEST_BYTES
        self._error: BaseException | None = None
        self.size = len(file) if isinstance(file, bytes) else file.size
        self._block = 0, file if isinstance(file, bytes) else b""
        self._is_remote = isinstance(file, File) and file.store is not None
        self._header = _header(file) if self._is_remote else []
        self._is_opening, self._expected = True, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error from None

    def expect(self, count: int) -> None:
        """Says that the header has been read, and about how many bytes the next request needs."""
        self._is_opening, self._expected = False, count

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        """A damaged header may point anywhere."""
        at = (0, self._at, self.size)[whence] + offset
        self._at = at if 0 <= at < 1 << 62 else self.size
        return self._at

    def read(self, count: int) -> bytes:
        """Returns no more than is at hand, unless nothing is."""
        if self._at >= self.size or self._error is not None:
            return b""
        blocks = (
            each for each in (self._block, *self._header) if 0 <= self._at - each[0] < len(each[1])
        )
        start, data = next(blocks, None) or self._fetch(count)
        data = data[self._at - start : self._at - start + count]
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        done = 0
        while done < len(buffer) and (data := self.read(len(buffer) - done)):
            buffer[done : done + len(data)] = data
            done += len(data)
        return done

    def _fetch(self, count: int) -> tuple[int, bytes]:
        """Requests grow while a codec reads on, unless their size was expected."""
        assert isinstance(self._file, File)
        if self._is_remote:
            goes_on = self._at == self._block[0] + len(self._block[1])
            self._guess = min(2 * self._guess, _MOST_BYTES) if goes_on else _FEWEST_BYTES
            count = min(self._expected, 4 * _MOST_BYTES) or self._guess
            self._guess = _FEWEST_BYTES // 2 if self._expected else self._guess
            self._expected = 0
        try:
            self._block = self._at, self._file.read(self._at, self._at + count)
        except BaseException as error:
            self._error = error
            return self._at, b""
        is_header = self._is_remote and self._is_opening
        if is_header and sum(len(data) for _, data in self._header) < _MOST_BYTES:
            self._header.append(self._block)
        return self._block
