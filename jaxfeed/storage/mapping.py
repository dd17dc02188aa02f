"""Read-only memory maps that hold no file descriptor.

Python's `mmap` keeps a descriptor for each map, and a corpus can have more shards than a process
may have descriptors.
"""

import ctypes
import functools
import os
import time
import weakref
from collections.abc import Sequence
from mmap import MAP_SHARED, PROT_READ
from typing import Any

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.rows.indices import distinct
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.storage import bus_errors
from jaxfeed.storage.files import File

_FEW_FILES, _LARGE_BYTES = 16, 1 << 26
_MAX_MAPPED = 32768  # that a process keeps: half of Linux's default limit on its mappings
_RANGES_A_CHECK = 32  # checking a file costs about as much as fetching this many records
_PAGE_BYTES = 4096
_MAP_FAILED = ctypes.c_void_p(-1).value


def map_at(
    address: int | None, size: int, protection: int, flags: int, descriptor: int, offset: int
) -> int:
    """Calls `mmap(2)`, and returns the address of the mapping."""
    if (
        result := bus_errors.libc.mmap(address, size, protection, flags, descriptor, offset)
    ) == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map the file: {os.strerror(code)}")
    return int(result)


class _Mapping:
    """Owns one mapping. NumPy keeps it as the base of every view, and it unmaps when freed."""

    def __init__(self, file: File, errors: list[Exception]) -> None:
        with open(file.path, "rb", buffering=0) as opened:
            try:
                address = map_at(None, file.size, PROT_READ, MAP_SHARED, opened.fileno(), 0)
            except OSError as error:
                raise OSError(error.errno, error.strerror, file.path) from None
        # Do not unmap at exit, when another thread may still be reading.
        weakref.finalize(self, _unmap, address, file.size).atexit = False
        bus_errors.guard(address, file.size, functools.partial(_report, file.path, errors))
        self.__array_interface__ = {
            "version": 3,
            "shape": (file.size,),
            "typestr": "|u1",
            "data": (address, True),
        }


def _unmap(address: int, size: int) -> None:
    del bus_errors.guarded[address]
    bus_errors.libc.munmap(address, size)


def _report(path: str, errors: list[Exception]) -> None:
    errors.append(
        DataError(
            f"{path!r} was cut short while it was being read, or its disk failed. Restore it, or "
            "finish writing it, build the plan again and start afresh."
        )
    )


class Mapped:
    """A file's bytes as an array. They stay mapped until the last view of them is freed."""

    def __init__(self, file: File, context: Context | None = None) -> None:
        file.check_unchanged()
        errors = [] if context is None else context.errors
        self.bytes: Array = np.asarray(_Mapping(file, errors) if file.size else np.empty(0, "u1"))
        self.address: int = self.bytes.ctypes.data
        self.checked_at = 0.0


def shared(file: File, context: Context) -> Mapped:
    """Returns the run's mapping of a file, after checking that the file has not changed.

    Files that jaxfeed wrote are not checked. A check releases the GIL, which slows copying by a
    tenth, so a large file is checked at most once in 10 ms.
    """
    kept, key = context.resource(Mapped, dict[Any, Mapped], lasting=True), (file.path, file.stamp)
    if (mapped := kept.get(key)) is None:
        mapped = Mapped(file, context)
        if len(bus_errors.guarded) <= _MAX_MAPPED:
            mapped = kept.setdefault(key, mapped)
    now = time.monotonic()
    if file.stamp and (file.size < _LARGE_BYTES or now > mapped.checked_at + 0.01):
        file.check_unchanged()
        mapped.checked_at = now
    return mapped


class MappedFiles:
    """Finds ranges of many files in memory, at a cost that does not grow with their number.

    It maps each file when it is first needed. Once the process has no mappings to spare, it reads
    the ranges of the other files instead.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._checked_at = np.full(len(files), -np.inf)
        self._addresses = np.zeros(len(files), np.int64)
        self._held: dict[int, Array] = {}

    def find(
        self, file_of: Array, starts: Array, stops: Array, context: Context
    ) -> tuple[Array, list[Any]]:
        """Returns the address of each range, and the objects that keep those addresses valid.

        `starts` and `stops` have a row for each entry of `file_of`. As in `shared`, the files are
        checked: every time if there are few for the ranges, and otherwise once a second.
        """
        numbers, now = distinct(file_of, len(self._files)), time.monotonic()
        for number in numbers[self._addresses[numbers] == 0].tolist():
            if (file := self._files[number]).size <= _PAGE_BYTES:  # it would take a page anyway
                data = np.frombuffer(file.read_all(), np.uint8)
            elif len(bus_errors.guarded) < _MAX_MAPPED:
                data = Mapped(file, context).bytes
            else:
                continue
            self._addresses[number] = self._held.setdefault(number, data).ctypes.data
        is_few = len(numbers) <= max(_FEW_FILES, len(file_of) // _RANGES_A_CHECK)
        due = numbers if is_few else numbers[self._checked_at[numbers] < now - 1]
        for file in map(self._files.__getitem__, due.tolist()):
            if file.stamp:
                file.check_unchanged()
        self._checked_at[due] = now
        are_all_held, bases = self._addresses[numbers].all(), self._addresses.take(file_of)
        addresses, owners = bases[:, None] + starts, list[Any]([self])
        for row in () if are_all_held else np.flatnonzero(bases == 0).tolist():
            first_byte = int(starts[row].min(where=stops[row] >= 0, initial=stops[row].max()))
            data = self._files[file_of[row]].read(max(first_byte, 0), int(stops[row].max()))
            owners.append(np.frombuffer(data, np.uint8))
            addresses[row] += owners[-1].ctypes.data - first_byte
        return addresses, owners
