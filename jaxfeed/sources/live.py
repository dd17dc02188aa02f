"""Streams whose rows exist only once."""

from __future__ import annotations

import collections
import copy
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from jaxfeed.errors import DataError, NoRowsError
from jaxfeed.lazy import lazy
from jaxfeed.plan import code
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.streams.cursor import Cursor, StreamNode, Traversal
from jaxfeed.plan.streams.tables import Table, values
from jaxfeed.plan.streams.window_node import DEFAULT_WINDOW
from jaxfeed.plan.traits import Traits
from jaxfeed.rows import collate
from jaxfeed.rows.spec import Schema
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.totals import Sampler


class LiveReader(Protocol):
    """One pass over a live input."""

    def pull(self, wanted: int, context: Context) -> Table:
        """Waits for `wanted` rows. Fewer come before the end or an error, and none at the end."""


@dataclasses.dataclass
class _Started:
    """A pass that has begun, with the rows that were drawn from it only to learn a spec."""

    reader: LiveReader
    tables: collections.deque[Table] = dataclasses.field(default_factory=collections.deque)


class Live(StreamNode):
    """A live input. It keeps rows drawn to learn a spec, and the next iterator starts with them."""

    own_traits, length = Traits(is_live=True), None

    def connect(self) -> LiveReader:
        raise NotImplementedError

    @lazy
    def _kept(self) -> tuple[threading.Lock, list[_Started]]:
        return threading.Lock(), []

    def started(self, keep: bool) -> _Started:
        """Returns the pass that sampling has begun, or a new one."""
        lock, kept = self._kept
        with lock:
            if not kept:
                kept.append(_Started(self.connect()))
            return kept[0] if keep else kept.pop()

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        try:
            _ = self.schema  # it may begin the pass
        except NoRowsError:
            return _EmptyCursor()
        return _LiveCursor(self, traversal)


class _EmptyCursor(Cursor):
    def ready(self, wanted: int) -> int:
        return 0


class _LiveCursor(Cursor):
    def __init__(self, node: Live, traversal: Traversal) -> None:
        self._started = node.started(keep=traversal.sampling)
        self._context, self._sampling = traversal.run.context, traversal.sampling
        self._table, self._offset, self._seen = Table([]), 0, 0
        self._pull = Sampler(traversal.run.totals).stage(
            node.label, self._started.reader.pull, values
        )

    def ready(self, wanted: int) -> int:
        tables = self._started.tables
        if self._offset == len(self._table):
            if self._seen == len(tables):
                table = self._pull(min(wanted, DEFAULT_WINDOW), self._context)
                if not len(table):
                    return 0
                tables.append(table)
            if self._sampling:  # a copy, so that a function which writes to its row leaves no trace
                self._table = copy.deepcopy(tables[self._seen])
                self._seen += 1
            else:
                self._table = tables.popleft()
            self._offset = 0
        return len(self._table) - self._offset

    def take(self, count: int) -> Table:
        self._offset += count
        self.position = 0  # no longer the start
        return self._table.cut(self._offset - count, self._offset)


@dataclasses.dataclass(frozen=True, eq=False)
class Generator(Live):
    """The rows that a user's function yields."""

    name, own_traits = "from_generator", Traits(is_live=True, runs_users_code=True)
    function: Callable[[], Iterable[Any]]
    declared: Schema | None
    version: str | None

    def connect(self) -> _GeneratorReader:
        return _GeneratorReader(self)

    @lazy
    def schema(self) -> Schema:
        if self.declared:
            return self.declared
        reader = self.started(keep=True).reader
        assert isinstance(reader, _GeneratorReader)
        rows = reader.peek()
        try:
            for first in rows:
                return collate.infer(itertools.chain([first], rows))
            raise NoRowsError("from_generator has no rows to take a spec from. Pass spec=.")
        except BaseException:
            self.started(keep=False)  # the next try begins afresh
            raise

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return Fingerprint(versions=self.version)

    def value_key(self, is_portable: bool) -> Any:
        return code.identity(self.function) if self.version is None else None


class _GeneratorReader:
    def __init__(self, node: Generator) -> None:
        self._node = node
        self._rows: Iterator[Any] | None = None
        self._peeked: collections.deque[Any] = collections.deque()
        self._count = 0
        self._interrupted: Table | None = None
        self._error: BaseException | None = None

    def _iterator(self) -> Iterator[Any]:
        if self._rows is None:
            self._rows = iter(self._node.function())
        return self._rows

    def peek(self) -> Iterator[Any]:
        """Yields the first rows, and keeps them."""
        yield from tuple(self._peeked)
        try:
            for row in itertools.islice(self._iterator(), 0 if self._error else DEFAULT_WINDOW):
                self._peeked.append(copy.deepcopy(row))
                yield row
        except Exception as error:
            self._error = error
        if self._error is not None and not self._peeked:
            raise self._error

    def pull(self, wanted: int, context: Context) -> Table:
        if self._interrupted is not None:
            table, self._interrupted = self._interrupted, None
            return table
        collator = collate.Collator(self._node.schema, wanted, context.scratch)
        try:
            while self._peeked and len(collator) < wanted:
                collator.add(self._peeked.popleft())
            for row in itertools.islice(
                self._iterator(), 0 if self._error else wanted - len(collator)
            ):
                collator.add(row)
                context.check_open()
        except Exception as error:
            row_number = self._count + len(collator)
            error.add_note(f"jaxfeed: in from_generator, on row {row_number} of from_generator.")
            self._error = error
            self._peeked.clear()
        except BaseException:  # Ctrl-C ends a generator, which must not pass for its real end
            self._error = DataError("The generator was interrupted. Make a new iterator.")
            self._interrupted = Table(collator.columns()) if len(collator) else None
            raise
        if not len(collator) and self._error is not None:
            raise self._error
        self._count += len(collator)
        return Table(collator.columns())
