"""What all the reads of one run share: scratch memory, mapped files, and whether to go on."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from jaxfeed.errors import ClosedError
from jaxfeed.rows.columns import Allocate

T = TypeVar("T")
_MOST_RESOURCES = 1 << 17


class Context:
    """What the reads of one run share. Plans hold no resources: they end with the context.

    Attributes:
        scratch: Allocates columns that a later node consumes.
        cache_bytes: Returns the bytes that may be spent on keeping what was costly to load.
        call_in_process: Makes a call in a worker process, if the run has any.
        allow_calls: Lets a remote source say how many calls it can have in flight.
        errors: Faults that spoil whatever the run reads from then on, such as a file cut short.
        on_close: Functions that wake reads which are blocked.
        in_background: Starts a blocking `Job`, such as a download, on one of the run's threads.
        spread: `Pool.spread`, which shares some rows among the run's threads, if it has a pool.
    """

    def __init__(self, scratch: Allocate = np.empty, cache_bytes: Callable[[], int] = int) -> None:
        self.scratch, self.cache_bytes = scratch, cache_bytes
        self._closed = False
        self.errors: list[Exception] = []
        self._resources: dict[Hashable, Any] = {}
        self._lasting: dict[Hashable, Any] = {}
        self._is_wanted: Callable[[], bool] | None = None
        self.on_close: set[Callable[[], None]] = set()
        self.call_in_process: Callable[..., Any] | None = None
        self.in_background: Callable[[Any], None] | None = None
        self.spread: Callable[..., tuple[list[Any], BaseException | None]] | None = None
        self.allow_calls: Callable[[Hashable, int], None] = lambda source, count: None

    def call(self, what: Callable[[], str], function: Callable[..., T], *arguments: Any) -> T:
        """Returns `function(*arguments)`, from wherever the run computes. `what` names the work."""
        if self.call_in_process is None:
            return function(*arguments)
        result: T = self.call_in_process(what, function, *arguments)
        return result

    def resource(self, key: Hashable, acquire: Callable[[], T], lasting: bool = False) -> T:
        """Returns the run's copy of something that is released when its last reference dies.

        Unless it is `lasting`, it may be let go and acquired again.
        """
        held = self._lasting if lasting else self._resources
        found: T | None = held.get(key)
        if found is None:
            self.check_open()
            if len(self._resources) >= _MOST_RESOURCES:
                self._resources.clear()
            found = held.setdefault(key, acquire())
        return found

    def for_one_call(self, is_wanted: Callable[[], bool]) -> Context:
        """Returns a view of this context that also counts as closed once `is_wanted` says no."""
        view = copy.copy(self)
        view._is_wanted = lambda: not self._closed and is_wanted()
        return view

    def is_first_time(self, key: Hashable) -> bool:
        """Returns `True` once in a run, so that a warning is not repeated."""
        mark = object()
        return self.resource(("first", key), lambda: mark) is mark

    def check_open(self) -> None:
        """Ends a long read early once nobody is waiting for it."""
        if self._closed or (self._is_wanted is not None and not self._is_wanted()):
            raise ClosedError("The iterator was closed.")

    def check_sound(self) -> None:
        """Raises if what has just been copied from a mapped file cannot be trusted."""
        if self.errors:
            raise copy.copy(self.errors[0])

    def close(self) -> None:
        self._closed = True
        self._lasting.clear()
        self._resources.clear()
        for wake in tuple(self.on_close):
            wake()
