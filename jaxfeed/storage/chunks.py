"""Keeps what was costly to load, such as a row group, within a run's byte budget."""

from __future__ import annotations

import collections
import dataclasses
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from jaxfeed.context import Context
from jaxfeed.storage import parallel

K = TypeVar("K", bound=Hashable)

_SPENT_BYTES = 32 << 20  # so that small data is not loaded again in every epoch
_REMEMBERED, _RELOADS_TO_WARN = 4096, 64


class Chunk(NamedTuple):
    value: Any
    nbytes: int
    rows: int


@dataclasses.dataclass
class _Slot:
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    chunk: Chunk | None = None
    served: int = 0


class Chunks:
    """A chunk goes when all its rows have been served, or is the least recent and room is short."""

    def __init__(self, room: Callable[[], int]) -> None:
        self._room = room
        self._lock = threading.Lock()
        self._slots: dict[Hashable, _Slot] = {}
        self._held: collections.OrderedDict[Hashable, int] = collections.OrderedDict()
        self._spent: collections.OrderedDict[Hashable, int] = collections.OrderedDict()
        self._held_bytes = self._spent_bytes = self._reloads = 0
        self._pushed_out: collections.OrderedDict[Hashable, None] = collections.OrderedDict()

    @classmethod
    def of(cls, context: Context) -> Chunks:
        return context.resource("chunks", lambda: cls(context.room), lasting=True)

    def each(
        self, wanted: Mapping[K, int], load: Callable[[K], Chunk], threads: int = 1
    ) -> Iterator[tuple[K, Any]]:
        """Yields chunks in any order, a few at a time. `wanted` counts the rows to serve of each.

        One that another thread is loading is left until last, so threads share the loading.
        """
        missing, busy = [], []
        for key in wanted:
            if (key in self._held or key in self._spent) and (
                got := self._get(key, wanted[key], load, False)
            ):
                yield key, got.value
            else:
                missing.append(key)
        for start in range(0, len(missing), threads):
            keys = missing[start : start + threads]
            found = parallel.each(
                lambda key: self._get(key, wanted[key], load, False), keys, threads
            )
            for key, chunk in zip(keys, found, strict=True):
                if chunk is None:
                    busy.append(key)
                else:
                    yield key, chunk.value
        for key in busy:
            chunk = self._get(key, wanted[key], load, True)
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
                self._account(key, slot, slot.chunk, rows)
        return slot.chunk

    def _account(self, key: Hashable, slot: _Slot, chunk: Chunk, rows: int) -> None:
        if key in self._pushed_out:
            del self._pushed_out[key]
            self._note_reload()
        self._held_bytes -= self._held.pop(key, 0)
        self._spent_bytes -= self._spent.pop(key, 0)
        slot.served += rows
        if slot.served >= chunk.rows:
            slot.served %= max(chunk.rows, 1)
        if rows and not slot.served:
            self._spent[key] = chunk.nbytes
            self._spent_bytes += chunk.nbytes
        else:
            self._held[key] = chunk.nbytes
            self._held_bytes += chunk.nbytes
        room = self._room()
        while self._spent and self._spent_bytes > min(_SPENT_BYTES, room - self._held_bytes):
            old, nbytes = self._spent.popitem(last=False)
            self._spent_bytes -= nbytes
            del self._slots[old]
        while len(self._held) > 1 and self._held_bytes > room:  # reading in order needs one
            old, nbytes = self._held.popitem(last=False)
            self._held_bytes -= nbytes
            del self._slots[old]
            self._pushed_out[old] = None
            if len(self._pushed_out) > _REMEMBERED:
                self._pushed_out.popitem(last=False)

    def _note_reload(self) -> None:
        self._reloads += 1
        if self._reloads == _RELOADS_TO_WARN:
            logging.getLogger("jaxfeed").warning(
                "Row groups are being read again and again, as too many are in use to keep. Use "
                "shuffle(block=) with the rows in a group, and lower its window= or raise "
                "Threads(memory=)."
            )
