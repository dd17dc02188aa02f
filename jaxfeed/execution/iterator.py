"""Iterators that know their position."""

from __future__ import annotations

import collections
import threading
import time
import warnings
from typing import Any, Self

from jaxfeed import arguments
from jaxfeed.errors import ClosedError, StateError
from jaxfeed.execution import lifetime, state
from jaxfeed.execution.reader import Reader
from jaxfeed.execution.run import Run
from jaxfeed.execution.threads import Threads
from jaxfeed.execution.units import UnitReader
from jaxfeed.plan.node import Node


class Iterator:
    """Yields a plan's items. Work starts at the first `next`, and stops at the end or an error.

    After an error, the state still points at the item that failed, so a restored run meets it
    again. Calling `next` once more moves on to the following item.
    """

    def __init__(self, plan: Node | None, executor: Threads) -> None:
        self._plan, self._executor = plan, executor
        self._step = 0
        self._reader: Reader | None = None
        self._guard: lifetime.Guard | None = None
        self._lock = threading.RLock()  # orders opening against a close from another thread
        self._closed = self._ended = self._failed = False
        self._counts: collections.Counter[str] = collections.Counter()
        self._delivered = 0
        self._waited = 0.0

    @property
    def step(self) -> int:
        """The number of items before the next one, whether consumed, skipped or restored past."""
        return self._step

    def __iter__(self) -> Self:
        if self._ended:
            warnings.warn(
                "This iterator is exhausted, so the loop will not run. For several epochs, call "
                "repeat() on the plan, or make a new iterator for each.",
                stacklevel=2,
            )
        return self

    def __next__(self) -> Any:
        began = time.perf_counter()
        if self._reader is None and not self._can_go_on():
            raise StopIteration
        try:
            delivery = (self._reader or self._start()).read()
            if delivery is not None:
                item = self._hand_over(delivery[0])
        except BaseException as error:
            self._fail(error)
            if isinstance(error, StopIteration):
                raise RuntimeError("A function in the plan raised StopIteration.") from error
            raise
        if delivery is None:
            self._ended = True
            self._release()
            raise StopIteration
        _, self._step, counts = delivery
        if counts:
            self._counts += counts
        self._delivered += 1
        self._waited += time.perf_counter() - began
        return item

    def get_state(self) -> dict[str, Any]:
        """Returns the position after what has been consumed, as a small dict that JSON can hold."""
        return state.save(self._stateful(), self._step)

    def set_state(self, saved: dict[str, Any]) -> None:
        """Moves to a saved position without reading what lies before it.

        Raises:
            StateError: If it was saved from another plan. The iterator is then unchanged.
        """
        self._check_open()
        self._seek(state.load(self._stateful(), saved))

    def skip(self, n: int) -> None:
        """Moves past the next `n` items, or to the end, without computing them."""
        n = arguments.integer("The number to skip", n, 0)
        self._check_open()
        if n and not self._ended:
            self._seek(min(self._step + n, self._stateful().length))

    def stats(self) -> dict[str, Any]:
        """Returns figures for what this iterator has yielded, and what was left out of it."""
        left_out = self._counts + self._plan.left_out() if self._plan else self._counts
        return {
            "delivered": self._delivered,
            "wait_seconds": self._waited,
            **dict.fromkeys(("failed", "dropped_rows", "unused_tokens"), 0),
            **left_out,
        }

    def close(self) -> None:
        """Ends all work and frees what it held. `get_state` and `stats` still answer."""
        with self._lock:
            self._closed = True
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Reader:
        assert self._plan is not None
        finish = self._plan.schema.structure.build
        return UnitReader(self._plan, self._step, Run(self._executor), finish)

    def _hand_over(self, item: Any) -> Any:
        """The last work on an item, done on the consumer's thread."""
        return item

    def _stateful(self) -> Node:
        if self._plan is None:
            raise StateError(
                "This input is live: it cannot be read twice, so it has no position to save or "
                "restore. Pass Batches built from a Dataset, or checkpoint the input itself."
            )
        return self._plan

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("The iterator is closed. Make a new one, and give it get_state().")

    def _can_go_on(self) -> bool:
        if self._ended:
            return False
        self._check_open()
        if self._failed:
            self._failed = False
            self._step += 1
            self._counts["failed"] += 1
        self._ended = self._plan is not None and self._step >= self._plan.length
        return not self._ended

    def _start(self) -> Reader:
        reader = self._open()
        with self._lock:
            self._reader = reader
            self._guard = lifetime.Guard(self, lambda: reader.close(lifetime.deadline()))
            closed = self._closed
        if closed:
            self._release()
            self._check_open()
        return reader

    def _fail(self, error: BaseException) -> None:
        self._release()
        if isinstance(error, Exception) and not self._closed:
            self._failed = True
            error.add_note(f"jaxfeed: at step {self._step}; all earlier steps were delivered.")

    def _seek(self, step: int) -> None:
        self._release()
        self._step, self._ended, self._failed = step, False, False

    def _release(self) -> None:
        with self._lock:
            guard, self._guard, self._reader = self._guard, None, None
        if guard is not None:
            guard.close()
