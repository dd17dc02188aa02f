"""Read-only memory maps that hold no file descriptor.

Python's `mmap` keeps a descriptor for each map, and a corpus can have more shards than a process
may have descriptors.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import time
import weakref

import numpy as np

from jaxfeed.plan.request import Context
from jaxfeed.rows.spec import Array
from jaxfeed.storage.files import File

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
FEW_FILES = 64  # a read of up to so many can afford to check each
_MAP_FAILED = ctypes.c_void_p(-1).value


class _Mapping:
    def __init__(self, file: File) -> None:
        with open(file.path, "rb", buffering=0) as opened:
            address = _libc.mmap(
                None, file.size, mmap.PROT_READ, mmap.MAP_SHARED, opened.fileno(), 0
            )
        if address == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, f"Cannot map the file: {os.strerror(code)}", file.path)
        # At exit a worker may still be reading; the process's end unmaps it.
        weakref.finalize(self, _libc.munmap, address, file.size).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "shape": (file.size,),
            "typestr": "|u1",
            "data": (address, True),
        }


class Mapped:
    """A file's bytes. They stay mapped until the last view of them dies."""

    def __init__(self, file: File) -> None:
        file.check_unchanged()
        self.bytes: Array = np.asarray(_Mapping(file)) if file.size else np.empty(0, np.uint8)
        self.address: int = self.bytes.ctypes.data
        self.checked = time.monotonic()


def shared(file: File, context: Context, always_check: bool = True) -> Mapped:
    """Returns the run's mapping of a file.

    Touching a page past the end of a file that has shrunk kills the process, so this looks first:
    always, or at most once a second. The library's own files never change.
    """
    mapped = context.resource((Mapped, file.path, file.stamp), lambda: Mapped(file))
    if file.stamp and (always_check or time.monotonic() > mapped.checked + 1):
        file.check_unchanged()
        mapped.checked = time.monotonic()
    return mapped
