"""Turns the `paths` argument of a reader into files."""

from __future__ import annotations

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

PACKED = ("", ".gz", ".zst", ".zstd", ".bz2", ".xz")
_LITTER = re.compile(r"(^|/)(\.[^/.][^/]*|__MACOSX|Thumbs\.db|desktop\.ini|_SUCCESS)(/|$)", re.I)
_BY_PRODUCT = re.compile(
    r"(^|/)(_[^/=]*/|cache-[0-9a-f]{16}[^/]*\.arrow$)"
)  # Spark's; Hugging Face's
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=(\.\w+)?$)")
_NUMBERS = re.compile(r"\{(\d+)\.\.(\d+)\}")
_EXTENSION = re.compile(r"(\.[A-Za-z]\w*)+$")
_MOST_IN_BRACES = 1 << 20


def is_litter(relative: str) -> bool:
    """Whether a path is hidden, or is one that an operating system or a job leaves beside data."""
    return _LITTER.search(relative) is not None


def entries(paths: Paths, reader: str) -> list[str]:
    if not isinstance(paths, str | bytes | os.PathLike | Iterable):
        raise TypeError(
            f"{reader} takes a path, a pattern, a URL or a list of them: not {paths!r}."
        )
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    if not given:
        raise MissingFileError(f"{reader} was given an empty list. Pass at least one path.")
    return [os.path.expanduser(os.fsdecode(entry).removeprefix("file://")) for entry in given]


@dataclasses.dataclass(frozen=True)
class Finder:
    """Finds a reader's files.

    Attributes:
        suffixes: Those of the files to take from a folder. With none, a folder is refused.
    """

    reader: str
    options: StorageOptions = None
    suffixes: tuple[str, ...] = ()

    def files(self, paths: Paths) -> list[File]:
        """Returns the files named, in the order given, with each pattern's matches sorted."""
        names = [name for entry in entries(paths, self.reader) for name in self._numbered(entry)]
        threads = stores.CONNECTIONS if "://" in names[0] else 1
        return [file for found in parallel.each(self._expand, names, threads) for file in found]

    def is_folder(self, path: str) -> bool:
        if "://" not in path:
            return os.path.isdir(path)
        store = Store(path, self.options)
        if path.startswith("http") or glob.escape(path) != path:
            return False
        return bool(store.retrying(f"looking up {path!r}", lambda: store.fs.isdir(store.root)))

    def under(self, folder: str) -> list[tuple[str, File]]:
        """Returns all that is not litter in a folder and below, by sorted relative path."""
        if "://" not in folder:
            found = list(self._walk(os.path.abspath(folder), "", ()))
        else:
            store = Store(folder, self.options)
            listed = store.retrying(
                f"listing {folder!r}", lambda: store.fs.find(store.root, detail=True)
            )
            skipped = len(store.root.rstrip("/")) + 1
            found = [
                (name[skipped:], self._remote(store, name, info)) for name, info in listed.items()
            ]
        return sorted((pair for pair in found if not is_litter(pair[0])), key=lambda pair: pair[0])

    def _has_suffix(self, name: str) -> bool:
        return _SHARD_NUMBER.sub("", name.lower()).endswith(self.suffixes)

    def _is_data(self, relative: str) -> bool:
        return self._has_suffix(relative) and not _BY_PRODUCT.search(relative)

    def _walk(self, folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[tuple[str, File]]:
        if (real := os.path.realpath(folder)) in above:  # a link that leads back up
            return
        with os.scandir(folder) as listing:
            found = [entry for entry in listing if not is_litter(entry.name)]
        for entry in found:
            if entry.is_dir():
                yield from self._walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
            elif not self.suffixes or self._has_suffix(entry.name):
                yield prefix + entry.name, self._local(entry.path)

    def _numbered(self, entry: str) -> list[str]:
        """Expands `{000..127}`, as a shell does."""
        if not (found := _NUMBERS.search(entry)) or os.path.exists(entry):
            return [entry]
        numbers = range(int(found[1]), int(found[2]) + 1)
        if not 0 < numbers.stop - numbers.start <= _MOST_IN_BRACES:
            raise DataError(f"{self.reader}: {found[0]} must rise, by at most {_MOST_IN_BRACES}.")
        width = len(found[1]) if found[1].startswith("0") else 0
        tails = self._numbered(entry[found.end() :])
        return [f"{entry[: found.start()]}{n:0{width}}{tail}" for n in numbers for tail in tails]

    def _expand(self, path: str) -> list[File]:
        if self.is_folder(path):
            return self._in_folder(path)
        if "://" in path:
            return self._expand_url(path)
        if os.path.exists(path):  # a real name wins, even if it holds brackets
            return [self._local(path)]
        where = f"a relative one starts from {os.getcwd()!r}"
        if glob.escape(path) == path:
            raise MissingFileError(
                f"{self.reader}: {path!r} does not exist. Check the path; {where}."
            )
        matches = _without_litter(path, glob.glob(_any_case(path), recursive=True))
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
                if hasattr(error, "__notes__"):  # it was retried in vain
                    raise
                raise MissingFileError(
                    f"{self.reader}: {url!r} does not exist. Check it."
                ) from None
            return [self._remote(store, store.root, info)]
        listed = store.retrying(what, lambda: store.fs.glob(_any_case(store.root), detail=True))
        names = [n for n in _without_litter(store.root, listed) if listed[n]["type"] == "file"]
        if not names:
            raise MissingFileError(f"{self.reader}: the pattern {url!r} matches no file. Check it.")
        return [self._remote(store, name, listed[name]) for name in names]

    def _in_folder(self, folder: str) -> list[File]:
        pattern = os.path.join(folder, "*")
        if not self.suffixes:
            raise DataError(
                f"{self.reader}: {folder!r} is a directory. Pass a pattern such as {pattern!r}."
            )
        found = [file for name, file in self.under(folder) if self._is_data(name)]
        if not found:
            raise MissingFileError(
                f"{self.reader}: {folder!r} holds no {self.suffixes[0]} file. For other names, "
                f"pass a pattern such as {pattern!r}."
            )
        return found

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
    return _EXTENSION.sub(
        lambda found: re.sub("[A-Za-z]", lambda c: f"[{c[0].lower()}{c[0].upper()}]", found[0]),
        pattern,
    )


def _without_litter(pattern: str, matches: Iterable[str]) -> list[str]:
    """Sorts the matches. Folders that the pattern spells out may be hidden ones."""
    spelled = re.split(r"[*?\[]", pattern)[0].rfind("/") + 1
    wants_litter = is_litter(pattern[spelled:])
    return sorted(match for match in set(matches) if wants_litter or not is_litter(match[spelled:]))
