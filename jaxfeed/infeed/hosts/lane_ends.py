"""Ends a plan with lanes at the same step on every host, though each sees only its own lanes."""

import collections

from jaxfeed.infeed.hosts.voting import VotingReader
from jaxfeed.iteration.reader import END, Delivery
from jaxfeed.ops.lanes import CUT_SHORT, HELD_LANES_ENDED

_ENDED, _FILLER, _ROWS, _ENDED_WITH_ROWS_LEFT = range(4)


class LaneEnds(VotingReader):
    """Hands out a batch only if no host has ended, and some host has real rows in it."""

    def read(self) -> Delivery:
        try:
            item, _, counted = delivery = self._batches.read()
        except Exception:
            self._report_failure()
            raise
        counts = collections.Counter(counted or {})
        own = _ENDED if item is END else _FILLER if counts[HELD_LANES_ENDED] else _ROWS
        votes = set(self._vote(_ENDED_WITH_ROWS_LEFT if counts[CUT_SHORT] else own).values())
        if _ROWS in votes and votes <= {_ROWS, _FILLER}:
            return delivery
        counts["dropped_batches"] += own == _ROWS
        counts[CUT_SHORT] = int(max(votes) >= _ROWS)
        return END, None, counts
