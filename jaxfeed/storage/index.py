"""The disk cache of what scanning a file produces: record offsets and decompressed bytes.

An entry is the folder `v1/<hash of subject>/<hash of version>`. It holds `entry.json` and the files
listed there. It is built under a temporary name and then renamed, so it is never incomplete. Its
checksums cover all of a small file, and evenly spaced pieces of a large one.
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
import socket
import uuid
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

from jaxfeed import watchdog
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import disk_budget, writing
from jaxfeed.storage.files import File
from jaxfeed.storage.progress import Advance as Advance
from jaxfeed.storage.progress import progress

FORMAT_VERSION = 1
_MANIFEST = "entry.json"
_END_BYTES = 4096  # checksummed at each end of a file
_MAX_THREADS = 32
_PIECES, _PIECE_BYTES = 16, 1 << 14  # what a checksum covers
_log = logging.getLogger("jaxfeed")

# Writes an entry's files into a folder, and returns the JSON notes to store with them.
Build: TypeAlias = Callable[[pathlib.Path, Advance], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Job:
    """Identifies one cache entry, and says how to build it.

    Attributes:
        subject: A JSON list of the path that is indexed and the options that affect its index.
        version: A JSON value that changes with the contents. Other versions' entries are removed.
        size: The total number of bytes that `build` reports as progress.
        is_outdated: Whether an entry, which an earlier release may have built, must be built again.
    """

    subject: Any
    version: Any
    size: int
    build: Build
    is_outdated: Callable[[Entry], bool] = lambda entry: False

    @classmethod
    def of(cls, file: File, how: Any, build: Build, *is_outdated: Callable[[Entry], bool]) -> Self:
        version: list[Any] = [file.size, file.stamp]
        if file.store is None or not file.stamp:  # a coarse mtime can miss a write
            ends = file.read(0, _END_BYTES) + file.read(
                max(file.size - _END_BYTES, _END_BYTES), file.size
            )
            version.append(zlib.crc32(ends))
        return cls([file.key, how], version, file.size, build, *is_outdated)

    @property
    def folder(self) -> pathlib.Path:
        return root() / f"v{FORMAT_VERSION}" / _hashed(self.subject) / _hashed(self.version)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A built cache entry: the notes that `Job.build` returned, and its files by name."""

    notes: dict[str, Any]
    files: dict[str, File]
    has_checksums: bool = True


def root() -> pathlib.Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxfeed")
    folder = os.environ.get("JAXFEED_CACHE") or default
    return pathlib.Path(os.path.abspath(os.path.expanduser(folder)))


def entries(jobs: Sequence[Job], what: str) -> list[Entry]:
    """Opens the entries, building in parallel those that are missing."""
    disk_budget.keep(root(), [job.folder for job in jobs])
    opened = before = [_open(job) for job in jobs]
    if missing := [job for job, entry in zip(jobs, opened, strict=True) if entry is None]:
        _log.info("%s: %d file(s), once, into %s", what, len(missing), root())
        with progress(what, sum(job.size for job in missing)) as advance:
            threads = min(max(os.cpu_count() or 1, 4), _MAX_THREADS)
            # Skip at first what another process is building, so that hosts divide the work.
            first = thread_map(lambda job: _build(job, advance, wait=False), missing, threads)
            pairs = zip(missing, first, strict=True)
            built = iter([entry or _build(job, advance, wait=True) for job, entry in pairs])
        opened = [entry or next(built) for entry in opened]
        made = (entry for entry, was in zip(opened, before, strict=True) if entry and not was)
        disk_budget.enforce(root(), sum(f.size for entry in made for f in entry.files.values()))
    return [entry for entry in opened if entry is not None]


def _hashed(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=10).hexdigest()


def _open(job: Job) -> Entry | None:
    """Returns the job's entry, or `None` if it is missing, damaged or outdated."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        folder = job.folder
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        files = {name: File(str(folder / name), size) for name, size in manifest["files"].items()}
        if all(os.stat(file.path).st_size == file.size for file in files.values()):
            entry = Entry(manifest["notes"], files, "checksums" in manifest)
            is_sound = not entry.has_checksums or manifest["checksums"] == _checksums(entry)
            return entry if is_sound and not job.is_outdated(entry) else None
    return None


def _checksums(entry: Entry) -> dict[str, int]:
    checksums = {_MANIFEST: zlib.crc32(json.dumps(entry.notes).encode())}
    for name, file in entry.files.items():
        last, total = max(file.size - _PIECE_BYTES, 0), 0
        count = min(-(-last // _PIECE_BYTES), _PIECES - 1)
        with open(file.path, "rb", buffering=0) as opened:
            for piece in range(count + 1):
                opened.seek(last * piece // max(count, 1))
                total = zlib.crc32(opened.read(_PIECE_BYTES), total)
        checksums[name] = total
    return checksums


def _build(job: Job, advance: Advance, wait: bool) -> Entry | None:
    """Builds an entry under a file lock. Without `wait`, returns `None` if the lock is taken."""
    folder, what = job.folder, f"indexing {job.subject[0]!r} into {str(root())!r}"
    with writing.explain_errors(what, "set JAXFEED_CACHE"):
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with (folder.parent / "lock").open("w") as lock:
            try:
                _lock(lock, wait, job)
            except BlockingIOError:
                return None
            except OSError:  # this file system has no locks, so each process builds its own copy
                is_locked = False
            else:
                is_locked = True
            others = list(folder.parent.iterdir())  # stale, damaged or half-built
            if entry := _open(job):
                advance(job.size)
                return entry
            for old in others if is_locked else {folder}.intersection(others):
                if not disk_budget.is_being_built(old):
                    shutil.rmtree(old, ignore_errors=True)
            _write(job, folder, advance)
            if entry := _open(job):
                return entry
            raise OSError(f"{str(folder)!r} is damaged. Delete it.")


def _lock(lock: Any, wait: bool, job: Job) -> None:
    if not wait:
        return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with watchdog.waiting_for(f"another process to index {job.subject[0]!r}"):
        fcntl.flock(lock, fcntl.LOCK_EX)


def _write(job: Job, folder: pathlib.Path, advance: Advance) -> None:
    partial = folder.with_name(f"partial-{uuid.uuid4().hex}-{os.getpid()}-{socket.gethostname()}")
    # Syncing takes milliseconds, and a file that is checksummed whole does not need it.
    with writing.atomically(partial, folder, sync_above=_PIECES * _PIECE_BYTES):
        notes = job.build(partial, advance)
        files = {path.name: File(str(path), path.stat().st_size) for path in partial.iterdir()}
        manifest = {
            "of": job.subject,
            "notes": notes,
            "files": {name: file.size for name, file in files.items()},
            "checksums": _checksums(Entry(notes, files)),
        }
        (partial / _MANIFEST).write_text(json.dumps(manifest))
