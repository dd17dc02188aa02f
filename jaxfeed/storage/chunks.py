"""Caches chunks, such as Parquet row groups, within a run's memory budget."""

import collections
import dataclasses
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import thread_map

K = TypeVar("K", bound=Hashable)

_FINISHED_BYTES = 32 << 20  # keeping some finished chunks spares small data a reload each epoch
_EVICTIONS_REMEMBERED, _RELOADS_TO_WARN = 4096, 64


class Chunk(NamedTuple):
    """Stored rows that were loaded together, with their size in memory and their number."""

    value: Any
    nbytes: int
    rows: int


@dataclasses.dataclass
class _Slot:
    """One cache entry: the lock held while it loads, and how many of its rows were served."""

    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    chunk: Chunk | None = None
    served: int = 0


class ChunkCache:
    """An LRU cache of chunks. Finished ones, whose rows have all been served, are evicted first."""

    def __init__(self, budget: Callable[[], int]) -> None:
        self._budget = budget
        self._lock = threading.Lock()
        self._slots: dict[Hashable, _Slot] = {}
        self._active: collections.OrderedDict[Hashable, int] = collections.OrderedDict()
        self._finished: collections.OrderedDict[Hashable, int] = collections.OrderedDict()
        self._active_bytes = self._finished_bytes = self._reloads = 0
        self._evicted: collections.OrderedDict[Hashable, None] = collections.OrderedDict()

    @classmethod
    def of(cls, context: Context) -> Self:
        return context.resource("chunks", lambda: cls(context.cache_bytes), lasting=True)

    def each(
        self, wanted: Mapping[K, int], load: Callable[[K], Chunk], threads: int = 1
    ) -> Iterator[tuple[K, Any]]:
        """Yields each key and its chunk's value, in any order. `wanted` maps keys to row counts.

        A chunk that another thread is loading comes last, so that threads load different chunks.
        """

        def try_get(key: K) -> Chunk | None:
            return self._get(key, wanted[key], load, wait=False)

        missing, busy = [], []
        for key in wanted:
            if (key in self._active or key in self._finished) and (chunk := try_get(key)):
                yield key, chunk.value
            else:
                missing.append(key)
        for start in range(0, len(missing), threads):
            keys = missing[start : start + threads]
            for key, chunk in zip(keys, thread_map(try_get, keys, threads), strict=True):
                if chunk is None:
                    busy.append(key)
                else:
                    yield key, chunk.value
        for key in busy:
            chunk = self._get(key, wanted[key], load, wait=True)
            assert chunk is not None
            yield key, chunk.value

    def _get(self, key: K, rows: int, load: Callable[[K], Chunk], wait: bool) -> Chunk | None:
        with self._lock:
            slot = self._slots.get(key) or self._slots.setdefault(key, _Slot())
        if slot.chunk is None:
            if not slot.lock.acquire(blocking=wait):
                return None
            try:
                slot.chunk = slot.chunk or load(key)
            finally:
                slot.lock.release()
        with self._lock:
            if self._slots.get(key) is slot:
                self._record_use(key, slot, slot.chunk, rows)
        return slot.chunk

    def _record_use(self, key: Hashable, slot: _Slot, chunk: Chunk, rows: int) -> None:
        if key in self._evicted:
            del self._evicted[key]
            self._note_reload()
        self._active_bytes -= self._active.pop(key, 0)
        self._finished_bytes -= self._finished.pop(key, 0)
        slot.served = (slot.served + rows) % max(chunk.rows, 1)
        if rows and not slot.served:
            self._finished[key] = chunk.nbytes
            self._finished_bytes += chunk.nbytes
        else:
            self._active[key] = chunk.nbytes
            self._active_bytes += chunk.nbytes
        budget = self._budget()
        finished_budget = min(_FINISHED_BYTES, budget - self._active_bytes)
        while self._finished and self._finished_bytes > finished_budget:
            old, nbytes = self._finished.popitem(last=False)
            self._finished_bytes -= nbytes
            del self._slots[old]
        while len(self._active) > 1 and self._active_bytes > budget:  # always keep the newest
            old, nbytes = self._active.popitem(last=False)
            self._active_bytes -= nbytes
            del self._slots[old]
            self._evicted[old] = None
            if len(self._evicted) > _EVICTIONS_REMEMBERED:
                self._evicted.popitem(last=False)

    def _note_reload(self) -> None:
        self._reloads += 1
        if self._reloads == _RELOADS_TO_WARN:
            logging.getLogger("jaxfeed").warning(
                "Row groups are being read again and again, as too many are in use to keep. Use "
                "shuffle(block=) with the rows in a group, and lower its window= or raise "
                "Threads(memory=)."
            )
