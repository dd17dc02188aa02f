"""Read-only memory maps that hold no file descriptor.

Python's `mmap` keeps a descriptor for each map, and a corpus can have more shards than a process
may have descriptors.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

import numpy as np

from jaxfeed.errors import DataError, MissingFileError
from jaxfeed.rows.spec import Array
from jaxfeed.sources.paths import File

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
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


def map_bytes(file: File) -> Array:
    """Returns the file's bytes. They stay mapped until the last view of them dies."""
    return np.asarray(_Mapping(file))


def check_unchanged(file: File) -> None:
    """Touching a mapped page past the end of its file kills the process, so look first."""
    try:
        size = os.stat(file.path).st_size
    except FileNotFoundError:
        raise MissingFileError(
            f"{file.path!r} has been removed since the plan was built. Put it back."
        ) from None
    if size != file.size:
        raise DataError(
            f"{file.path!r} has {size} bytes, but had {file.size} when the plan was built. "
            "Restore it, or finish writing it and build the plan again."
        )
