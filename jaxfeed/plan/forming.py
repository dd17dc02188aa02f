"""Forms batches from a node's rows: whole, or only one host's share of each."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxfeed.algorithms.batching import BatchBuilder, BatchLayout, RowError
from jaxfeed.algorithms.share import WHOLE, Share
from jaxfeed.plan import measuring, routing
from jaxfeed.plan.contracts.column_source import SCATTERED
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
    inputs: Sequence[Column],
    layout: BatchLayout,
    what: str,
) -> list[Column]:
    """Builds batches from `inputs`, the columns that `rows` gave for `request`."""
    with blaming(rows, request, what):
        batches, truncated = builder.build(inputs, layout, request.allocate)
    if truncated.size:
        request.count("truncated_rows", truncated)
    return batches


def read_rows_of(rows: Node, request: Request) -> list[Column]:
    """Reads the rows of some batches, shared among the idle threads or processes."""
    return routing.read_in_slices(rows, rows.compute, request)


@dataclasses.dataclass(frozen=True)
class UnreadBatches:
    """Batches whose rows have not been read, so that a host can read only its share of them.

    A row's *place* is its index among the rows of all these batches, laid end to end.

    Attributes:
        rows: The node that the rows are read from.
        layout: The global batches. It has no `order`: `locate` accounts for any.
        locate: Given each row's batch and its index in that batch, returns the request to `rows`.
        what: Names the operation in errors.
    """

    builder: BatchBuilder
    rows: Node
    layout: BatchLayout
    locate: Callable[[Array, Array], Request]
    what: str

    def read(self, request: Request) -> list[Column]:
        """Returns the share of each field that `request` asks for, reading no row twice."""
        builder, shares = self.builder, request.shares or (WHOLE,) * len(self.builder.inputs)
        if self.rows.traits.batch_axes:
            return request.answer(self._stacks(shares))
        layout = self._fitted()
        outputs: dict[Share, list[int]] = {}  # the batch's fields, grouped by their share
        for number, share in enumerate(shares):
            outputs.setdefault(share, []).append(number)
        parts = [layout.shared(share) for share in outputs]
        inputs = [sorted({builder.inputs[n] for n in each} - {-1}) for each in outputs.values()]
        fetched = self._fetch([places for _, places in parts], inputs)

        made: dict[int, Column] = {}
        truncated = []
        for numbers, (part, places), group in zip(outputs.values(), parts, fetched, strict=True):
            try:
                built = builder.build(group, part, request.allocate, wanted=numbers)
            except RowError:
                with blaming(self.rows, self._request(places), self.what):
                    raise
            made.update(zip(numbers, built.columns, strict=True))
            truncated.append(places[built.truncated])
        if (places := functools.reduce(np.union1d, truncated)).size:
            request.report.count("truncated_rows", self._request(places).step)
        return request.answer([made[number] for number in range(len(shares))])

    def _request(self, places: Array | None = None) -> Request:
        """Returns the request for the rows at `places`, or by default for all of them."""
        edges = self.layout.edges
        places = np.arange(edges[-1]) if places is None else places
        batches = np.searchsorted(edges, places, side="right") - 1
        request = self.locate(batches, places - edges[batches])
        return request.replace(columns=None, lengths=False, shares=None, locality=SCATTERED)

    def _fitted(self) -> BatchLayout:
        """Returns the layout with its padded sizes, which depend on every host's rows."""
        builder = self.builder
        is_settled = self.layout.widths is not None and not builder.to_longest
        if is_settled or not builder.sized_by_batch:
            return self.layout
        request = self._request()
        with blaming(self.rows, request, self.what):
            measured = measuring.shapes(builder, self.rows, request, builder.sized_by_batch)
            builder.overlong(measured, refuse=True)
        return builder.complete_layout(self.layout, measured)

    def _fetch(self, places: list[Array], inputs: list[list[int]]) -> list[list[Column | None]]:
        """Reads the columns `inputs[n]` of the rows `places[n]`, for each share `n`.

        Shares may overlap. Rows that need the same set of columns are read in one request.
        """
        count = len(self.builder.rules)
        if len(places) == 1:
            by_number = self._read(places[0], inputs[0])
            return [[by_number.get(number) for number in range(count)]]
        union = np.unique(np.concatenate(places))
        needed = np.zeros((len(union), count), bool)
        for rows, numbers in zip(places, inputs, strict=True):
            needed[np.ix_(np.searchsorted(union, rows), np.array(numbers, int))] = True
        patterns, labels = np.unique(needed, axis=0, return_inverse=True)
        reads = [
            (union[rows], self._read(union[rows], np.flatnonzero(patterns[label]).tolist()))
            for label, rows in (groups(labels.ravel()) if len(union) else ())
        ]

        def column(number: int, rows: Array) -> Column:
            if not len(rows):
                return self.builder.empty_column(number)
            pieces = [(at, answer[number]) for at, answer in reads if number in answer]
            held, parts = zip(*pieces, strict=True)
            order = np.argsort(joined := np.concatenate(held))
            return columns.take(columns.concatenate(parts), order[joined[order].searchsorted(rows)])

        return [
            [column(number, rows) if number in numbers else None for number in range(count)]
            for rows, numbers in zip(places, inputs, strict=True)
        ]

    def _read(self, places: Array, numbers: list[int]) -> dict[int, Column]:
        if not len(places) or not numbers:  # the share is all filler rows of a last batch
            return {number: self.builder.empty_column(number) for number in numbers}
        request = self._request(places)
        if self.builder.pads:
            request = request.as_input()
        answer = read_rows_of(self.rows, request.replace(columns=tuple(numbers)))
        return dict(zip(numbers, answer, strict=True))

    def _stacks(self, shares: Sequence[Share]) -> list[Column]:
        """For `stack`, whose inputs are batches: passes the shares down, and stacks the answers."""
        by_input = dict(zip(self.builder.inputs, shares, strict=True))
        inner = tuple(by_input[number] for number in range(len(self.builder.rules)))
        request = self._request().replace(shares=inner if set(inner) != {WHOLE} else None)
        builder = self.builder.for_shares(inner, self.rows.traits.batch_axes - 1)
        batches = self.rows.read(request)
        return build_batches(builder, self.rows, request, batches, self.layout, self.what)
