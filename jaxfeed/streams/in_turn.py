"""What the cursors over several inputs share: reading them one after another, or taking turns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxfeed.errors import ClosedError, DataError
from jaxfeed.rows.indices import ENDLESS, groups
from jaxfeed.rows.spec import Array
from jaxfeed.streams import tables
from jaxfeed.streams.cursor import Cursor, Position, Traversal
from jaxfeed.streams.tables import Items

TURNS_AT_ONCE = 1024


class SequencePosition(NamedTuple):
    """The number of the part or the epoch that is being read, and the position within it."""

    number: int
    within: Position


class SequenceCursor(Cursor):
    """Reads `count` cursors one after another, opening each only when the one before has ended.

    Args:
        refuse_empty: Raise if a cursor has no items, since an endless `repeat` would then hang.
    """

    def __init__(
        self, count: int, open_part: Callable[[int, Any], Cursor], position: Any, refuse_empty: bool
    ) -> None:
        self._count, self._open_part, self.position = count, open_part, position
        self._refuse_empty = refuse_empty
        self._number: int
        self._number, inner = position or (0, None)
        self._part = open_part(self._number, inner) if count else None

    def ready(self, wanted: int) -> int:
        while self._part is not None:
            if ready := self._part.ready(wanted):
                return ready
            if self._refuse_empty and self._part.position is None:
                raise empty_pass()
            self._part.close()
            self._number += 1
            self._part = self._open_part(self._number, None) if self._number < self._count else None
        return 0

    def take(self, count: int) -> Items:
        assert self._part is not None
        table = self._part.take(count)
        self.position = SequencePosition(self._number, self._part.position)
        return table

    def laps(self) -> int:
        passes = self._number if self._count == ENDLESS else 0
        return passes + (self._part.laps() if self._part else 0)

    def close(self) -> None:
        if self._part is not None:
            self._part.close()


def empty_pass() -> DataError:
    return DataError(
        "repeat() was given a pass with no rows, so it would never yield any. Check the source, "
        'slices and filters before it, and for a batch with remainder="drop" that is too large.'
    )


def ready_in_turn(turns: Array, parts: Sequence[Cursor | None]) -> int:
    """Returns how many rows are at hand, if each comes from the part that `turns` names."""
    count = len(turns)
    for number, places in groups(turns):
        if places[0] < count and (ready := _ready_early(parts[number], len(places))) < len(places):
            count = min(count, int(places[ready]))
    return count


def _ready_early(cursor: Cursor | None, wanted: int) -> int:
    """Asks a part whose turn has not come. If it fails, it will fail again when it is due."""
    try:
        return 0 if cursor is None else cursor.ready(wanted)
    except ClosedError:
        raise
    except Exception:
        return 0


def take_in_turn(turns: Array, parts: Sequence[Cursor | None], traversal: Traversal) -> Items:
    """Takes a row for each entry of `turns`, from the part that it names."""
    taken, places = [], []
    for number, rows in groups(turns):
        part = parts[number]
        assert part is not None
        taken.append(part.take(len(rows)))
        places.append(rows)
    return tables.scattered(taken, places, traversal.run.destination.empty)
