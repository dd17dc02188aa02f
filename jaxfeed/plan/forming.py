"""Forms batches from a node's rows: whole, or only one host's share of each."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxfeed.plan import measuring
from jaxfeed.plan.node import Node, groups
from jaxfeed.plan.request import SCATTERED, Request
from jaxfeed.plan.stage import Stage
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array
from jaxfeed.shaping.former import Cuts, Former, RowError
from jaxfeed.shaping.share import WHOLE, Share


@contextlib.contextmanager
def blaming(rows: Node, request: Request, what: str) -> Iterator[None]:
    """Raises the error inside a `RowError`, with a note that names the row."""
    try:
        yield
    except RowError as wrapper:
        rows.blame(wrapper.error, request, wrapper.row, what)
        raise wrapper.error from None


def formed(
    former: Former, rows: Node, request: Request, found: Sequence[Column], cuts: Cuts, what: str
) -> list[Column]:
    """Returns as batches the columns that `rows` gave for `request`."""
    with blaming(rows, request, what):
        batches, truncated = former.form(found, cuts, request.allocate)
    if truncated.size:
        request.report.count("truncated_rows", request.step[truncated])
    return batches


def can_share(former: Former, rows: Stage) -> bool:
    """Whether a share of a batch can be formed without reading the other rows."""
    if rows.batch_axes:
        return rows.can_share
    return measuring.has_shapes(former, rows, former.sized_by_batch)


@dataclasses.dataclass(frozen=True)
class Planned:
    """Batches whose rows have not been read.

    Attributes:
        cuts: The global batches, with the rows in their own order.
        locate: Takes numbers of batches and of rows within them, and returns the request to `rows`.
    """

    former: Former
    rows: Node
    cuts: Cuts
    locate: Callable[[Array, Array], Request]
    what: str

    def read(self, request: Request) -> list[Column]:
        """Returns the share of each field that `request` asks for, reading no row twice."""
        former, shares = self.former, request.shares or (WHOLE,) * len(self.former.inputs)
        if self.rows.batch_axes:
            return request.answer(self._stacks(shares))
        cuts = self._fitted()
        outputs: dict[Share, list[int]] = {}
        for number, share in enumerate(shares):
            outputs.setdefault(share, []).append(number)
        parts = [cuts.shared(share) for share in outputs]
        inputs = [sorted({former.inputs[n] for n in each} - {-1}) for each in outputs.values()]
        fetched = self._fetch([places for _, places in parts], inputs)

        made: dict[int, Column] = {}
        truncated = []
        for numbers, (own, places), found in zip(outputs.values(), parts, fetched, strict=True):
            try:
                batches, cut_short = former.form(found, own, request.allocate, wanted=numbers)
            except RowError:
                with blaming(self.rows, self._request(places), self.what):
                    raise
            made.update(zip(numbers, batches, strict=True))
            truncated.append(places[cut_short])
        if (places := functools.reduce(np.union1d, truncated)).size:
            request.report.count("truncated_rows", self._request(places).step)
        return request.answer([made[number] for number in range(len(shares))])

    def _request(self, places: Array | None = None) -> Request:
        """Returns the request for some or all of the rows, counted through the batches."""
        edges = self.cuts.edges
        places = np.arange(edges[-1]) if places is None else places
        batches = np.searchsorted(edges, places, side="right") - 1
        request = self.locate(batches, places - edges[batches])
        return request.but(columns=None, lengths=False, shares=None, locality=SCATTERED)

    def _fitted(self) -> Cuts:
        """Returns the cuts with the padded sizes that only the whole of each batch can tell."""
        former = self.former
        if not former.sized_by_batch or (self.cuts.widths is not None and not former.to_longest):
            return self.cuts
        request = self._request()
        with blaming(self.rows, request, self.what):
            measured = measuring.shapes(former, self.rows, request, former.sized_by_batch)
            former.overlong(measured, refuse=former.padding.overlong != "truncate")
        return former.fitted(self.cuts, measured)

    def _fetch(self, places: list[Array], inputs: list[list[int]]) -> list[list[Column | None]]:
        """Returns each group's input columns, for that group's rows."""
        count = len(self.former.rules)
        if len(places) == 1:
            found = self._read(places[0], inputs[0])
            return [[found.get(number) for number in range(count)]]
        union = np.unique(np.concatenate(places))
        needed = np.zeros((len(union), count), bool)
        for rows, numbers in zip(places, inputs, strict=True):
            needed[np.ix_(np.searchsorted(union, rows), np.array(numbers, int))] = True
        patterns, labels = np.unique(needed, axis=0, return_inverse=True)
        reads = (
            [
                (union[rows], self._read(union[rows], np.flatnonzero(patterns[label]).tolist()))
                for label, rows in groups(labels.ravel())
            ]
            if len(union)
            else []
        )

        def column(number: int, rows: Array) -> Column:
            if not len(rows):
                return self.former.no_rows(number)
            held, parts = zip(
                *((at, got[number]) for at, got in reads if number in got), strict=True
            )
            order = np.argsort(joined := np.concatenate(held))
            return columns.take(columns.concatenate(parts), order[joined[order].searchsorted(rows)])

        return [
            [column(number, rows) if number in numbers else None for number in range(count)]
            for rows, numbers in zip(places, inputs, strict=True)
        ]

    def _read(self, places: Array, numbers: list[int]) -> dict[int, Column]:
        if not len(places) or not numbers:  # the share lies in the zero rows of a last batch
            return {number: self.former.no_rows(number) for number in numbers}
        request = self._request(places)
        if self.former.pads:
            request = request.as_input()
        return dict(zip(numbers, self.rows.read(request.but(columns=tuple(numbers))), strict=True))

    def _stacks(self, shares: Sequence[Share]) -> list[Column]:
        inner = dict(zip(self.former.inputs, shares, strict=True))
        own = tuple(inner[number] for number in range(len(self.former.rules)))
        request = self._request().but(shares=own if set(own) != {WHOLE} else None)
        former = self.former.for_shares(own, self.rows.batch_axes - 1)
        return formed(former, self.rows, request, self.rows.read(request), self.cuts, self.what)
