"""The bounded first-in, first-out buffer behind `PaddingQueue`."""

import collections
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxfeed.errors import ClosedError, ExhaustedError
from jaxfeed.runtime.context import Context

T = TypeVar("T")


class _Call:
    """A read or a write that waits its turn. Releasing `gate` wakes its thread.

    `count` is the number of rows that a read wants, or that a write has yet to store.
    """

    __slots__ = ("cancelled", "count", "gate", "rows")

    def __init__(self, count: int, rows: Sequence[Any] = ()) -> None:
        self.count, self.rows, self.cancelled = count, rows, False
        self.gate = threading.Lock()
        self.gate.acquire()

    def wake(self) -> None:
        if self.gate.locked():
            self.gate.release()

    def wait(self, deadline: float | None) -> bool:
        # It wakes each second, because a Ctrl-C just before a wait is only seen when that ends.
        while deadline is None or deadline - time.monotonic() > 1:
            if self.gate.acquire(True, 1):
                return True
        return self.gate.acquire(True, max(deadline - time.monotonic(), 0))


class Buffer:
    """Holds rows, and serves writers and readers in the order in which they arrive.

    Rows are removed only when a read succeeds, so a read that fails loses none.

    The rows that the first reader waits for do not count against the capacity, so calls of any size
    make progress. The thread that makes room also stores the blocked writers' rows, so those
    writers all resume together instead of taking turns row by row.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.RLock()
        self._rows: collections.deque[Any] = collections.deque()
        self._writers: collections.deque[_Call] = collections.deque()
        self._readers: collections.deque[_Call] = collections.deque()
        self.closed = False
        self.error: BaseException | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def write(self, rows: Sequence[Any], timeout: float | None) -> None:
        """Stores the rows. On any exception, its `enqueued` attribute says how many were stored."""
        call = None
        try:
            with self._lock:
                if self.closed:
                    raise ClosedError("The queue is closed, so it takes no more rows.")
                if not self._writers and len(rows) <= self._room():
                    self._rows.extend(rows)
                    if self._readers and len(self._rows) >= self._readers[0].count:
                        self._readers[0].wake()
                    return
                call = _Call(len(rows), rows)
                self._writers.append(call)
                self._advance()
            call.wait(None if timeout is None else time.monotonic() + timeout)
            self._withdraw(self._writers, call)
            if call.count and call.cancelled:
                raise ClosedError("The queue was closed with cancel_pending=True during the write.")
            if call.count:
                raise TimeoutError(
                    f"The queue stayed full for {timeout} s. Is anything reading it?"
                )
        except BaseException as error:
            if call is not None:
                self._withdraw(self._writers, call)
            stored = len(rows) - call.count if call else 0
            error.enqueued = stored  # type: ignore[attr-defined]
            progress = f"{stored} of {len(rows)} rows were enqueued."
            if isinstance(error, ClosedError | TimeoutError):
                error.args = (f"{error} {progress}",)
            else:
                error.add_note(f"jaxfeed: {progress}")
            raise

    def read(
        self,
        count: int,
        finish: Callable[[list[Any]], T],
        timeout: float | None,
        fewer: bool = False,
        context: Context | None = None,
    ) -> T:
        """Returns `finish(rows)` for the next `count` rows, and only then removes them.

        Args:
            fewer: Once the buffer is closed, accept fewer than `count` rows, but at least one.
            context: Closing it cancels the read.

        Raises:
            ExhaustedError: If the buffer is closed with too few rows, even if `self.error` is set.
        """
        call, deadline = _Call(count), None if timeout is None else time.monotonic() + timeout

        def interrupt() -> None:
            with self._lock:
                call.wake()

        try:
            if context is not None:
                context.on_close.add(interrupt)
            with self._lock:
                self._readers.append(call)
                self._advance()
            in_time = True
            while (rows := self._peek(call, fewer, context)) is None:
                if not in_time:
                    raise TimeoutError(
                        f"Waited {timeout} s for {count} rows, and the queue holds {len(self)}. "
                        "None was removed."
                    )
                in_time = call.wait(deadline)
            result = finish(rows)
            with self._lock:
                self._readers.popleft()
                # Pop the rows in one C call, which Ctrl-C cannot interrupt halfway.
                collections.deque(itertools.starmap(self._rows.popleft, [()] * len(rows)), 0)
                self._advance()
                return result
        except BaseException:
            self._withdraw(self._readers, call)
            raise
        finally:
            if context is not None:
                context.on_close.discard(interrupt)

    def close(self, cancel_pending: bool, error: BaseException | None) -> None:
        with self._lock:
            self.closed = True
            self.error = error if self.error is None else self.error
            while cancel_pending and self._writers:
                writer = self._writers.popleft()
                writer.cancelled = True
                writer.wake()
            self._advance()

    def _peek(self, call: _Call, fewer: bool, context: Context | None) -> list[Any] | None:
        """Returns the rows for a read without removing them, or `None` if it must wait."""
        with self._lock:
            if context is not None:
                context.check_open()
            if self._readers[0] is not call or not self._can_answer(call):
                return None
            if len(self._rows) < call.count and not (fewer and self._rows):
                raise ExhaustedError(
                    f"The queue is closed with {len(self._rows)} rows left, and {call.count} were "
                    f"asked for.{' dequeue_up_to returns those.' * bool(self._rows)}"
                )
            return list(itertools.islice(self._rows, call.count))

    def _can_answer(self, reader: _Call) -> bool:
        return len(self._rows) >= reader.count or (self.closed and not self._writers)

    def _room(self) -> int:
        return self._capacity + (self._readers[0].count if self._readers else 0) - len(self._rows)

    def _advance(self) -> None:
        """Stores as many of the blocked writers' rows as fit, and wakes calls that can finish."""
        while self._writers and (room := self._room()) > 0:
            writer = self._writers[0]
            start = len(writer.rows) - writer.count
            rows = writer.rows[start : start + room]
            writer.count -= len(rows)
            self._rows.extend(rows)
            if not writer.count:
                self._writers.popleft().wake()
        if self._readers and self._can_answer(self._readers[0]):
            self._readers[0].wake()

    def _withdraw(self, waiting: collections.deque[_Call], call: _Call) -> None:
        with self._lock:
            if call in waiting:
                waiting.remove(call)
                self._advance()
