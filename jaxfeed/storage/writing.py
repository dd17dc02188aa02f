"""Writes a folder so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import pathlib
import shutil
from collections.abc import Iterator


@contextlib.contextmanager
def atomically(partial: pathlib.Path, folder: pathlib.Path) -> Iterator[None]:
    """Makes `partial`, and at the end names it `folder`, unless another process was quicker."""
    partial.mkdir(parents=True)
    try:
        yield
        for path in (*partial.iterdir(), partial):
            _flush(path)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _flush(path: pathlib.Path) -> None:
    """A network file system may report a full disk only now. Some cannot flush a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(*[OSError] * path.is_dir()):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def explaining(what: str, elsewhere: str) -> Iterator[None]:
    """Adds to an `OSError` what was being written, and how to write it `elsewhere`."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cure = "The disk is full: make room, or" if is_full else "To use another folder,"
        error.add_note(f"jaxfeed: while {what}; none of it was kept. {cure} {elsewhere}.")
        raise
