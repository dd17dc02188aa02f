"""Reads from object stores and other URLs through fsspec."""

import contextlib
import datetime
import functools
import inspect
import os
import threading
from collections.abc import Mapping
from typing import Any, cast

from jaxfeed.errors import DataError, MissingFileError
from jaxfeed.storage import retries, urls

CONNECTIONS = 16  # parallel requests for each thread that reads
# A request may take this long, and longer by a second for each so many bytes that it asks for.
DEADLINE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 60.0, 1 << 17
_S3_POOL = 8 * CONNECTIONS  # botocore's default of 10 would hold the requests up
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# These change with the contents. `CRC` is a zip member's, and the two before it the Hub's.
_CONTENT_STAMPS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "CRC")
_TIMES = ("LastModified", "last_modified", "updated", "mtime", "created")
_STAMPS = (
    *_CONTENT_STAMPS,
    "md5Hash",
    "LastModified",
    "Last-Modified",
    "updated",
    "mtime",
    "created",
)
_ARCHIVES = {"tar", "zip", "libarchive"}
_ONE_HANDLE = {*_ARCHIVES, "ftp", "sftp", "ssh"}
_ONE_HANDLE_LOCK, _HUB_LOCK = threading.RLock(), threading.RLock()


class Store:
    """The fsspec file system of a URL, and the URL's path within it, `root`."""

    fs: Any
    root: str

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        import fsspec

        self._protocol, options = url.partition("://")[0], dict(options or {})
        if self._protocol in ("s3", "s3a"):
            pool = {"max_pool_connections": _S3_POOL}
            options["config_kwargs"] = pool | (options.get("config_kwargs") or {})
        elif self._protocol in ("http", "https"):  # or a range would count compressed bytes
            options["headers"] = {"Accept-Encoding": "identity", **(options.get("headers") or {})}
        self._archive = self._archive_stamp = ""
        archive = url.partition("::")[2] or options.get("fo")
        if self._protocol in _ARCHIVES and isinstance(archive, str | os.PathLike):
            outer = Store(archive := os.fspath(archive), options.get(archive.partition("://")[0]))
            info = outer.info(outer.root)
            self._archive = "::" + outer.url(outer.root) + urls.query_hash(archive)
            self._archive_stamp = f"/{info['size']}/{outer.stamp(outer.root, info)}"
        try:
            opening = functools.partial(fsspec.core.url_to_fs, url, **options)
            what = f"the opening of {urls.redacted(url)!r}"
            self.fs, self.root = retries.retrying(what, opening) if self._archive else opening()
        except ImportError as error:
            if extra := _EXTRAS.get(self._protocol):
                error.add_note(f'jaxfeed: in a clone, pip install ".[{extra}]" adds it.')
            raise
        except ValueError as error:
            cause = urls.redacted_text(str(error))
            raise DataError(
                f"{urls.redacted(url)!r} cannot be opened ({cause}). Check the URL."
            ) from None
        self._generations: dict[str, str] = {}
        self.has_costly_lookups = self._protocol == "hf"

    def url(self, name: str) -> str:
        """Returns the URL to show for a file. It holds no password and no query."""
        return urls.redacted(self.fs.unstrip_protocol(name)) + self._archive

    def refresh(self) -> None:
        """Forgets the listings that fsspec has cached, which would hide that a file has changed."""
        self.fs.invalidate_cache()

    def request(
        self, what: str, method: str, *arguments: Any, size: int | None = None, **options: Any
    ) -> Any:
        """Calls a method of the file system, with retries. Given a `size`, it has a deadline."""
        if size is not None and self.fs.async_impl:
            options["timeout"] = _deadline(size)
        # The Hub answers a lookup by listing the folder, which one thread can do for all.
        is_hub_lookup = self.has_costly_lookups and method != "cat_file"
        lock = (
            _ONE_HANDLE_LOCK if _has_one_handle(self.fs) else _HUB_LOCK if is_hub_lookup else None
        )

        def once() -> Any:
            with lock or contextlib.nullcontext():
                result = getattr(self.fs, method)(*arguments, **options)
            if method == "cat_file" and size not in (None, len(result)):
                raise OSError(
                    f"{self.url(arguments[0])!r} gave {len(result)} bytes for a range of {size}. "
                    "Either it has changed since the plan was built, or its server ignores ranges."
                )
            return result

        return retries.retrying(what, once)

    def info(self, name: str) -> Mapping[str, Any]:
        return dict(self.request(f"the lookup of {self.url(name)!r}", "info", name, size=0))

    def read(self, name: str, start: int, stop: int, **options: Any) -> bytes:
        what = f"the read of bytes {start} to {stop} of {self.url(name)!r}"
        options |= {"start": start, "end": stop, "size": stop - start}
        if self._protocol == "hf":
            options["cache_type"] = "none"  # or it reads 5 MiB ahead
        return self.request(what, "cat_file", name, **options) if stop > start else b""

    def read_checked(self, name: str, start: int, stop: int, size: int, stamp: str) -> bytes:
        """Reads a range of a file that must still have the given size and stamp."""
        try:
            if self._protocol in ("s3", "s3a") and stamp.startswith('"') and _is_s3(self.fs):
                return self._read_from_s3(name, start, stop, stamp)
            if name in self._generations and _takes_generation(self.fs.__class__):
                with contextlib.suppress(FileNotFoundError):  # the lookup below tells why
                    return self.read(name, start, stop, generation=self._generations[name])
            try:
                return self.read(name, start, stop)
            finally:  # a change is also the better explanation of a read that failed
                self.refresh()
                self.check_unchanged(name, size, stamp)
        except FileNotFoundError:
            raise MissingFileError(
                f"{self.url(name)!r} has been removed since the plan was built. {put_back(size)}"
            ) from None

    def _read_from_s3(self, name: str, start: int, stop: int, etag: str) -> bytes:
        """S3 can check the ETag as part of the read, which saves a second request."""
        from fsspec import asyn

        bucket, key, version = self.fs.split_path(name)
        wanted = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
        wanted |= {"IfMatch": etag, **({"VersionId": version} if version else {})}

        async def get() -> bytes:
            try:
                answer = await self.fs._call_s3("get_object", **self.fs.req_kw, **wanted)
            except OSError as error:
                if retries.status_of(error) in (412, 416):
                    raise self._changed(name) from None
                raise
            with contextlib.closing(answer["Body"]) as body:
                if answer["ETag"] != etag:  # some servers ignore If-Match
                    raise self._changed(name)
                data: bytes = await body.read()
            if len(data) != stop - start:
                raise OSError(f"It gave {len(data)} bytes for a range of {stop - start}.")
            return data

        call = functools.partial(asyn.sync, self.fs.loop, get, timeout=_deadline(stop - start))
        what = f"the read of bytes {start} to {stop} of {self.url(name)!r}"
        try:
            return cast(bytes, retries.retrying(what, call))
        except DataError:
            self.refresh()
            self.info(name)  # some servers answer If-Match alike for a file that is gone
            raise

    def _changed(self, name: str) -> DataError:
        return DataError(
            f"{self.url(name)!r} has changed since the plan was built. Build it again."
        )

    def stamp(self, name: str, info: Mapping[str, Any]) -> str:
        """Returns the best version marker in a file's metadata, such as its ETag, or else `""`."""
        if generation := info.get("generation"):  # on Google's store, metadata changes the ETag
            self._generations.setdefault(name, generation)
        return _stamp(info) + self._archive_stamp

    def check_unchanged(self, name: str, size: int, stamp: str) -> None:
        info = self.info(name)
        if name in self._generations:
            is_same = info.get("generation") == self._generations[name]
        else:
            now = (_stamp(info) + self._archive_stamp).replace('"', "")  # listings may lack quotes
            is_same = not info.keys() & _CONTENT_STAMPS or now == stamp.replace('"', "")
        if info["size"] != size or not is_same:
            raise self._changed(name)


