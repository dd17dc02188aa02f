"""Keeps the disk cache within its limit, by deleting the entries that were used longest ago.

A process lists the entries that it uses in a lease: a file in `leases/`, which it keeps locked
until it exits. No entry that a live lease names is deleted.
"""

import atexit
import contextlib
import fcntl
import itertools
import json
import logging
import os
import pathlib
import re
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from jaxfeed import watchdog
from jaxfeed.errors import SpecError

_LIMIT = "JAXFEED_CACHE_LIMIT"
_DEFAULT_BYTES, _DEFAULT_SHARE_OF_DISK = 100 << 30, 0.25
_FOREIGN_LEASE_SECONDS = 30 * 24 * 3600  # on NFS, another machine's lock may not show here
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}
_FOLDERS = ("leases", "v1")
_ABANDONED_SECONDS, _RECOUNT_SECONDS = 24 * 3600, 10
_EXITING = 4  # a flag of a Linux process, set before its locks are released
_lock = threading.Lock()
_counted: dict[pathlib.Path, tuple[int, float]] = {}  # a cache's bytes, and when to count again
_leases: dict[pathlib.Path, tuple[IO[str], set[str]]] = {}


class Stored(NamedTuple):
    """An entry of the cache, and the file that it was made from."""

    folder: pathlib.Path
    source: str
    nbytes: int
    last_used: float
    is_in_use: bool


def parse_size(name: str, text: str) -> int:
    if not (size := re.fullmatch(r"\s*(\d+\.?\d*)\s*([KMGT]?)(I?)B?\s*", text.upper())):
        raise SpecError(f"{name} is {text!r}. Give a size, such as 500MB or 20GiB.")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** _UNITS[size[2]])


def limit(root: pathlib.Path) -> int:
    if text := os.environ.get(_LIMIT):
        return parse_size(_LIMIT, text)
    existing = next(path for path in (root, *root.parents) if path.exists())
    return min(_DEFAULT_BYTES, int(shutil.disk_usage(existing).total * _DEFAULT_SHARE_OF_DISK))


def keep(root: pathlib.Path, folders: Sequence[pathlib.Path]) -> None:
    """Marks entries, built or not, as used now, and protects them until this process exits."""
    # Nobody can delete from a cache that is read-only, and a full one fails when it is written.
    with contextlib.suppress(OSError), _lock, _locked(root, fcntl.LOCK_SH):
        if root not in _leases or not os.path.exists(_leases[root][0].name):
            name = f"{uuid.uuid4().hex}-{socket.gethostname()}"
            _leases[root] = (root / "leases" / name).open("w"), set()
            atexit.register(_end_lease, _leases[root][0], os.getpid())
            fcntl.flock(_leases[root][0], fcntl.LOCK_EX)
        lease, named = _leases[root]
        new = set(map(_name, folders)) - named
        lease.writelines(f"{name}\n" for name in new)
        lease.flush()
        named |= new
        for folder in folders:
            with contextlib.suppress(FileNotFoundError):
                os.utime(folder)


