"""Starts and stops the library's threads, even if their owner is never closed."""

import atexit
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable

# Python cannot stop a thread that is inside a user's function. One that takes longer than this is
# left to end when the function returns, so that closing and Ctrl-C never hang.
_JOIN_SECONDS = 1.0
_SHORT_JOIN_SECONDS = 0.1  # used right after a timeout, so that many closes do not add up
_gave_up_at = -math.inf


class Thread(threading.Thread):
    """A daemon thread, so that a stuck function cannot keep the process alive."""

    def __init__(self, role: str, target: Callable[[], None]) -> None:
        super().__init__(name=f"jaxfeed-{role}", target=target, daemon=True)


def deadline() -> float:
    """Returns the monotonic time until which `join` should wait."""
    now = time.monotonic()
    just_gave_up = now - _gave_up_at < _SHORT_JOIN_SECONDS
    return now + (_SHORT_JOIN_SECONDS if just_gave_up else _JOIN_SECONDS)


def join(threads: Iterable[Thread], until: float) -> None:
    global _gave_up_at
    for thread in threads:
        if thread is not threading.current_thread() and thread.is_alive():
            thread.join(max(until - time.monotonic(), 0))
            if thread.is_alive():
                _gave_up_at = time.monotonic()
                logging.getLogger("jaxfeed").info("%s is still busy; not waiting.", thread.name)


class Guard:
    """Calls `close` exactly once: explicitly, when `owner` is garbage-collected, or at exit."""

    def __init__(self, owner: object, close: Callable[[], None]) -> None:
        self._close = close
        self._finalizer = weakref.finalize(owner, self._collected)
        self._finalizer.atexit = False
        # Exit hooks run latest first, so this one runs before JAX tears down its backends.
        atexit.register(self.close)

    def close(self) -> None:
        if self._finalizer.detach():
            self._finish()

    def _collected(self) -> None:
        if isinstance(threading.current_thread(), Thread):
            # The collector can interrupt one of our threads while it holds a lock that we need.
            Thread("close", self._finish).start()
        else:
            self._finish()

    def _finish(self) -> None:
        atexit.unregister(self.close)
        self._close()