def _deadline(size: int) -> float:
    return DEADLINE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND


def _is_s3(fs: Any) -> bool:
    """Whether it is s3fs itself, and not a cache or an archive on top of it."""
    return type(fs).__name__ == "S3FileSystem"


@functools.cache
def _takes_generation(kind: Any) -> bool:
    """Whether it is a gcsfs that can read one version of an object, which saves a lookup."""
    is_gcs = kind.__module__.startswith("gcsfs.")
    return is_gcs and "generation" in inspect.signature(kind.url).parameters


def _stamp(info: Mapping[str, Any]) -> str:
    return next((str(info[key]) for key in _STAMPS if info.get(key) is not None), "")


def modified(info: Mapping[str, Any]) -> float:
    """Returns when a listed file was written, in seconds, or 0."""
    when = next(filter(None, map(info.get, _TIMES)), 0)
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        when = datetime.datetime.fromisoformat(when) if isinstance(when, str) else when
        return float(when if isinstance(when, int | float) else when.timestamp())
    return 0


def _has_one_handle(fs: Any) -> bool:
    """Whether a file system, or one that it wraps, reads everything through one file or socket."""
    names = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
    inner = vars(fs).get("fs")
    return bool(names & _ONE_HANDLE) or (hasattr(inner, "protocol") and _has_one_handle(inner))


def put_back(size: int) -> str:
    """A shard's size decides the order of the others, so saved state depends on it."""
    return f"Put it back. If it is a lost shard, put any {size} bytes in its place, and exclude it."
