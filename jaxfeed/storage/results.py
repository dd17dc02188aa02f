"""A cache of results, which lets several lanes, hosts or trainers share one computation."""

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

K = TypeVar("K", bound=Hashable)


class ResultCache:
    """A thread-safe LRU cache with a limit in bytes. An evicted value is computed again."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._changed = threading.Condition()
        self._entries = collections.OrderedDict[Hashable, tuple[Any, int]]()  # values and sizes
        self._in_progress: set[Hashable] = set()
        self.nbytes = self.hits = self.misses = 0

    def get(
        self, keys: Sequence[K], compute: Callable[[list[K]], list[tuple[Any, int]]]
    ) -> list[Any]:
        """Returns each key's value. `compute` returns a value and a size for each missing key.

        If another call is computing a key, this one waits for it. It claims no key while it waits,
        so two calls cannot deadlock.
        """
        values: dict[K, Any] = {}
        while missing := [key for key in dict.fromkeys(keys) if key not in values]:
            with self._changed:
                while self._in_progress.issuperset(missing):
                    self._changed.wait()
                for key in filter(self._entries.__contains__, missing):
                    self._entries.move_to_end(key)
                    values[key] = self._entries[key][0]
                    self.hits += 1
                claimed = [k for k in missing if k not in values and k not in self._in_progress]
                self._in_progress.update(claimed)
                self.misses += len(claimed)
            computed: dict[K, tuple[Any, int]] = {}
            try:
                computed = dict(zip(claimed, compute(claimed) if claimed else (), strict=True))
            finally:
                self._store(claimed, computed)
            values |= {key: value for key, (value, _) in computed.items()}
        return [values[key] for key in keys]

    def _store(self, claimed: list[K], computed: dict[K, tuple[Any, int]]) -> None:
        with self._changed:
            for key, (value, nbytes) in computed.items():
                self._entries[key] = value, nbytes
                self.nbytes += nbytes
            while self.nbytes > self._max_bytes:
                self.nbytes -= self._entries.popitem(last=False)[1][1]
            self._in_progress.difference_update(claimed)
            self._changed.notify_all()

    def clear(self) -> None:
        with self._changed:
            self._entries.clear()
            self.nbytes = 0
