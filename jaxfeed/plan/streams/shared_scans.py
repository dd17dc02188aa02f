"""Lets the lanes that share a shard read it once, for as long as they keep pace."""

import json
import threading
from collections.abc import Iterator
from typing import Any

from jaxfeed.plan.contracts.shard_source import ShardBlock, ShardSource
from jaxfeed.rows import columns
from jaxfeed.runtime.context import Context
from jaxfeed.storage.results import ResultCache

_KEPT_BYTES, _MOST_PAUSED = 1 << 26, 1024


class SharedScans:
    """Keeps recent blocks, and pauses each scan after a block so that the next request goes on.

    A lane that has fallen behind the kept blocks takes up the nearest scan before its place. Only
    if there is none does it start one, which may mean unpacking the shard up to there.
    """

    def __init__(self) -> None:
        self._blocks, self._lock = ResultCache(_KEPT_BYTES), threading.Lock()
        # By source, shard, the rows before the scan's place, and that place.
        self._paused: dict[tuple[ShardSource, int, int, str], Iterator[ShardBlock]] = {}

    def scan(
        self, source: ShardSource, shard: int, start: Any, row: int, context: Context
    ) -> Iterator[ShardBlock]:
        """Like `source.scan`, from the shard's row `row`. The blocks must not be written to."""

        def read(keys: Any) -> list[tuple[ShardBlock | None, int]]:
            scan = self._taken_up(*keys[0]) or source.scan(shard, start, context)
            if (block := next(scan, None)) is not None and block.error is None:
                with self._lock:
                    self._paused[
                        source, shard, row + block.records, json.dumps(block.resume_at)
                    ] = scan
                    if len(self._paused) > _MOST_PAUSED:
                        del self._paused[next(iter(self._paused))]
            return [(block, 1024 + (columns.nbytes(block.columns) if block else 0))]

        while block := self._blocks.get([(source, shard, row, json.dumps(start))], read)[0]:
            yield block
            start, row = block.resume_at, row + block.records

    def _taken_up(
        self, source: ShardSource, shard: int, row: int, place: str
    ) -> Iterator[ShardBlock] | None:
        """Returns a paused scan that has been moved on to `place`, if any can be."""
        with self._lock:
            if scan := self._paused.pop((source, shard, row, place), None):
                return scan
            earlier = [key for key in self._paused if key[:2] == (source, shard) and key[2] < row]
            if not earlier:
                return None
            scan = self._paused.pop(max(earlier, key=lambda key: key[2]))
        return scan if any(json.dumps(block.resume_at) == place for block in scan) else None
