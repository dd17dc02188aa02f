"""Object stores, through fsspec."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxfeed.errors import DataError

T = TypeVar("T")

CONNECTIONS = 16  # for each thread that reads
_ATTEMPTS = 6
_FIRST_PAUSE_SECONDS = 0.1
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, TypeError, ValueError)
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_STAMPS = ("ETag", "etag", "generation", "md5Hash", "LastModified", "updated", "mtime", "created")
_jitter = random.Random()


class Store:
    """A file system that is reached by URL."""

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
        found: str = self.fs.unstrip_protocol(name)
        return found

    def retrying(self, what: str, call: Callable[[], T]) -> T:
        """Each library has errors of its own, so all but those that cannot pass are retried."""
        for attempt in range(_ATTEMPTS - 1):
            try:
                return call()
            except _LASTING:
                raise
            except Exception as error:
                logging.getLogger("jaxfeed").warning("Retrying %s after: %r", what, error)
                time.sleep(_FIRST_PAUSE_SECONDS * 2**attempt * _jitter.uniform(0.5, 1.5))
        try:
            return call()
        except Exception as error:
            error.add_note(f"jaxfeed: {what} failed {_ATTEMPTS} times.")
            raise

    def check_unchanged(self, name: str, size: int, stamped: str) -> None:
        self.fs.invalidate_cache()
        info = self.retrying(f"looking up {self.url(name)!r}", lambda: self.fs.info(name))
        if info["size"] != size or ("ETag" in info and stamp(info) != stamped):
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


def stamp(info: Mapping[str, Any]) -> str:
    """Returns whatever a store offers that changes with an object's contents."""
    return next((str(info[key]) for key in _STAMPS if info.get(key) is not None), "")
