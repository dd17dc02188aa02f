"""The cache of what is learned by reading a file through: its offsets, and its unpacked bytes.

An entry is the folder `v1/<what it is of>/<the version of that>`, holding `entry.json` and the
files that it lists. It is built under another name and then renamed, so one that exists is whole.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import logging
import os
import pathlib
import shutil
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from jaxfeed.errors import ClosedError
from jaxfeed.storage import parallel, writing
from jaxfeed.storage.files import File

FORMAT_VERSION = 1
_MANIFEST = "entry.json"
_ENDS = 4096
_MOST_THREADS = 32

Advance: TypeAlias = Callable[[int], None]  # reports so many more bytes as done
# Fills a folder, and returns its notes.
Build: TypeAlias = Callable[[pathlib.Path, Advance], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Job:
    """One entry.

    Attributes:
        subject: What is indexed, and how. A JSON value, like `version`.
        version: Changes with the subject's contents. Entries of other versions are removed.
        size: The bytes that `build` reports in all.
    """

    subject: Any
    version: Any
    size: int
    build: Build

    @classmethod
    def of(cls, file: File, how: Any, build: Build) -> Job:
        version: list[Any] = [file.size, file.stamp]
        if file.store is None or not file.stamp:  # a clock's tick can hide a write
            ends = file.read(0, _ENDS) + file.read(max(file.size - _ENDS, _ENDS), file.size)
            version.append(zlib.crc32(ends))
        return cls([file.path, how], version, file.size, build)

    @property
    def folder(self) -> pathlib.Path:
        return root() / f"v{FORMAT_VERSION}" / _hashed(self.subject) / _hashed(self.version)


@dataclasses.dataclass(frozen=True)
class Entry:
    notes: dict[str, Any]
    files: dict[str, File]


def root() -> pathlib.Path:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxfeed")
    return pathlib.Path(
        os.path.abspath(os.path.expanduser(os.environ.get("JAXFEED_CACHE") or usual))
    )


def entries(jobs: Sequence[Job], what: str) -> list[Entry]:
    """Opens the entries, building in parallel those that are missing."""
    found = [_open(job.folder) for job in jobs]
    if missing := [job for job, entry in zip(jobs, found, strict=True) if entry is None]:
        logging.getLogger("jaxfeed").info(
            "%s: %d file(s), once, into %s", what, len(missing), root()
        )
        with _progress(what, sum(job.size for job in missing)) as advance:
            threads = min(max(os.cpu_count() or 1, 4), _MOST_THREADS)
            # Leaving until last what another process is building lets hosts share the work.
            first = parallel.each(lambda job: _built(job, advance, wait=False), missing, threads)
            pairs = zip(missing, first, strict=True)
            built = iter([entry or _built(job, advance, wait=True) for job, entry in pairs])
        found = [entry or next(built) for entry in found]
    return [entry for entry in found if entry is not None]


def _hashed(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=10).hexdigest()


def _open(folder: pathlib.Path) -> Entry | None:
    """Returns nothing for an entry that is missing or has been damaged."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        files = {name: File(str(folder / name), size) for name, size in manifest["files"].items()}
        if all(os.stat(file.path).st_size == file.size for file in files.values()):
            return Entry(manifest["notes"], files)
    return None


def _built(job: Job, advance: Advance, wait: bool) -> Entry | None:
    folder, what = job.folder, f"indexing {job.subject[0]!r} into {str(root())!r}"
    with writing.explaining(what, "set JAXFEED_CACHE"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                return None
            except OSError:  # this file system has no locks, so racers each build a copy
                alone = False
            else:
                alone = True
            if entry := _open(folder):
                advance(job.size)
                return entry
            for old in folder.parent.iterdir() if alone else ():  # stale, damaged or half-built
                shutil.rmtree(old, ignore_errors=True)
            _write(job, folder, advance)
            return _open(folder) or _unreadable(folder)


def _unreadable(folder: pathlib.Path) -> Entry:
    raise OSError(f"{str(folder)!r} is damaged. Delete it.")


def _write(job: Job, folder: pathlib.Path, advance: Advance) -> None:
    partial = folder.with_name(f"partial-{uuid.uuid4().hex}")
    with writing.atomically(partial, folder):
        notes = job.build(partial, advance)
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        manifest = {"of": job.subject, "notes": notes, "files": sizes}
        (partial / _MANIFEST).write_text(json.dumps(manifest))


@contextlib.contextmanager
def _progress(what: str, total: int) -> Iterator[Advance]:
    """The bar shows on a terminal, after a second. Once it has ended, advancing it raises."""
    import tqdm

    kind: Any = type("Bar", (tqdm.tqdm,), {"monitor_interval": 0})  # no thread of its own
    kind.set_lock(threading.RLock())
    bar = kind(
        desc=what, total=total, unit="B", unit_scale=True, delay=1, disable=None, leave=False
    )
    ended = False

    def advance(size: int) -> None:
        if ended:
            raise ClosedError("Indexing was interrupted.")
        bar.update(size)

    try:
        yield advance
    finally:
        ended = True
        bar.close()
