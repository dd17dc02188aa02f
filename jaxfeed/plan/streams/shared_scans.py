"""Answers requests for single blocks of shards, from readers that may ask for the same ones."""

import json
import threading
from collections.abc import Iterator
from typing import Any

from jaxfeed.plan.contracts.shard_source import ShardBlock, ShardSource
from jaxfeed.rows import columns
from jaxfeed.runtime.context import Context
from jaxfeed.storage.results import ResultCache

_MOST_PAUSED = 1024


class SharedScans:
    """Keeps recent blocks, and pauses each scan after a block so that the next request goes on.

    A request that finds neither starts a scan, which may mean unpacking the shard up to there.
    """

    def __init__(self, blocks: ResultCache) -> None:
        self._blocks, self._lock = blocks, threading.Lock()
        self._paused: dict[Any, Iterator[ShardBlock]] = {}

    def block(
        self, source: ShardSource, shard: int, start: Any, context: Context
    ) -> ShardBlock | None:
        """Returns the block at `start`, or `None` at the shard's end."""

        def read(keys: list[Any]) -> list[tuple[ShardBlock | None, int]]:
            with self._lock:
                scan = self._paused.pop(keys[0], None)
            block = next(scan := scan or source.scan(shard, start, context), None)
            if block is not None and block.error is None:
                with self._lock:
                    self._paused[source, shard, json.dumps(block.resume_at)] = scan
                    if len(self._paused) > _MOST_PAUSED:
                        del self._paused[next(iter(self._paused))]
            return [(block, 1024 + (columns.nbytes(block.columns) if block else 0))]

        found: ShardBlock | None = self._blocks.get([(source, shard, json.dumps(start))], read)[0]
        return found

    def scan(
        self, source: ShardSource, shard: int, start: Any, context: Context
    ) -> Iterator[ShardBlock]:
        """Like `source.scan`, but the blocks are shared, and so must not be written to."""
        while (block := self.block(source, shard, start, context)) is not None:
            yield block
            start = block.resume_at
