"""Ends a plan with lanes at the same step on every host, though each sees only its own lanes."""

import collections

from jaxfeed.errors import DataError
from jaxfeed.hosts.group import HostGroup, name_hosts
from jaxfeed.iteration.reader import END, Delivery, Reader
from jaxfeed.ops.lanes import CUT_SHORT, HELD_LANES_ENDED

_FAILED, _ENDED, _FILLER, _ROWS, _ENDED_WITH_ROWS_LEFT = range(5)


class LaneEnds:
    """Hands out a batch only if no host has ended, and some host has real rows in it."""

    def __init__(self, batches: Reader, hosts: HostGroup) -> None:
        self._batches, self._hosts = batches, hosts
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        self._batches.stop()

    def close(self, until: float) -> None:
        self._stopped = True
        self._batches.close(until)

    def read(self) -> Delivery:
        try:
            item, _, counted = delivery = self._batches.read()
        except Exception:
            if not self._stopped:
                self._hosts.gather(_FAILED)
            raise
        counts = collections.Counter(counted or {})
        own = _ENDED if item is END else _FILLER if counts[HELD_LANES_ENDED] else _ROWS
        votes = self._hosts.gather(_ENDED_WITH_ROWS_LEFT if counts[CUT_SHORT] else own)
        if failed := [p for p, v in zip(self._hosts.processes, votes, strict=True) if v == _FAILED]:
            raise DataError(f"The input failed on {name_hosts(failed)}. See the error there.")
        if _ROWS in votes and set(votes) <= {_ROWS, _FILLER}:
            return delivery
        counts["dropped_batches"] += own == _ROWS
        counts[CUT_SHORT] = int(max(votes) >= _ROWS)
        return END, None, counts
