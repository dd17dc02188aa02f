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
from typing import BinaryIO

from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import Job, in_background
from jaxfeed.storage.files import File, RangeReader
from jaxfeed.storage.stores import Store

_LOCAL_RANGE = 1 << 18
_SMALLEST_RANGE, _LARGEST_RANGE = 1 << 20, 1 << 22
_MOST_AHEAD = 4 * _LARGEST_RANGE
_BUFFER = 1 << 16
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 1 << 19, 1 << 21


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
        if self._file.store is not None and self._end < self._file.size:
            room = min(share_of_budget(self._context), _MOST_AHEAD)
            size = min(max(room // 2, _SMALLEST_RANGE), _LARGEST_RANGE)
            ahead = min(16 * (place - self._began_at), max(room, _SMALLEST_RANGE // 2))
            while self._end < min(place + ahead, self._file.size):
                self._request(self._end, size)

    def _request(self, start: int, size: int) -> None:
        file = self._file
        self._end = stop = min(start + (size if file.store else _LOCAL_RANGE), file.size)
        fetch = functools.partial(file.read_checked, start, stop, self._context)
        job = in_background(fetch, self._context, is_early=bool(self._ranges))
        self._ranges.append(_Range(start, stop, job))


@dataclasses.dataclass(frozen=True, slots=True)
class StreamedFile(File):
    """A file as one thread reads it in order. No bytes come from a file that has changed."""

    ranges: _Ranges = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, file: File, context: Context) -> StreamedFile:
        if isinstance(file, StreamedFile):
            return file
        return cls(*_fields(file), ranges=_Ranges(file, context))

    def read(self, start: int, stop: int) -> bytes:
        return self.ranges.read(start, stop)

    def open(self, buffer: int = _BUFFER) -> BinaryIO:
        return io.BufferedReader(RangeReader(self), buffer)


@dataclasses.dataclass(frozen=True, slots=True)
class CheckedFile(File):
    """A file that is read at any place, by any thread. No bytes come from one that has changed."""

    original: File = dataclasses.field(kw_only=True)
    context: Context = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, file: File, context: Context) -> CheckedFile:
        return cls(*_fields(file), original=file, context=context)

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        return self.original.read_checked(start, stop, self.context) if stop > start else b""

    def check_once(self, context: Context) -> None:
        """Every read is checked already."""


def _fields(file: File) -> tuple[str, int, str, Store | None, str]:
    return file.path, file.size, file.stamp, file.store, file.name
