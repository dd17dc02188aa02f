"""What a worker has computed, kept so that hosts and trainers share one computation."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

K = TypeVar("K", bound=Hashable)


class Results:
    """The least recently used go first. A miss is computed again, so nobody ever skips."""

    def __init__(self, most_bytes: int) -> None:
        self._most = most_bytes
        self._changed = threading.Condition()
        self._kept: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
        self._claimed: set[Hashable] = set()
        self.nbytes = self.hits = self.misses = 0

    def get(
        self, keys: Sequence[K], compute: Callable[[list[K]], list[tuple[Any, int]]]
    ) -> list[Any]:
        """Returns each key's value. `compute` gives the values and sizes of those that are missing.

        It waits for those that another call is computing, holding no claim of its own meanwhile.
        """
        found: dict[K, Any] = {}
        while missing := [key for key in dict.fromkeys(keys) if key not in found]:
            with self._changed:
                self._changed.wait_for(lambda keys=missing: not self._claimed.issuperset(keys))  # type: ignore[misc]
                for key in filter(self._kept.__contains__, missing):
                    self._kept.move_to_end(key)
                    found[key] = self._kept[key][0]
                    self.hits += 1
                own = [key for key in missing if key not in found and key not in self._claimed]
                self._claimed.update(own)
                self.misses += len(own)
            made: dict[K, tuple[Any, int]] = {}
            try:
                made = dict(zip(own, compute(own) if own else (), strict=True))
            finally:
                self._keep(own, made)
            found |= {key: value for key, (value, _) in made.items()}
        return [found[key] for key in keys]

    def _keep(self, claimed: list[K], made: dict[K, tuple[Any, int]]) -> None:
        with self._changed:
            for key, (value, nbytes) in made.items():
                self._kept[key] = value, nbytes
                self.nbytes += nbytes
            while self.nbytes > self._most:
                self.nbytes -= self._kept.popitem(last=False)[1][1]
            self._claimed.difference_update(claimed)
            self._changed.notify_all()

    def clear(self) -> None:
        with self._changed:
            self._kept.clear()
            self.nbytes = 0
