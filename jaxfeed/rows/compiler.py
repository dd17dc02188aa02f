"""Imports Numba for all kernels, and holds Ctrl-C back meanwhile, since Numba can swallow it."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def _ctrl_c_afterwards() -> Iterator[None]:
    handler, pressed = signal.getsignal(signal.SIGINT), list[int]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)


with _ctrl_c_afterwards():
    import numba
    from numba.core import caching, cgutils, types
    from numba.core.runtime.nrt import rtsys
    from numba.extending import intrinsic

__all__ = ["caching", "cgutils", "intrinsic", "numba", "rtsys", "types"]
