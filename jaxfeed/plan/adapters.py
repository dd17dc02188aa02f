"""The nodes that run the random-access contracts: a `ColumnSource` and an `IndexMap`."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ColumnSource
from jaxfeed.plan.contracts.index_map import IndexMap
from jaxfeed.plan.contracts.operation import Fingerprint, Operation, Setting
from jaxfeed.plan.node import Node, Unary, function_of
from jaxfeed.plan.request import Report, Request
from jaxfeed.plan.traits import Traits
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Array, Schema

# A span is a run of consecutive rows that is permuted in one call, to answer several requests.
_MIN_SPAN = 512  # rows; permuting fewer is hardly quicker
_REQUESTS_PER_SPAN = 32
_MAX_SPAN = 1 << 15


@dataclasses.dataclass(frozen=True, eq=False)
class OperationNode(Node):
    """A node that takes its name and its identity from a source or an operation, `op`."""

    op: Operation = dataclasses.field(kw_only=True)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.op.name

    @lazy
    def _fingerprint(self) -> Fingerprint:
        if not isinstance(fingerprint := self.op.fingerprint(), Fingerprint):
            raise TypeError(f"{self.name}'s fingerprint is {fingerprint!r}. Return a Fingerprint.")
        return fingerprint

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return self._fingerprint

    def value_key(self, is_portable: bool) -> Any:
        return self.op.value_key(is_portable)

    @lazy
    def label(self) -> str:
        return str(getattr(function_of(self), "label", getattr(self.op, "reader", self.name)))

    @property
    def setting(self) -> Setting | None:  # type: ignore[override]
        return self.op.setting()

    def with_options(self, **options: Any) -> Self:
        return dataclasses.replace(self, op=dataclasses.replace(cast(Any, self.op), **options))

    def left_out(self) -> collections.Counter[str]:
        return super().left_out() + collections.Counter(self.op.left_out())


@dataclasses.dataclass(frozen=True, eq=False)
class SourceNode(OperationNode):
    """Runs a `ColumnSource` and checks its answers. It measures rows if the source cannot."""

    op: ColumnSource

    @lazy
    def own_traits(self) -> Traits:
        return Traits(
            runs_users_code=self.op.runs_users_code,
            labels=self.op.labels_given(),
            has_python_rows=self.op.has_python_rows,
        )

    @lazy
    def length(self) -> int:
        return self.op.length

    @lazy
    def schema(self) -> Schema:
        return self.op.schema

    def knows_lengths(self, column: int) -> bool:
        return self.op.knows_lengths(column)

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return self.op.fingerprint()  # not cached, so that a sample that failed is tried again

    def produce(self, request: Request) -> list[Column]:
        wanted = request.wanted(len(self.schema.fields))
        if request.lengths and not all(map(self.knows_lengths, wanted)):
            values = self.produce(request.as_input().replace(columns=wanted, report=Report()))
            return list(map(columns.lengths, values))
        try:
            answer = self.op.read(request)
        except RowError as wrapper:
            request.report.failed_step = int(request.step[wrapper.row])
            raise wrapper.error from wrapper.error.__cause__
        if (sizes := list(map(len, answer))) != [len(request)] * len(wanted):
            raise TypeError(
                f"{self.name} was asked for {len(wanted)} column(s) of {len(request)} rows, but "
                f"gave columns of {sizes} rows. Return only what the request wants."
            )
        return answer

    def origin(self, request: Request) -> str:
        return self.op.describe(int(request.index[0]))


@dataclasses.dataclass(frozen=True, eq=False)
class IndexMapNode(OperationNode, Unary):
    """Rewrites each request as an `IndexMap` says, and keeps the epochs right."""

    op: IndexMap = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, parent: Node, kind: Callable[..., IndexMap], *options: Any) -> IndexMapNode:
        node = cls(parent, op=kind(parent.length, *options))
        if node.op.is_permutation and node.length != parent.length:
            raise TypeError(
                f"{node.name} makes {node.length} rows of {parent.length}, so it is not a "
                "permutation. Remove is_permutation, and it will choose the same rows each epoch."
            )
        return node

    @lazy
    def length(self) -> int:
        return self.op.length()

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return [ENDLESS]

    def upstream(self, request: Request) -> Request:
        index, epochs = None, request.order_epoch
        if not self.op.is_permutation:
            epochs = np.zeros_like(epochs)
        elif len(request) < _MAX_SPAN // 2:
            index = self._from_span(request)
        if index is None:
            index = self._input_rows(request.index, request.order_epoch)
        locality = self.op.locality(request.locality)
        return request.replace(
            index=index, order_epoch=epochs, rows_read_bound=None, locality=locality
        )

    def _input_rows(self, index: Array, epochs: Array) -> Array:
        """Checks the operation's answer, because the copies that follow do not check bounds."""
        rows = self.op.upstream(index, epochs)
        is_right = rows.shape == index.shape and rows.dtype == np.int64
        if not is_right or int(rows.view(np.uint64).max()) >= min(self.parent.length, INDEX_LIMIT):
            raise TypeError(
                f"{self.name} mapped the rows {index} to {rows!r}. Return an int64 for each, "
                f"from 0 to below {self.parent.length}."
            )
        return rows

    def _from_span(self, request: Request) -> Array | None:
        """Answers a request for consecutive rows from a longer span, which is permuted only once.

        Each NumPy call hands the GIL to another thread. Threads that each permuted one unit would
        spend longer waiting for the GIL than gathering rows.
        """
        index, epochs = request.index, request.order_epoch
        start, epoch = int(index[0]), int(epochs[0])
        stop = start + len(index)
        # Bytes are compared because that keeps the GIL.
        if index[-1] != stop - 1 or epochs.tobytes() != epochs[:1].tobytes() * len(epochs):
            return None
        if index.tobytes() != np.arange(start, stop, dtype=np.int64).tobytes():
            return None
        spans: list[tuple[int, int, Array]] = request.context.resource(self, list)
        for known_epoch, first, order in tuple(spans):
            if known_epoch == epoch and first <= start and stop <= first + len(order):
                return order[start - first : stop - first]
        size = min(max(len(index) * _REQUESTS_PER_SPAN, _MIN_SPAN), _MAX_SPAN)
        end = min(start + size, self.length)
        order = self._input_rows(np.arange(start, end), np.full(end - start, epoch))
        spans[:] = [(epoch, start, order), *spans[:1]]
        return order[: len(index)]