def entries(root: pathlib.Path) -> list[Stored]:
    """Returns the finished entries, starting with the one that was used longest ago."""
    leased, found = _leased(root), []
    for manifest in root.glob("v*/*/*/entry.json"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if not (folder := manifest.parent).name.startswith("partial-"):
                described = json.loads(text := manifest.read_bytes())
                nbytes, used = len(text) + sum(described["files"].values()), folder.stat().st_mtime
                source = str(described["of"][0])
                found.append(Stored(folder, source, nbytes, used, _name(folder) in leased))
    return sorted(found, key=lambda entry: entry.last_used)


def prune(root: pathlib.Path, most_bytes: int) -> tuple[list[Stored], list[Stored]]:
    """Deletes entries that are not in use until the rest fit. Returns those deleted and left."""
    deleted, left = [], []
    with _locked(root, fcntl.LOCK_EX):
        for partial in itertools.filterfalse(is_being_built, root.glob("v*/*/partial-*")):
            shutil.rmtree(partial, ignore_errors=True)  # its process was killed
        stored = entries(root)
        excess = sum(entry.nbytes for entry in stored) - most_bytes
        for entry in stored:
            if excess > 0 and not entry.is_in_use:
                shutil.rmtree(entry.folder, ignore_errors=True)
                excess -= entry.nbytes
                deleted.append(entry)
            else:
                left.append(entry)
    return deleted, left


def enforce(root: pathlib.Path, added_bytes: int) -> None:
    """Prunes the cache to its limit. It is not counted again if it had room just now."""
    most_bytes, (total, due) = limit(root), _counted.get(root, (0, 0.0))
    if time.monotonic() < due and total + added_bytes < 0.99 * most_bytes:
        _counted[root] = total + added_bytes, due
        return
    total = sum(entry.nbytes for entry in prune(root, most_bytes)[1])
    _counted[root] = total, time.monotonic() + _RECOUNT_SECONDS
    if total > most_bytes:
        logging.getLogger("jaxfeed").warning(
            "The cache %r holds %s bytes, over its limit of %s, since all of that is in use. Read "
            "large compressed files with stream=True, or raise %s.",
            str(root),
            f"{total:,}",
            f"{most_bytes:,}",
            _LIMIT,
        )


def is_being_built(folder: pathlib.Path) -> bool:
    """Whether another process may be building there. On NFS, a lock may bind only one machine."""
    if not (builder := re.fullmatch(r"partial-\w+-(\d+)-(.+)", folder.name)):
        return False
    try:
        if builder[2] == socket.gethostname():
            os.kill(int(builder[1]), 0)
            stat = pathlib.Path(f"/proc/{builder[1]}/stat")
            if stat.exists() and int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _EXITING:
                return False
        return time.time() - folder.stat().st_mtime < _ABANDONED_SECONDS
    except OSError as error:
        return isinstance(error, PermissionError)


def _make_private(root: pathlib.Path) -> None:
    """Closes the cache's folders to other users. A root that holds other things stays open."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    for name in _FOLDERS:
        (root / name).mkdir(0o700, exist_ok=True)
    is_ours = set(os.listdir(root)) <= {*_FOLDERS, "lock"}
    for folder in [*[root] * is_ours, *(root / name for name in _FOLDERS)]:
        if (status := folder.stat()).st_mode & 0o077 and status.st_uid == os.getuid():
            with contextlib.suppress(OSError):  # some file systems have no modes
                folder.chmod(0o700)


def _name(folder: pathlib.Path) -> str:
    return f"{folder.parent.name}/{folder.name}"


def _end_lease(lease: IO[str], process: int) -> None:
    if os.getpid() == process:  # not in a forked child
        with contextlib.suppress(OSError), lease:
            os.unlink(lease.name)


@contextlib.contextmanager
def _locked(root: pathlib.Path, kind: int) -> Iterator[None]:
    """Keeps a lease from growing while entries are being deleted."""
    _make_private(root)
    with (root / "lock").open("a+") as lock:
        with contextlib.suppress(OSError), watchdog.waiting_for(f"the lock of {str(root)!r}"):
            fcntl.flock(lock, kind)  # some file systems have no locks
        yield


def _leased(root: pathlib.Path) -> set[str]:
    """Returns the entries that live processes use, and deletes the leases of killed ones."""
    names: set[str] = set()
    for path in root.glob("leases/*"):
        with contextlib.suppress(FileNotFoundError), path.open() as lease:
            is_foreign = path.name.partition("-")[2] != socket.gethostname()
            is_live = is_foreign and time.time() - path.stat().st_mtime < _FOREIGN_LEASE_SECONDS
            try:
                fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                is_live = True
            if is_live:
                names.update(lease.read().split())
            else:
                with contextlib.suppress(PermissionError):
                    path.unlink()
    return names
