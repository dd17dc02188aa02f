"""Reads a file from front to back in ranges that are fetched ahead, with no copy on the disk.

Each range is a request of its own. So no connection or descriptor stays open between reads, and a
request that fails is repeated from where it began.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import io
import weakref
from collections.abc import Callable
from typing import BinaryIO

from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import Job, in_background
from jaxfeed.storage.files import File, RangeReader

_SMALLEST_RANGE, _LARGEST_RANGE = 1 << 20, 1 << 22
_MOST_AHEAD = 4 * _LARGEST_RANGE
_BUFFER, _LOCAL_BUFFER = 1 << 13, 1 << 16
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 1 << 18, 3 << 18


def share_of_budget(context: Context) -> int:
    """Returns the bytes that one more open file may spend on reading ahead."""
    return max(context.cache_bytes(), 0) // 4 // (len(_open_files(context)) + 1)


def bytes_at_once(context: Context, reader: object) -> int:
    """Returns how much a reader should decode before it hands that to another thread.

    All the readers that have asked, and are still alive, share a sixteenth of the budget. The first
    answer is small, since a shard may have been opened long before it is due.
    """
    readers = context.resource(bytes_at_once, weakref.WeakSet[object], lasting=True)
    if reader not in readers:
        readers.add(reader)
        return _FEWEST_AT_ONCE
    return min(max(context.cache_bytes() // 16 // len(readers), _FEWEST_AT_ONCE), _MOST_AT_ONCE)


def _open_files(context: Context) -> weakref.WeakSet[_Ranges]:
    return context.resource(_Ranges, weakref.WeakSet, lasting=True)


@dataclasses.dataclass
class _Range:
    """Some bytes of a file, once `job` has fetched them."""

    start: int
    stop: int
    job: Job[bytes]
    outcome: bytes | Exception | None = None

    def data(self, context: Context) -> bytes:
        """Returns the bytes, or raises the job's error, however often it is called."""
        if self.outcome is None:
            self.job.run()  # or every background thread might wait for a job that has none
            try:
                self.outcome = self.job.result(context)
            except Exception as error:
                self.outcome = error
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class _Ranges:
    """The range that is being read, and those after it. A read elsewhere starts afresh there."""

    def __init__(self, file: File, context: Context) -> None:
        self._file, self._context = file, context
        self._ranges: collections.deque[_Range] = collections.deque()
        self._began_at = self._end = 0
        _open_files(context).add(self)

    def read(self, start: int, stop: int) -> bytes:
        stop, ranges, pieces = min(stop, self._file.size), self._ranges, list[bytes]()
        while start < stop:
            while ranges and not ranges[0].start <= start < ranges[0].stop:
                ranges.popleft().job.cancel()
            if not ranges:
                self._began_at = start if not pieces and start != self._end else self._began_at
                self._request(start, _SMALLEST_RANGE)
            self._look_ahead(start)
            pieces.append(
                ranges[0].data(self._context)[start - ranges[0].start : stop - ranges[0].start]
            )
            start += len(pieces[-1])
        return b"".join(pieces)

    def _look_ahead(self, place: int) -> None:
        """The more has been read in order, the further it looks: a peek fetches only one range."""
        if self._end < self._file.size:
            room = min(share_of_budget(self._context), _MOST_AHEAD)
            size = min(max(room // 2, _SMALLEST_RANGE), _LARGEST_RANGE)
            ahead = min(16 * (place - self._began_at), max(room, _SMALLEST_RANGE // 2))
            while self._end < min(place + ahead, self._file.size):
                self._request(self._end, size)

    def _request(self, start: int, size: int) -> None:
        file = self._file
        self._end = stop = min(start + size, file.size)
        fetch = functools.partial(file.read_checked, start, stop, self._context)
        job = in_background(fetch, self._context, is_early=bool(self._ranges))
        self._ranges.append(_Range(start, stop, job))


@dataclasses.dataclass(frozen=True, slots=True)
class ScannedFile(File):
    """A file as a scan reads it. No bytes come from one that has changed."""

    fetch: Callable[[int, int], bytes] = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, file: File, context: Context, in_order: bool = True) -> ScannedFile:
        """If it is read `in_order`, one thread must do that. A store's ranges are fetched ahead."""
        anywhere = functools.partial(file.read_checked, context=context)
        fetch = _Ranges(file, context).read if in_order and file.store else anywhere
        return cls(file.path, file.size, file.stamp, file.store, file.name, fetch=fetch)

    def read(self, start: int, stop: int) -> bytes:
        return self.fetch(start, stop) if (stop := min(stop, self.size)) > start else b""

    def open(self, buffer: int = _BUFFER) -> BinaryIO:
        return io.BufferedReader(RangeReader(self), buffer if self.store else _LOCAL_BUFFER)

    def check_once(self, context: Context) -> None:
        """Every read is checked already."""
