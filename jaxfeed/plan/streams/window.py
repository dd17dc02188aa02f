"""The rows of a window as they reach a stage, and what the stage makes of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms import randomness
from jaxfeed.lazy import lazy
from jaxfeed.plan.node import Node, stages_of
from jaxfeed.plan.request import Report, Request
from jaxfeed.plan.streams import checksums, tables
from jaxfeed.plan.streams.tables import Items, Table
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import all_of, at, up_to
from jaxfeed.rows.spec import Array


@dataclasses.dataclass
class Window:
    """A window's rows, as they reach one stage.

    Attributes:
        base: The chain's input.
        positions: Where each row of the chain's input lies in `base`.
        identities: An id for each row, unique in the epoch, which seeds random functions. It does
            not depend on the window size.
        origins: For each row, the row of the chain's input that it came from.
        numbers: The window's number. A stage that `merges_windows` may get several at once.
        epochs: Those that seed shuffles and random functions. See `Request`.
        is_cut_short: An error follows these rows, so they are not the stream's last.
        is_sample: It is computed only to infer a spec.
        defers: The stage may leave its output unread.
        may_end_unread: It may do so if that saves much memory.
        runs: If its first stage `reads_runs`, perhaps the tables in which the rows have been left.
        salt: A hash of the sizes by which stages have arranged the rows, if any has.
        is_placed: Whether `positions` are true. Those of rows gathered from lanes are not known.
    """

    items: Items
    base: Node
    positions: Array
    identities: Array
    origins: Array
    numbers: Sequence[int] = (0,)
    epochs: tuple[int, int] = (0, 0)
    is_cut_short: bool = False
    is_sample: bool = False
    defers: bool = False
    may_end_unread: bool = False
    runs: Sequence[tuple[Array, Table]] = ()
    salt: int = 0
    is_placed: bool = True

    @classmethod
    def of(cls, base: Node, items: Items, start: int | None = None) -> Window:
        """Returns some items of `base`, from its item `start` on, as a window."""
        rows = up_to(len(items))
        positions = rows + (start or 0)
        return cls(items, base, positions, positions, rows, is_placed=start is not None)

    @lazy
    def all_rows(self) -> Array:
        """The indices of all the rows: 0, 1, 2, ..."""
        return up_to(len(self.origins))

    @property
    def columns(self) -> list[Column]:
        """The rows' values, for a stage that `needs_values` or does not defer."""
        return tables.values(self.items)

    def request(self, context: Any, **options: Any) -> Request:
        """Returns the request for all the rows. A row's step is its origin."""
        order, random = (all_of(epoch, len(self.origins)) for epoch in self.epochs)
        request = Request(self.all_rows, context, order, random, self.origins, Report())
        return request.replace(window=self, **options)

    def with_rows(self, rows: Array | slice, items: Items) -> Window:
        """Returns the window of some of these rows, which are `items`."""
        identities, origins = at(self.identities, rows), at(self.origins, rows)
        return dataclasses.replace(
            self, items=items, identities=identities, origins=origins, runs=()
        )

    def note_sizes(self, sizes: Iterable[Array]) -> None:
        ids = self.positions.take(self.origins)
        if tables.has_places(self.items):  # as do rows that a worker has made
            ids = np.where(self.items.ids == tables.NO_ID, ids, self.items.ids)
        for each in (self.origins, ids, *sizes):
            self.salt = checksums.checksum(each, self.salt)

    def describe(self, row: int, context: Any) -> str:
        """Names the source row behind one of the rows, as far as that is known."""
        base, index = self.base, int(self.positions[self.origins[row]])
        places = self.items.cut(row, row + 1).places if len(self.items) else None
        if places is not None and (named := describe_place(base, *places[0].tolist())):
            return named if not base.traits.batch_axes else f"the batch that starts with {named}"
        if not self.is_placed:
            is_remote = base.traits.is_remote_stream and base.traits.has_shards
            way = "the workers' plan itself, without connect" if is_remote else "without lanes"
            return f"a row of {base.name}. To have that row named, iterate {way}"
        if base.random_access:
            return base.origin(self.request(context).select(slice(1), index=np.array([index])))
        return f"{'batch' if base.traits.batch_axes else 'row'} {index} of {base.name}"


class Output(NamedTuple):
    """What one stage makes of a window."""

    items: Items
    sources: Array | None  # the input row behind each output row, unless they are one to one
    identities: Array | None = None  # of the output rows, if they do not follow from `sources`
    members: Callable[[int], Array] | None = None  # an output row's input rows, if it has several
    splits_rows: bool = False  # one input row may be the source of several output rows

    def inputs_of(self, row: int) -> list[int]:
        """Returns the input rows that went into one output row."""
        if self.members is not None:
            return list(map(int, self.members(row)))
        return [row if self.sources is None else int(self.sources[row])]


def after(window: Window, output: Output) -> Window:
    """Returns the rows that a stage has made of `window`, as the next stage gets them."""
    items, sources, identities = output[:3]
    after = window.with_rows(slice(None) if sources is None else sources, items)
    if identities is not None:
        after.identities = identities
    elif sources is not None and output.splits_rows:  # those rows differ by their order
        turn = np.arange(len(sources)) - np.searchsorted(sources, sources)
        after.identities = randomness.fold(after.identities.view(np.uint64), turn).view(np.int64)
    if not tables.has_places(items) and (places := window.items.places) is not None:
        tables.set_places(items, places if sources is None else places.take(sources, 0))
    return after


def describe_place(plan: Node, key: int, shard: int, row: int) -> str | None:
    """Names a row of a shard, if the source with that key feeds `plan`."""
    key &= tables.NO_SOURCE
    sources = (stage for stage in stages_of(plan) if getattr(stage, "key", None) == key)
    return next((str(source.op.describe(shard, row)) for source in sources), None)
