"""The base of stream nodes, and the cursors that read them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

from jaxfeed.execution.run import Run
from jaxfeed.lazy import lazy
from jaxfeed.plan.node import Node
from jaxfeed.streams.tables import Items

# Positions form a tree like the plan's. Each is a named tuple, declared beside its cursor, of that
# cursor's own counts and its inputs' positions. `None` is the start.
Position: TypeAlias = Any


@dataclasses.dataclass
class Tally:
    """The counts for `stats()` that go with some rows. It is passed on as they are consumed.

    Attributes:
        mix_rows: How many rows of any mix the output so far depends on. Saved state identifies
            only the phases of a schedule that begin before that.
    """

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    mix_rows: int = 0

    def add(self, other: Tally) -> None:
        self.counts.update(other.counts)
        self.mix_rows = max(self.mix_rows, other.mix_rows)

    def drain(self) -> Tally:
        drained = Tally(self.counts, self.mix_rows)
        self.counts = collections.Counter()
        return drained


@dataclasses.dataclass(frozen=True)
class Traversal:
    """One pass over a stream, which its cursors share. The epochs are those of a `Request`.

    Attributes:
        sampling: Only a few first items are wanted, to learn their spec. Live inputs keep them.
        defers: Items are handed on unread wherever a stage can do without their values.
        trace: For `jaxfeed inspect`: sees how each window was computed, and wraps its output.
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
        position: Where the last `take` left off. It depends
            on the items taken alone, never on what has been looked at or computed.
    """

    position: Position = None

    def ready(self, wanted: int) -> int:
        """Waits for the next item, and returns how many can be taken now: 0 only at the end.

        `wanted` is how many the caller is about to need. An error is raised again on every call.
        """
        raise NotImplementedError

    def take(self, count: int) -> Items:
        """Returns the next items. `count` is at least 1, and at most what `ready` just returned."""
        raise NotImplementedError

    def laps(self) -> int:
        """For a stream without end, counts the complete passes over all its source rows."""
        return 0

    def close(self) -> None:
        """Gives up the work that was started ahead."""


class StreamNode(Node):
    """A sequence that is read in order, through a cursor."""

    random_access = False

    def parse_position(self, stored: Any) -> Position:
        """Returns the position that saved state stores as nested lists, in its fields' order."""
        raise NotImplementedError

    def open(self, within: Traversal, position: Position) -> Cursor:
        """Returns a cursor at a position that another has reported, without reading anything."""
        raise NotImplementedError


class HybridNode(StreamNode):
    """A node that has random access if all its parents have, and otherwise opens a cursor."""

    @lazy
    def random_access(self) -> bool:
        return all(parent.random_access for parent in self.parents)
