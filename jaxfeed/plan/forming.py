"""Forms batches from a node's rows: whole, or only one host's share of each."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxfeed.algorithms.batching import BatchBuilder, BatchLayout, RowError
from jaxfeed.algorithms.share import WHOLE, Share
from jaxfeed.contracts.column_source import SCATTERED
from jaxfeed.plan import measuring
from jaxfeed.plan.node import Node, blaming
from jaxfeed.plan.request import Request
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import groups
from jaxfeed.rows.spec import Array


def build_batches(
    builder: BatchBuilder,
    rows: Node,
    request: Request,
    found: Sequence[Column],
    layout: BatchLayout,
    what: str,
) -> list[Column]:
    """Returns as batches the columns that `rows` gave for `request`."""
    with blaming(rows, request, what):
        batches, truncated = builder.build(found, layout, request.allocate)
    if truncated.size:
        request.report.count("truncated_rows", request.step[truncated])
    return batches


@dataclasses.dataclass(frozen=True)
class UnreadBatches:
    """Batches whose rows have not been read.

    Attributes:
        layout: The global batches, with the rows in their own order.
        locate: Takes numbers of batches and of rows within them, and returns the request to `rows`.
    """

    builder: BatchBuilder
    rows: Node
    layout: BatchLayout
    locate: Callable[[Array, Array], Request]
    what: str

    def read(self, request: Request) -> list[Column]:
        """Returns the share of each field that `request` asks for, reading no row twice."""
        builder, shares = self.builder, request.shares or (WHOLE,) * len(self.builder.inputs)
        if self.rows.batch_axes:
            return request.answer(self._stacks(shares))
        layout = self._fitted()
        outputs: dict[Share, list[int]] = {}
        for number, share in enumerate(shares):
            outputs.setdefault(share, []).append(number)
        parts = [layout.shared(share) for share in outputs]
        inputs = [sorted({builder.inputs[n] for n in each} - {-1}) for each in outputs.values()]
        fetched = self._fetch([places for _, places in parts], inputs)

        made: dict[int, Column] = {}
        truncated = []
        for numbers, (own, places), found in zip(outputs.values(), parts, fetched, strict=True):
            try:
                batches, cut_short = builder.build(found, own, request.allocate, wanted=numbers)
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
        edges = self.layout.edges
        places = np.arange(edges[-1]) if places is None else places
        batches = np.searchsorted(edges, places, side="right") - 1
        request = self.locate(batches, places - edges[batches])
        return request.replace(columns=None, lengths=False, shares=None, locality=SCATTERED)

    def _fitted(self) -> BatchLayout:
        """Returns the cuts with the padded sizes that only the whole of each batch can tell."""
        builder = self.builder
        if not builder.sized_by_batch or (
            self.layout.widths is not None and not builder.to_longest
        ):
            return self.layout
        request = self._request()
        with blaming(self.rows, request, self.what):
            measured = measuring.shapes(builder, self.rows, request, builder.sized_by_batch)
            builder.overlong(measured, refuse=builder.padding.overlong != "truncate")
        return builder.complete_layout(self.layout, measured)

    def _fetch(self, places: list[Array], inputs: list[list[int]]) -> list[list[Column | None]]:
        """Returns each group's input columns, for that group's rows."""
        count = len(self.builder.rules)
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
                return self.builder.empty_column(number)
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
            return {number: self.builder.empty_column(number) for number in numbers}
        request = self._request(places)
        if self.builder.pads:
            request = request.as_input()
        return dict(
            zip(numbers, self.rows.read(request.replace(columns=tuple(numbers))), strict=True)
        )

    def _stacks(self, shares: Sequence[Share]) -> list[Column]:
        inner = dict(zip(self.builder.inputs, shares, strict=True))
        own = tuple(inner[number] for number in range(len(self.builder.rules)))
        request = self._request().replace(shares=own if set(own) != {WHOLE} else None)
        builder = self.builder.for_shares(own, self.rows.batch_axes - 1)
        return build_batches(
            builder, self.rows, request, self.rows.read(request), self.layout, self.what
        )
