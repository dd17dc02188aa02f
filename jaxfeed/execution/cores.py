"""How many cores this process can count on."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import pathlib
import socket
import zlib
from collections.abc import Iterator

_neighbours = 1


def usable() -> int:
    """Returns the least of its affinity and its cgroup's quota, less its neighbours' shares."""
    return max(min(len(_affinity()), _quota()) // _neighbours, 1)


def place() -> int:
    """Returns a number that is equal in processes which draw on the same cores."""
    own = socket.gethostname(), sorted(_affinity()), _text("/proc/self/cgroup")
    return zlib.crc32(repr((own, _text("/proc/sys/kernel/random/boot_id"))).encode())


def share_among(processes: int) -> None:
    """Notes how many JAX processes, this one included, have the same `place`."""
    global _neighbours
    _neighbours = max(_neighbours, processes)


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@functools.cache
def _quota() -> int:
    return quota(_text("/proc/self/cgroup"), pathlib.Path("/sys/fs/cgroup")) or 1 << 30


def quota(memberships: str, root: pathlib.Path) -> int | None:
    """Returns the tightest CPU limit on the listed cgroups or their ancestors, rounded up."""
    limits = []
    for folder in _folders(memberships, root):
        first = _text(folder / "cpu.cfs_quota_us") + _text(folder / "cpu.cfs_period_us")
        with contextlib.suppress(ValueError):  # no file, or "max"
            allowed, period = map(int, (_text(folder / "cpu.max") or first).split())
            limits += [math.ceil(allowed / period)] * (allowed > 0)
    return min(limits, default=None)


def _folders(memberships: str, root: pathlib.Path) -> Iterator[pathlib.Path]:
    """In a container the root is often the cgroup itself, whatever path is listed."""
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = pathlib.PurePosixPath(path.lstrip("/"))
            yield from (root / controllers / part for part in (own, *own.parents))


def _text(path: str | pathlib.Path) -> str:
    try:
        return pathlib.Path(path).read_text(errors="replace")
    except OSError:
        return ""
