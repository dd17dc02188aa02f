"""ArrayRecord files, through their own library."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxfeed import extras
from jaxfeed.contracts.column_source import ReadRequest
from jaxfeed.errors import DataError
from jaxfeed.formats import framing, nested
from jaxfeed.formats.examples import Parser
from jaxfeed.formats.framing import BadRecordError
from jaxfeed.lazy import lazy
from jaxfeed.rows import ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import groups, locate
from jaxfeed.rows.spec import Schema, Spec
from jaxfeed.sources import indexed
from jaxfeed.sources.files import FileSource
from jaxfeed.storage import parallel
from jaxfeed.storage.files import File

_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_MOST_OPEN = 128


def _open(file: File, named: File) -> Any:
    module = extras.load(
        "array_record.python.array_record_module", "array-record", "read_array_record"
    )
    file.check_unchanged()
    try:
        reader = module.ArrayRecordReader(
            file.path, _RANDOM_ACCESS, file_reader_buffer_size=1 << 15
        )
        if reader.ok():
            return reader
        reader.close()  # raises the cause
        cause = "it cannot be opened"
    except RuntimeError as error:
        cause = str(error)
    raise DataError(
        f"read_array_record: {named.path!r} is cut short or is not an ArrayRecord file ({cause}). "
        "Write or copy it again."
    )


def _first_records(reader: Any, count: int) -> Iterator[bytes]:
    with contextlib.suppress(RuntimeError):  # damage is reported when its row is due
        for row in range(min(count, framing.SAMPLE_ROWS)):
            yield from reader.read([row])


class _Readers:
    """Lends readers to one thread at a time. Each holds a descriptor, so few are kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: collections.deque[tuple[File, Any]] = collections.deque(maxlen=_MOST_OPEN)

    @contextlib.contextmanager
    def lent(self, file: File, named: File) -> Iterator[Any]:
        with self._lock:
            if pair := next((pair for pair in self._idle if pair[0] is file), None):
                self._idle.remove(pair)
        pair = pair or (file, _open(file, named))
        yield pair[1]  # one that has failed stays failed, and is let go
        with self._lock:
            self._idle.append(pair)


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayRecords(FileSource):
    """`counted` has each file with its number of records, and `local` the copy that is read."""

    name = "read_array_record"
    counted: tuple[tuple[File, int], ...]
    local: tuple[File, ...]
    parser: Parser | None

    @classmethod
    def of(cls, files: list[File], parser: Parser | None) -> ArrayRecords:
        local = indexed.downloaded(files, cls.name)
        pairs = list(zip(local, files, strict=True))
        counts = parallel.thread_map(lambda pair: _open(*pair).num_records(), pairs, 8)
        if parser is not None:
            chosen = framing.sampled([(p, n) for p, n in zip(pairs, counts, strict=True) if n])
            parser.warn_of_absent(_first_records(_open(*pair), count) for pair, count in chosen)
        return cls(tuple(zip(files, counts, strict=True)), tuple(local), parser)

    def contents(self) -> tuple[tuple[File, int], ...]:
        return self.counted

    @lazy
    def schema(self) -> Schema:
        return self.parser.schema if self.parser else Schema.of(Spec((), bytes))

    def options(self) -> Any:
        return self.parser and self.parser.options()

    def parse(self, request: ReadRequest) -> list[Column]:
        file_of, rows = locate(self.starts, request.index)
        found = np.empty(len(rows), object)
        for number, where in groups(file_of):
            wanted = rows[where].tolist()
            try:
                found[where] = nested.objects(self._read(number, wanted, request), len(wanted))
            except RuntimeError:
                for place, row in zip(where.tolist(), wanted, strict=True):
                    try:
                        (found[place],) = self._read(number, [row], request)
                    except RuntimeError as error:
                        raise BadRecordError(place, f"its chunk is damaged ({error})") from None
        if self.parser is None:
            return [found]
        edges = ragged.offsets_of(list(map(len, found)))
        data = np.frombuffer(bytearray().join(found), np.uint8)
        return self.parser.parse(data, np.column_stack([edges[:-1], edges[1:]]), request)

    def _read(self, number: int, rows: list[int], request: ReadRequest) -> list[bytes]:
        readers = request.context.resource(_Readers, _Readers)
        with readers.lent(self.local[number], self.files[number]) as reader:
            try:
                found: list[bytes] = reader.read(rows)
            finally:
                self.local[number].check_unchanged()
        return found
