"""Turns a read past the end of a mapped file that has shrunk into an error, on Linux.

The kernel answers such a read with SIGBUS, which would kill the process. The handler here puts
zeros in the mapping's place so that the read can finish, and tells the mapping's owner, who then
throws the result away. Any other SIGBUS goes to the handler that was there before.
"""

import ctypes
import mmap
import signal
import sys
import threading
from collections.abc import Callable

_SA_SIGINFO, _MAP_FIXED = 4, 0x10
_ADDRESS_OFFSET = 16  # of `si_addr` in `siginfo_t`

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

# By the address of each guarded mapping: its size, and the function to call on a bus error in it.
guarded: dict[int, tuple[int, Callable[[], None]]] = {}
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


class _Action(ctypes.Structure):
    """`struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_char * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


_previous, _lock = _Action(), threading.Lock()


def _handle(number: int, info: int, context: int) -> None:
    """Python may run here because the signal comes from a copy, in the thread that is copying."""
    address = ctypes.c_void_p.from_address(info + _ADDRESS_OFFSET).value or 0
    for start, (size, report) in list(guarded.items()):
        if start <= address < start + size:
            report()
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            if libc.mmap(start, size, mmap.PROT_READ, flags, -1, 0) == start:
                return
    libc.sigaction(number, ctypes.byref(_previous), None)
    signal.raise_signal(number)


_HANDLER = _Handler(_handle)


def guard(address: int, size: int, report: Callable[[], None]) -> None:
    """Guards a mapping, until its address is removed from `guarded`."""
    with _lock:
        if sys.platform == "linux" and not guarded:
            ours, current = ctypes.cast(_HANDLER, ctypes.c_void_p).value, _Action()
            libc.sigaction(signal.SIGBUS, None, ctypes.byref(current))
            if current.handler != ours:
                action = _Action(handler=ours, flags=_SA_SIGINFO)
                libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(_previous))
        guarded[address] = size, report
