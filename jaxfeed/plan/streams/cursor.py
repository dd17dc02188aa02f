"""The base of stream nodes, and the cursors that read them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.algorithms.share import Share
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Request
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams.tables import Items

# Positions form a tree like the plan's. Each is a named tuple, declared beside its cursor, of that
# cursor's own counts and its inputs' positions. `None` is the start.
Position: TypeAlias = Any


class EarlierPosition(NamedTuple):
    """A node's position under an earlier recipe, which has rows left to give or to pass.

    Attributes:
        outline: Describes the node as it then was. See `plan/recipes/outline.py`.
        stored: The position of that node, as saved state stores it.
        skip: How many of its items have been used since then.
        repacked: If it is an open window of `pack`, the earlier row lengths, each with how many
            rows were taken at that length.
        checksum: That of the items to skip, if it is known. See `plan/streams/checksums.py`.
    """

    outline: Any
    stored: Any
    skip: int = 0
    repacked: Sequence[Any] = ()
    checksum: int | None = None


class Undecided(BaseException):
    """`ready` would have to wait for other hosts, which `Run.may_wait` forbids. Ask again later."""


class History(Protocol):
    """What cursors need of `recipes`, which knows every operation and so cannot be imported."""

    def open(self, node: Node, traversal: Traversal, position: EarlierPosition) -> Cursor:
        """Returns a cursor that finishes the earlier recipe's work, and goes on with `node`."""

    def rows_taken(self, node: Node, position: Position, lane: Lane | None) -> dict[str, int]:
        """Counts the rows that each named part has given up to `position`."""


class Tracer(Protocol):
    """Notes what items are made of. It returns them with places by which it will know them."""

    def shards(self, node: Any, items: Items) -> Items: ...

    def window(self, base: Node, rows: Request | Items, outputs: list[Any], made: Items) -> Items:
        """`rows` are the chain's input, and `outputs` what each stage has made of it."""

    def joined(self, made: Items, inputs: Sequence[Sequence[Items]]) -> Items:
        """`inputs` has, for each item, all those that went into it."""

    def within(self, part: str | None) -> Tracer:
        """Returns the tracer for a part of a mix, given its name."""


@dataclasses.dataclass
class Tally:
    """The counts for `stats()` that go with some rows. A cursor passes it on with those rows.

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
        """Returns a copy, and resets the counts here."""
        drained = Tally(self.counts, self.mix_rows)
        self.counts = collections.Counter()
        return drained


@dataclasses.dataclass(frozen=True)
class Traversal:
    """The settings that the cursors of one pass over a stream share. See `Request` for the epochs.

    Attributes:
        sampling: Only the first few items are wanted, to infer a spec. A live input keeps them for
            the real pass.
        defers: Items are passed on as `Deferred` references, until a stage `needs_values`.
        takes_references: The consumer reads `Deferred` items itself, though it does not defer.
        is_exact: A mix takes no rows from its parts before they are due.
        merges: A job may hold several windows, so what is `ready` at once depends on timing.
        lane: The lane whose share of each source is read, below a batch that has lanes.
        shares: The rows of each batch that this host holds, if not all. They tell its lanes.
        whole_shards: Lanes take shards by turns, whatever their sizes, as in state of version 2.
        trace: For `source_rows`: sees how all items are made.
    """

    run: Run
    tally: Tally
    order_epoch: int = 0
    random_epoch: int = 0
    sampling: bool = False
    defers: bool = False
    lane: Lane | None = None
    shares: tuple[Share, ...] | None = None
    trace: Tracer | None = None
    takes_references: bool = False
    is_exact: bool = False
    merges: bool = True
    whole_shards: bool = False
    history: History | None = None

    @property
    def most_empty_passes(self) -> int:
        """How many passes in a row may give no rows by chance, since a lane reads only a share."""
        return 0 if self.lane is None else 32 * self.lane.lanes

    def rows_taken(self, node: Node, position: Position) -> dict[str, int]:
        """Counts the rows that the named parts under `node` have given up to `position`."""
        return self.history.rows_taken(node, position, self.lane) if self.history else {}

    def replace(self, **changes: Any) -> Traversal:
        return dataclasses.replace(self, **changes)


class Cursor:
    """Reads a stream in order, on one thread.

    Attributes:
        position: Where the last `take` left off. It depends only on the items taken, never on what
            has been computed ahead.
    """

    position: Position = None

    def expect(self, wanted: int) -> None:
        """Starts the work for the first `ready(wanted)`, so that lanes can begin side by side."""

    def start(self) -> Position:
        """Returns the position before the first `take`, without an `EarlierPosition` if it can."""
        return self.position

    def ready(self, wanted: int) -> int:
        """Waits for the next item, and returns how many can be taken now: 0 only at the end.

        `wanted` is how many the caller is about to need. An error is raised again on every call.
        """
        raise NotImplementedError

    def take(self, count: int) -> Items:
        """Returns the next items. `count` is at least 1, and at most what `ready` just returned."""
        raise NotImplementedError

    def trail(self) -> Callable[[int], Position] | None:
        """Returns a function from a number of the ready items to the position after them.

        With it, a caller can take many windows' rows at once. The function holds no rows. All
        counts for `stats()` go with the first ready item. `None` means that the cursor cannot tell.
        """
        return None

    def laps(self) -> int:
        """Counts an endless stream's full passes over its sources, to catch a stuck filter."""
        return 0

    def close(self) -> None:
        """Cancels the work that was started ahead."""


class StreamNode(Node):
    """A sequence that is read in order, through a cursor."""

    random_access = False

    def parse_position(self, stored: Any) -> Position:
        """Returns the position that saved state stores as nested lists, in its fields' order."""
        raise NotImplementedError

    def open(self, traversal: Traversal, position: Position) -> Cursor:
        """Returns a cursor at a position that an earlier cursor reported. It reads nothing yet."""
        raise NotImplementedError
