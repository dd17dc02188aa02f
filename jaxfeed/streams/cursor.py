"""The base of stream nodes, and the cursors that read them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from jaxfeed.execution.run import Run
from jaxfeed.plan.stage import Stage
from jaxfeed.streams.tables import Items


@dataclasses.dataclass
class Tally:
    """What cursors note beside their rows. It is passed on as those rows are consumed.

    Attributes:
        reach: How many rows of any mix the output so far depends on.
    """

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    reach: int = 0

    def add(self, other: Tally) -> None:
        self.counts.update(other.counts)
        self.reach = max(self.reach, other.reach)

    def drain(self) -> Tally:
        drained = Tally(self.counts, self.reach)
        self.counts = collections.Counter()
        return drained


@dataclasses.dataclass(frozen=True)
class Traversal:
    """What a cursor is opened with. The epochs mean what they do in a `Request`.

    Attributes:
        sampling: Only a few first items are wanted, to learn their spec. Live inputs keep them.
        defers: Items are handed on unread wherever a stage can do without their values.
        trace: Is shown how each window was computed, and returns what to hand on in its place.
    """

    run: Run
    tally: Tally
    order_epoch: int = 0
    random_epoch: int = 0
    sampling: bool = False
    defers: bool = False
    trace: Callable[..., Items] | None = None

    def replace(self, **changes: Any) -> Traversal:
        return dataclasses.replace(self, **changes)


class Cursor:
    """Reads a stream in order, on one thread.

    Attributes:
        position: Where the last `take` left off, as a JSON value; `None` at the start.
            It depends on the items taken alone, never on what has been looked at or computed.
    """

    position: Any = None

    def ready(self, wanted: int) -> int:
        """Waits for the next item, and returns how many can be taken now: 0 only at the end.

        `wanted` is how many the caller is about to need. An error is raised again on every call.
        """
        raise NotImplementedError

    def take(self, count: int) -> Items:
        """Returns the next items. `count` is at least 1, and at most what `ready` just returned."""
        raise NotImplementedError

    def laps(self) -> int:
        """For a stream without end, counts the times that it has come round all its source rows."""
        return 0

    def close(self) -> None:
        """Gives up the work that was started ahead."""


class StreamNode(Stage):
    """A sequence that can only be read in order."""

    def open(self, within: Traversal, position: Any) -> Cursor:
        """Returns a cursor at a position that another has reported, without reading anything."""
        raise NotImplementedError
