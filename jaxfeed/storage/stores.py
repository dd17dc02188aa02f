"""Reads from object stores and other URLs through fsspec, and retries transient errors."""

import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxfeed.errors import DataError

T = TypeVar("T")

CONNECTIONS = 16  # parallel requests for each thread that reads
_ATTEMPTS = 6
_FIRST_PAUSE_SECONDS = 0.1
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, TypeError, ValueError)
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_CONTENT_STAMPS = ("ETag", "etag", "generation")  # these change only when the contents do
_STAMPS = (*_CONTENT_STAMPS, "md5Hash", "LastModified", "updated", "mtime", "created")
_ONE_HANDLE = {"tar", "zip", "libarchive", "ftp", "sftp", "ssh"}
_ONE_HANDLE_LOCK = threading.RLock()
_jitter = random.Random()


class Store:
    """The fsspec file system of a URL, and the URL's path within it, `root`."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        import fsspec

        try:
            self.fs, self.root = fsspec.core.url_to_fs(url, **(options or {}))
        except ImportError as error:
            if extra := _EXTRAS.get(url.partition("://")[0]):
                error.add_note(f'jaxfeed: in a clone, pip install ".[{extra}]" adds it.')
            raise
        except ValueError as error:
            raise DataError(f"{url!r} cannot be opened ({error}). Check the URL.") from None
        self.fs.invalidate_cache()  # an old listing would hide that a file has changed

    def url(self, name: str) -> str:
        return str(self.fs.unstrip_protocol(name))

    def retrying(self, what: str, call: Callable[[], T]) -> T:
        """Calls `call` with back-off. Back ends raise many types, so unknown errors are retried."""
        lock = _ONE_HANDLE_LOCK if _has_one_handle(self.fs) else contextlib.nullcontext()
        attempt = 0
        while True:
            try:
                with lock:
                    return call()
            except Exception as error:
                if attempt == _ATTEMPTS - 1:
                    error.add_note(f"jaxfeed: {what} failed {_ATTEMPTS} times.")
                    raise
                if isinstance(error, _PERMANENT_ERRORS) and not _is_transient(error.__cause__):
                    raise
                logging.getLogger("jaxfeed").warning("Retrying %s after: %r", what, error)
                time.sleep(_FIRST_PAUSE_SECONDS * 2**attempt * _jitter.uniform(0.5, 1.5))
            attempt += 1

    def check_unchanged(self, name: str, size: int, expected_stamp: str) -> None:
        self.fs.invalidate_cache()
        info = self.retrying(f"looking up {self.url(name)!r}", lambda: self.fs.info(name))
        if info["size"] != size or (
            info.keys() & _CONTENT_STAMPS and stamp(info) != expected_stamp
        ):
            raise DataError(
                f"{self.url(name)!r} has changed since the plan was built. Build it again."
            )

    def read(self, name: str, start: int, stop: int) -> bytes:
        def once() -> bytes:
            data: bytes = self.fs.cat_file(name, start=start, end=stop)
            if len(data) != stop - start:
                raise OSError(
                    f"{self.url(name)!r} gave {len(data)} bytes for a range of {stop - start}. "
                    "Either it has changed since the plan was built, or its server ignores ranges."
                )
            return data

        what = f"the read of bytes {start} to {stop} of {self.url(name)!r}"
        return self.retrying(what, once) if stop > start else b""


def _has_one_handle(fs: Any) -> bool:
    """Whether a file system, or one that it wraps, reads everything through one file or socket."""
    names = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
    inner = vars(fs).get("fs")
    return bool(names & _ONE_HANDLE) or (hasattr(inner, "protocol") and _has_one_handle(inner))


def _is_transient(cause: BaseException | None) -> bool:
    """Whether an error's cause may clear. fsspec reports any HTTP failure as a missing file."""
    status = getattr(cause, "status", None)
    if isinstance(status, int):
        return status == 429 or status >= 500
    return isinstance(cause, TimeoutError) or "Connect" in type(cause).__name__


def stamp(info: Mapping[str, Any]) -> str:
    """Returns the best version marker in a file's metadata, such as its ETag, or else `""`."""
    return next((str(info[key]) for key in _STAMPS if info.get(key) is not None), "")
