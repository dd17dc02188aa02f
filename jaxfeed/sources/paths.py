"""Turns the `paths` argument of a reader into files."""

from __future__ import annotations

import dataclasses
import glob
import os
import stat
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from jaxfeed.errors import DataError, MissingFileError

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]


@dataclasses.dataclass(frozen=True)
class File:
    """A file as it was when the plan was built."""

    path: str
    size: int


def resolve(paths: Paths, reader: str) -> list[File]:
    """Returns the files named, in the order given, with each pattern's matches sorted."""
    entries = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    if not entries:
        raise MissingFileError(f"{reader} was given an empty list. Pass at least one path.")
    return [_file(path, reader) for entry in entries for path in _expand(entry, reader)]


def _expand(entry: Path | bytes, reader: str) -> list[str]:
    path = os.path.expanduser(os.fsdecode(entry))
    if "://" in path:
        raise DataError(f"{reader}: {path!r} is a URL. Copy or mount it, and pass the local path.")
    if os.path.exists(path):  # a real name wins, even if it holds brackets
        return [path]
    if glob.escape(path) == path:
        raise MissingFileError(
            f"{reader}: {path!r} does not exist. Check the path; a relative one starts from "
            f"{os.getcwd()!r}."
        )
    matches = sorted(m for m in glob.glob(path, recursive=True) if not os.path.isdir(m))
    if not matches:
        raise MissingFileError(
            f"{reader}: the pattern {path!r} matches no file. Check it; a relative one starts "
            f"from {os.getcwd()!r}."
        )
    return matches


def _file(path: str, reader: str) -> File:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise MissingFileError(f"{reader}: {path!r} links to nothing. Mend the link.") from None
    if stat.S_ISDIR(status.st_mode):
        pattern = os.path.join(path, "*")
        raise DataError(f"{reader}: {path!r} is a directory. Pass a pattern such as {pattern!r}.")
    if not stat.S_ISREG(status.st_mode):
        raise DataError(f"{reader}: {path!r} is a pipe or a device. Save its bytes to a file.")
    if status.st_size == 0:
        raise DataError(f"{reader}: {path!r} is empty. Write it again, or leave it out.")
    return File(os.path.abspath(path), status.st_size)


def identity(files: Sequence[File]) -> list[tuple[str, int]]:
    """Returns names and sizes that stay the same when the files' folder is moved."""
    root = os.path.commonpath([os.path.dirname(file.path) for file in files])
    return [(os.path.relpath(file.path, root), file.size) for file in files]
