"""Turns the `paths` argument of a reader into files."""

import dataclasses
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from jaxfeed.errors import DataError, MissingFileError
from jaxfeed.storage import parallel, stores
from jaxfeed.storage.files import File
from jaxfeed.storage.stores import Store

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]
StorageOptions: TypeAlias = Mapping[str, Any] | None

COMPRESSED_SUFFIXES = ("", ".gz", ".zst", ".zstd", ".bz2", ".xz")
_JUNK = re.compile(r"(^|/)(\.[^/.][^/]*|__MACOSX|Thumbs\.db|desktop\.ini|_SUCCESS)(/|$)", re.I)
# Spark's bookkeeping folders, and the cache files of Hugging Face Datasets.
_BY_PRODUCT = re.compile(r"(^|/)(_[^/=]*/|cache-[0-9a-f]{16}[^/]*\.arrow$)")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=(\.\w+)?$)")
_BRACE_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_EXTENSION = re.compile(r"(\.[A-Za-z]\w*)+$")
_MAX_BRACE_RANGE = 1 << 20


def is_junk(relative: str) -> bool:
    """Whether a path is hidden, or is junk such as `Thumbs.db` or `_SUCCESS`."""
    return _JUNK.search(relative) is not None


def entries(paths: Paths, reader: str) -> list[str]:
    """Returns the `paths` argument as a list of strings. `reader` names the caller in errors."""
    if not isinstance(paths, str | bytes | os.PathLike | Iterable):
        raise TypeError(
            f"{reader} takes a path, a pattern, a URL or a list of them: not {paths!r}."
        )
    listed = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    if not listed:
        raise MissingFileError(f"{reader} was given an empty list. Pass at least one path.")
    return [os.path.expanduser(os.fsdecode(entry).removeprefix("file://")) for entry in listed]


