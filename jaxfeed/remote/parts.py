"""Checks a worker's requests against a part of its plan, and computes them."""

import contextlib
import hashlib
from typing import Any, NamedTuple, cast

import numpy as np

from jaxfeed.algorithms.share import WHOLE, Share
from jaxfeed.errors import DataError, NoRowsError
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Report, Request
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.chain import Span
from jaxfeed.plan.streams.cursor import Tally, Traversal
from jaxfeed.plan.streams.window import Window
from jaxfeed.plan.streams.window_node import WindowNode, WindowRows
from jaxfeed.readers import sample
from jaxfeed.remote import description, messages
from jaxfeed.remote.messages import require
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import INDEX_LIMIT
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.storage.results import ResultCache

_REQUEST_BYTES = 1 << 29  # about the most that one request may ask for, unless it is one item
_FREE_WINDOW_ROWS = 1 << 24  # if the trainer's stages decide the size
_BATCHES_AT_ONCE = 1024
_OVERHEAD_BYTES = 1024
_SAMPLED = 2


class _Kept(NamedTuple):
    """A batch, as a row of the columns that it was computed with, and what was counted for it."""

    found: list[Column]
    row: int
    counts: Any


class Part:
    """A random-access node, a chain of windows, or a stream that `Stretches` computes in order.

    Attributes:
        summary: Its description.
        sample: A hash of its first items.
    """

    def __init__(self, stage: Node, is_in_order: bool) -> None:
        with contextlib.suppress(NoRowsError):
            stage.schema.require_arrays()
        self._node, self.summary = stage, description.summarize(stage, is_in_order)
        node = stage if stage.random_access else WindowRows(stage)
        digest, largest = hashlib.blake2b(digest_size=8), 1
        try:
            with contextlib.closing(Context()) as context:
                for request in node.first_items(context, _SAMPLED, 1):
                    found = node.read(request)
                    digest.update(repr(list(map(sample.checksum, found))).encode())
                    largest = max(largest, columns.nbytes(found))
        except Exception as error:  # that of a bad row comes when the row is due
            if isinstance(error, OSError | MemoryError) and not isinstance(error, DataError):
                error.add_note("jaxfeed: in the first items, by which replicas know one another.")
                raise
        self.sample = digest.hexdigest()
        self.summary["most_items"] = min(max(_REQUEST_BYTES // largest, 1), messages.MOST_ITEMS)

    def answer(
        self, asked: Any, run: Run, context: Context, report: Report, results: ResultCache
    ) -> list[Column]:
        stage = self._node
        require(asked.HasField("window") != stage.random_access, "it does not fit the part")
        if stage.random_access:
            request = self._request(asked.items, stage.length, run, context, report)
            if not stage.traits.batch_axes:
                return stage.compute(request)
            # Reading takes several times the memory of small batches, so it is done in slices.
            starts = range(0, len(request), _BATCHES_AT_ONCE)
            slices = (request.select(slice(at, at + _BATCHES_AT_ONCE)) for at in starts)
            answers = [
                stage.compute(each) if each.lengths else self._batches(stage, each, results)
                for each in slices
            ]
            return [columns.concatenate(parts) for parts in zip(*answers, strict=True)]
        if not asked.HasField("items"):
            output, counted = self._window(
                asked.window, asked.window.plan_only, run, report, results
            )
            report.absorb(counted)
            found = (
                []
                if asked.window.plan_only or not len(output.items)
                else tables.values(output.items)
            )
            return [*found, output.origins, output.identities, output.items.ids]
        items = self._window(asked.window, True, run, Report(), results)[0].items
        request = self._request(asked.items, len(items), run, context, report)
        if request.shares is None or stage.can_share:
            return items.read(request)
        return request.answer(
            self._cut(items.read(request.replace(shares=None, columns=None)), request)
        )

    def _request(
        self, items: Any, length: Any, run: Run, context: Context, report: Report
    ) -> Request:
        raw = items.index, items.order_epoch, items.random_epoch
        known = self.summary["schema"]["knows_lengths"] if self.summary["schema"] else []
        is_cheap = items.lengths and all(n < len(known) and known[n] for n in items.columns)
        count, most = (
            len(items.index) // 8,
            messages.MOST_ITEMS if is_cheap else self.summary["most_items"],
        )
        require({len(each) for each in raw} == {8 * count}, "its three arrays differ in size")
        require(0 < count <= most, f"it asks for {count} items, and the limit is {most}")
        index, order, random = (np.frombuffer(each, "<i8").copy() for each in raw)
        require(index.min() >= 0 and int(index.max()) < length, f"an index is not below {length}")
        fields, axis = self._node.schema.fields, self._node.traits.batch_axes - 1
        wanted = tuple(items.columns)
        require(
            wanted and len(set(wanted)) == len(wanted) and max(wanted) < len(fields),
            "it names no field, one twice, or one that is not there",
        )
        require(
            not items.shares or (axis >= 0 and len(items.shares) == len(fields)),
            "its shares do not fit the fields",
        )
        for share in items.shares:
            require(share.mine and max(share.mine) < share.parts, "a share is not of its parts")
        require(min(items.reach, items.block, items.span) >= 0, "it has a negative size")
        return Request(
            index,
            context,
            order,
            random,
            np.arange(count),
            report,
            columns=wanted,
            lengths=items.lengths,
            shares=tuple(Share.of(share.parts, share.mine) for share in items.shares) or None,
            allocate=run.destination.empty,
            rows_read_bound=items.reach if items.HasField("reach") else None,
            locality=(items.block, max(items.span, items.block)) if items.block else None,
        )

    def _batches(self, node: Node, request: Request, results: ResultCache) -> list[Column]:
        """Batches are kept one by one, since clients differ in how many they ask for at once."""
        whole = request.replace(columns=None, shares=request.shares if node.can_share else None)
        places = zip(
            request.index.tolist(),
            request.order_epoch.tolist(),
            request.random_epoch.tolist(),
            strict=True,
        )
        keys = [(self, whole.shares, request.rows_read_bound, *place) for place in places]
        steps = {key: step for step, key in reversed(list(enumerate(keys)))}

        def compute(missing: list[Any]) -> list[tuple[_Kept, int]]:
            own = whole.select(np.array([steps[key] for key in missing]), report=Report())
            try:
                found = node.compute(own)
            finally:
                request.report.failed_step = own.report.failed_step
            counts, nbytes = own.report.by_step(), columns.nbytes(found) // len(missing)
            kept = (
                _Kept(found, row, counts.get(step, {}))
                for row, step in enumerate(own.step.tolist())
            )
            return [(each, nbytes + _OVERHEAD_BYTES) for each in kept]

        kept: list[_Kept] = results.get(keys, compute)
        for step, each in zip(request.step.tolist(), kept, strict=True):
            for name, amount in each.counts.items():
                request.report.count(name, np.array([step]), amount)
        first = kept[0]
        if all(
            each.found is first.found and each.row == first.row + n for n, each in enumerate(kept)
        ):
            found = [
                columns.cut(column, first.row, first.row + len(kept)) for column in first.found
            ]
        else:
            rows = ([columns.cut(c, each.row, each.row + 1) for c in each.found] for each in kept)
            found = [
                columns.concatenate(column, request.allocate) for column in zip(*rows, strict=True)
            ]
        return request.answer(
            self._cut(found, request) if whole.shares != request.shares else found
        )

    def _cut(self, found: list[Column], request: Request) -> list[Column]:
        """Returns the shares of batches that had to be computed whole."""
        axis = self._node.traits.batch_axes - 1

        def own(batch: Array, share: Share) -> Array:
            return batch if share == WHOLE else batch.take(share.rows(batch.shape[axis]), axis)

        pairs = zip(found, request.shares or (), strict=True)
        return [[own(batch, share) for batch in columns.arrays(column)] for column, share in pairs]

    def _window(
        self, window: Any, defers: bool, run: Run, report: Report, results: ResultCache
    ) -> tuple[Window, Report]:
        chain, rows = cast(WindowNode, self._node).chain, range(window.start, window.stop)
        fitting = min(max(8 * self.summary["most_items"], 1 << 16), _FREE_WINDOW_ROWS)
        most, length = chain.size or fitting, min(chain.base.length, INDEX_LIMIT)
        require(0 <= rows.start < rows.stop <= length, f"its rows are not among the {length}")
        require(len(rows) <= most, f"its window has {len(rows)} rows, and the limit is {most}")
        epochs = window.order_epoch, window.random_epoch

        def compute(_: Any) -> list[tuple[Any, int]]:
            traversal, own = Traversal(run, Tally(), *epochs, defers=defers), Report()
            try:
                span = Span(window.number, rows, len(rows))
                output = chain.run(traversal, span, own, window.is_cut_short)
            finally:
                report.failed_step = own.failed_step
            return [((output, own), output.items.nbytes() + 16 * len(rows) + _OVERHEAD_BYTES)]

        key = self, window.number, rows, epochs, window.is_cut_short, defers
        found: tuple[Window, Report] = results.get([key], compute)[0]
        return found
