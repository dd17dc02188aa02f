"""Writes files and folders that appear whole or not at all, and files that never appear."""

import contextlib
import errno
import os
import pathlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from typing import IO


@contextlib.contextmanager
def atomically(partial: pathlib.Path, folder: pathlib.Path, sync_above: int = -1) -> Iterator[None]:
    """Creates `partial`, and on success renames it to `folder`, unless another process won.

    First it syncs the files that have more than `sync_above` bytes.
    """
    partial.mkdir(parents=True)
    try:
        yield
        for path in (*partial.iterdir(), partial):
            if path.stat().st_size > sync_above:
                _flush(path)
        try:
            partial.rename(folder)
        except OSError:
            if not is_whole(folder):  # a mounted bucket cannot rename a folder
                _move_files(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def is_whole(folder: pathlib.Path) -> bool:
    """Whether `atomically` has finished a folder."""
    return folder.exists() and not _mark_of(folder).exists()


def _mark_of(folder: pathlib.Path) -> pathlib.Path:
    return folder.with_name(f".{folder.name}.unfinished")


def _move_files(partial: pathlib.Path, folder: pathlib.Path) -> None:
    _mark_of(folder).touch()
    folder.mkdir(exist_ok=True)
    for path in partial.iterdir():
        path.replace(folder / path.name)
    _mark_of(folder).unlink(missing_ok=True)


def replace_file(path: pathlib.Path, data: bytes) -> None:
    """Writes under a hidden name that ends in `.partial`, and then renames."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _flush(path: pathlib.Path) -> None:
    """Syncs a path, since a network file system may report a full disk only then."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def explain_errors(what: str, how_to_move: str) -> Iterator[None]:
    """Adds a note to any `OSError`: what was being written, and how to use another folder."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cure = "The disk is full: make room, or" if is_full else "To use another folder,"
        error.add_note(f"jaxfeed: while {what}; none of it was kept. {cure} {how_to_move}.")
        raise


def anonymous_file() -> IO[bytes]:
    """Opens a nameless file. On Linux, the size of `/dev/shm` does not limit it."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("jaxfeed"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
