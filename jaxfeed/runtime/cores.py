"""Counts the cores that this process may use, given its affinity, cgroup and sibling processes."""

import contextlib
import functools
import math
import os
import pathlib
import socket
import zlib
from collections.abc import Iterator

_processes_sharing = 1


def usable() -> int:
    """Returns the cores that affinity and cgroup allow, divided among the processes on them."""
    return max(min(len(_affinity()), _quota()) // _processes_sharing, 1)


def place() -> int:
    """Returns an id that is equal in processes that run on the same cores."""
    identity = socket.gethostname(), sorted(_affinity()), _read("/proc/self/cgroup")
    return zlib.crc32(repr((identity, _read("/proc/sys/kernel/random/boot_id"))).encode())


def share_among(processes: int) -> None:
    """Records how many JAX processes, this one included, have the same `place()`."""
    global _processes_sharing
    _processes_sharing = max(_processes_sharing, processes)


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@functools.cache
def _quota() -> int:
    return quota(_read("/proc/self/cgroup"), pathlib.Path("/sys/fs/cgroup")) or 1 << 30


def quota(memberships: str, root: pathlib.Path) -> int | None:
    """Returns the tightest CPU limit on the listed cgroups or their ancestors, rounded up."""
    limits = []
    for folder in _cgroup_folders(memberships, root):
        cgroup_v1 = _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        with contextlib.suppress(ValueError):  # no file, or "max"
            allowed, period = map(int, (_read(folder / "cpu.max") or cgroup_v1).split())
            if allowed > 0:
                limits.append(math.ceil(allowed / period))
    return min(limits, default=None)


def _cgroup_folders(memberships: str, root: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields each CPU cgroup's folder and its ancestors. A container may have only the root."""
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            cgroup = pathlib.PurePosixPath(path.lstrip("/"))
            yield from (root / controllers / part for part in (cgroup, *cgroup.parents))


def _read(path: str | pathlib.Path) -> str:
    """Returns a file's text, or "" if it cannot be read."""
    try:
        return pathlib.Path(path).read_text(errors="replace")
    except OSError:
        return ""
