"""Logs what a wait is for, once it has lasted a minute. Its thread runs only while it is needed."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import sysconfig
import threading
import time
import traceback
import types
from collections.abc import Iterator

PATIENCE_SECONDS = 60.0
_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# What a thread is waiting for, by the module of jaxfeed that it is in.
_WAITS = {
    "plan/processes/": "a worker process",
    "remote/": "remote workers",
    "sources/queue": "rows to be put into the PaddingQueue",
    "infeed/hosts/": "the other hosts",
    "storage/": "a read from storage",
}

_lock = threading.Lock()
_waits: set[Wait] = set()
_watcher: tuple[threading.Thread, threading.Event] | None = None


class Wait:
    """Something that may be waited for many times. It is watched from `open` until `close`.

    Attributes:
        since: While it is being waited for, the `time.perf_counter()` at which that began.
        thread: The thread that waits, if the message should say what the threads are doing.
    """

    def __init__(self, what: str) -> None:
        self.what = what
        self.since: float | None = None
        self.thread: int | None = None

    def open(self) -> None:
        global _watcher
        with _lock:
            _waits.add(self)
            if _watcher is None or not _watcher[0].is_alive():
                stop = threading.Event()
                thread = threading.Thread(None, _watch, "watchdog of jaxfeed", [stop], daemon=True)
                thread.start()
                _watcher = thread, stop

    def close(self) -> None:
        """The garbage collector may call this at any time, so it never blocks on the lock."""
        global _watcher
        _waits.discard(self)
        if not _waits and _lock.acquire(timeout=0.1):
            watcher, _watcher = (None, _watcher) if _waits else (_watcher, None)
            _lock.release()
            if watcher is not None:
                watcher[1].set()
                if watcher[0] is not threading.current_thread():
                    watcher[0].join(0.1)


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[Wait]:
    """Watches one wait."""
    wait = Wait(what)
    wait.since = time.perf_counter()
    wait.open()
    try:
        yield wait
    finally:
        wait.close()


def _watch(stop: threading.Event) -> None:
    """Reports each long wait after one minute, then after two, four, and so on."""
    reported: dict[tuple[Wait, float], float] = {}
    while not stop.wait(PATIENCE_SECONDS / 12) and _waits:
        ongoing = [(wait, since) for wait in tuple(_waits) if (since := wait.since) is not None]
        reported = {key: reported.get(key, 0) for key in ongoing}
        for (wait, since), before in reported.items():
            if (seconds := time.perf_counter() - since) >= max(PATIENCE_SECONDS, 2 * before):
                reported[wait, since] = seconds
                doing = "" if wait.thread is None else _activities(wait.thread)
                logging.getLogger("jaxfeed").warning(
                    "Still waiting for %s after %.0f s.%s", wait.what, seconds, doing
                )


def _activities(waiter: int) -> str:
    """Says what the waiting thread and the library's own threads are doing."""
    ours = [thread.ident for thread in threading.enumerate() if thread.name.startswith("jaxfeed")]
    frames = (frame for n, frame in sys._current_frames().items() if n in (waiter, *ours))
    activities = sorted(set(filter(None, map(_activity, frames))))
    return f" It is held up by {'; '.join(activities)}." if activities else ""


def _activity(frame: types.FrameType) -> str | None:
    stack = traceback.extract_stack(frame)
    ours = [depth for depth, call in enumerate(stack) if call.filename.startswith(_PACKAGE)]
    if not ours:
        return None
    module = stack[ours[-1]].filename.removeprefix(_PACKAGE)
    if known := [what for start, what in _WAITS.items() if module.startswith(start)]:
        return known[0]
    for call in stack[ours[-1] + 1 :]:
        if "site-packages" in call.filename or not call.filename.startswith(_STANDARD_LIBRARY):
            return f"{call.name} at {call.filename}:{call.lineno}"
    return None
