"""Read-only memory maps that hold no file descriptor.

Python's `mmap` keeps a descriptor for each map, and a corpus can have more shards than a process
may have descriptors.
"""

import ctypes
import os
import time
import weakref
from collections.abc import Sequence
from mmap import MAP_SHARED, PROT_READ

import numpy as np

from jaxfeed.context import Context
from jaxfeed.rows.spec import Array
from jaxfeed.storage.files import File

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_FEW_FILES, _LARGE_BYTES = 16, 1 << 26
_MAX_MAPPED = 8192  # an eighth of Linux's default limit on a process's mappings
_MAP_FAILED = ctypes.c_void_p(-1).value


def map_at(
    address: int | None, size: int, protection: int, flags: int, descriptor: int, offset: int
) -> int:
    """Calls `mmap(2)`, and returns the address of the mapping."""
    if (result := _libc.mmap(address, size, protection, flags, descriptor, offset)) == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map the file: {os.strerror(code)}")
    return int(result)


class _Mapping:
    """Owns one mapping. NumPy keeps it as the base of every view, and it unmaps when freed."""

    def __init__(self, file: File) -> None:
        with open(file.path, "rb", buffering=0) as opened:
            try:
                address = map_at(None, file.size, PROT_READ, MAP_SHARED, opened.fileno(), 0)
            except OSError as error:
                raise OSError(error.errno, error.strerror, file.path) from None
        # Do not unmap at exit, when another thread may still be reading.
        weakref.finalize(self, _libc.munmap, address, file.size).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "shape": (file.size,),
            "typestr": "|u1",
            "data": (address, True),
        }


class Mapped:
    """A file's bytes as an array. They stay mapped until the last view of them is freed."""

    def __init__(self, file: File) -> None:
        file.check_unchanged()
        self.bytes: Array = np.asarray(_Mapping(file)) if file.size else np.empty(0, np.uint8)
        self.address: int = self.bytes.ctypes.data
        self.checked_at = 0.0


def shared(file: File, context: Context) -> Mapped:
    """Returns the run's mapping of a file, after checking that the file has not changed.

    Reading past the end of a file that has shrunk would kill the process. Files that jaxfeed wrote
    never change, so they are not checked. A check releases the GIL, which slows copying by a tenth,
    so a large file is checked at most once in 10 ms.
    """
    mapped = context.resource((Mapped, file.path, file.stamp), lambda: Mapped(file))
    now = time.monotonic()
    if file.stamp and (file.size < _LARGE_BYTES or now > mapped.checked_at + 0.01):
        file.check_unchanged()
        mapped.checked_at = now
    return mapped


class MappedFiles:
    """Maps a list of files on demand, at a cost per read that does not grow with the list."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._checked_at = np.zeros(len(files))
        self._maps: tuple[Array, dict[int, Mapped]] = np.zeros(len(files), np.int64), {}

    def addresses(self, numbers: Array) -> tuple[Array, object]:
        """Maps the files `numbers`. Returns addresses by file, and an owner that keeps them valid.

        As in `shared`, the files are checked: every time if they are few, or else once a second.
        """
        if len(self._maps[1]) > _MAX_MAPPED:
            self._maps = np.zeros(len(self._files), np.int64), {}
        addresses, mapped = self._maps
        for number in numbers[addresses[numbers] == 0].tolist():
            addresses[number] = mapped.setdefault(number, Mapped(self._files[number])).address
        now = time.monotonic()
        due = (
            numbers if len(numbers) <= _FEW_FILES else numbers[self._checked_at[numbers] < now - 1]
        )
        for file in map(self._files.__getitem__, due.tolist()):
            if file.stamp:
                file.check_unchanged()
        self._checked_at[due] = now
        return addresses, mapped