@dataclasses.dataclass(frozen=True)
class Finder:
    """Expands paths, folders, patterns and URLs into the files that a reader will read.

    Attributes:
        reader: The name of the reader, for error messages.
        suffixes: The suffixes of the files to take from a folder. If empty, a folder is refused.
    """

    reader: str
    options: StorageOptions = None
    suffixes: tuple[str, ...] = ()

    def files(self, paths: Paths) -> list[File]:
        """Returns the files named, in the order given, with each pattern's matches sorted."""
        names = [
            name for entry in entries(paths, self.reader) for name in self._expand_braces(entry)
        ]
        threads = stores.CONNECTIONS if "://" in names[0] else 1
        return [
            file for files in parallel.thread_map(self._expand, names, threads) for file in files
        ]

    def is_folder(self, path: str) -> bool:
        if "://" not in path:
            return os.path.isdir(path)
        store = Store(path, self.options)
        if path.startswith("http") or glob.escape(path) != path:
            return False
        return bool(store.retrying(f"looking up {path!r}", lambda: store.fs.isdir(store.root)))

    def list_folder(self, folder: str) -> list[tuple[str, File]]:
        """Returns the files in a folder and below it, without junk, sorted by relative path."""
        if "://" not in folder:
            files = list(self._walk(os.path.abspath(folder), "", ()))
        else:
            store = Store(folder, self.options)
            listed = store.retrying(
                f"listing {folder!r}", lambda: store.fs.find(store.root, detail=True)
            )
            prefix = len(store.root.rstrip("/")) + 1
            files = [
                (name[prefix:], self._remote(store, name, info)) for name, info in listed.items()
            ]
        return sorted((pair for pair in files if not is_junk(pair[0])), key=lambda pair: pair[0])

    def _has_suffix(self, name: str) -> bool:
        return _SHARD_NUMBER.sub("", name.lower()).endswith(self.suffixes)

    def _is_data(self, relative: str) -> bool:
        return self._has_suffix(relative) and not _BY_PRODUCT.search(relative)

    def _walk(
        self, folder: str, prefix: str, ancestors: tuple[str, ...]
    ) -> Iterator[tuple[str, File]]:
        if (real := os.path.realpath(folder)) in ancestors:  # a symlink cycle
            return
        with os.scandir(folder) as listing:
            children = [entry for entry in listing if not is_junk(entry.name)]
        for entry in children:
            if entry.is_dir():
                yield from self._walk(entry.path, f"{prefix}{entry.name}/", (*ancestors, real))
            elif not self.suffixes or self._has_suffix(entry.name):
                yield prefix + entry.name, self._local(entry.path)

    def _expand_braces(self, entry: str) -> list[str]:
        """Expands `{000..127}`, as a shell does."""
        if not (match := _BRACE_RANGE.search(entry)) or os.path.exists(entry):
            return [entry]
        numbers = range(int(match[1]), int(match[2]) + 1)
        if not 0 < numbers.stop - numbers.start <= _MAX_BRACE_RANGE:
            raise DataError(f"{self.reader}: {match[0]} must rise, by at most {_MAX_BRACE_RANGE}.")
        width = len(match[1]) if match[1].startswith("0") else 0
        tails = self._expand_braces(entry[match.end() :])
        return [f"{entry[: match.start()]}{n:0{width}}{tail}" for n in numbers for tail in tails]

    def _expand(self, path: str) -> list[File]:
        if self.is_folder(path):
            return self._in_folder(path)
        if "://" in path:
            return self._expand_url(path)
        if os.path.exists(path):  # an existing name is never a pattern, even with brackets
            return [self._local(path)]
        where = f"a relative one starts from {os.getcwd()!r}"
        if glob.escape(path) == path:
            raise MissingFileError(
                f"{self.reader}: {path!r} does not exist. Check the path; {where}."
            )
        matches = _without_junk(path, glob.glob(_any_case(path), recursive=True))
        if not (matches := [match for match in matches if not os.path.isdir(match)]):
            raise MissingFileError(
                f"{self.reader}: the pattern {path!r} matches no file. Check it; {where}."
            )
        return list(map(self._local, matches))

    def _expand_url(self, url: str) -> list[File]:
        store, what = Store(url, self.options), f"looking up {url!r}"
        is_pattern = re.search(r"[*\[]" if url.startswith("http") else r"[*?\[]", url)
        if not is_pattern or ("*" not in url and store.fs.isfile(store.root)):
            try:
                info = store.retrying(what, lambda: store.fs.info(store.root))
            except FileNotFoundError as error:
                if hasattr(error, "__notes__"):  # retries ran out, so the file may well exist
                    raise
                raise MissingFileError(
                    f"{self.reader}: {url!r} does not exist. Check it."
                ) from None
            return [self._remote(store, store.root, info)]
        listed = store.retrying(what, lambda: store.fs.glob(_any_case(store.root), detail=True))
        names = [n for n in _without_junk(store.root, listed) if listed[n]["type"] == "file"]
        if not names:
            raise MissingFileError(f"{self.reader}: the pattern {url!r} matches no file. Check it.")
        return [self._remote(store, name, listed[name]) for name in names]

    def _in_folder(self, folder: str) -> list[File]:
        pattern = os.path.join(folder, "*")
        if not self.suffixes:
            raise DataError(
                f"{self.reader}: {folder!r} is a directory. Pass a pattern such as {pattern!r}."
            )
        files = [file for name, file in self.list_folder(folder) if self._is_data(name)]
        if not files:
            raise MissingFileError(
                f"{self.reader}: {folder!r} holds no {self.suffixes[0]} file. For other names, "
                f"pass a pattern such as {pattern!r}."
            )
        return files

    def _local(self, path: str) -> File:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            raise MissingFileError(
                f"{self.reader}: {path!r} links to nothing. Mend the link."
            ) from None
        if not stat.S_ISREG(status.st_mode):
            raise DataError(
                f"{self.reader}: {path!r} is a pipe or a device. Save its bytes to a file."
            )
        return File(os.path.abspath(path), status.st_size, str(status.st_mtime_ns))

    def _remote(self, store: Store, name: str, info: Mapping[str, Any]) -> File:
        if info.get("size") is None:
            raise DataError(f"{self.reader}: {store.url(name)!r} has no known size. Download it.")
        return File(store.url(name), info["size"], stores.stamp(info), store, name)


def _any_case(pattern: str) -> str:
    """Lets `*.jpg` match `A.JPG`."""
    if not (match := _EXTENSION.search(pattern)):
        return pattern
    extension = re.sub("[A-Za-z]", lambda c: f"[{c[0].lower()}{c[0].upper()}]", match[0])
    return pattern[: match.start()] + extension + pattern[match.end() :]


def _without_junk(pattern: str, matches: Iterable[str]) -> list[str]:
    """Sorts the matches and drops junk, except for any that the pattern names explicitly."""
    prefix = re.split(r"[*?\[]", pattern)[0].rfind("/") + 1
    wants_junk = is_junk(pattern[prefix:])
    return sorted(match for match in set(matches) if wants_junk or not is_junk(match[prefix:]))
