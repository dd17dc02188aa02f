"""ArrayRecord files, through their own library.

It opens only local files. So the chunks that are wanted of a remote file are fetched into a file in
memory, at their own offsets, and the rest of that file stays a hole.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from jaxfeed import extras
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import framing, nested
from jaxfeed.readers.examples import examples, riegeli
from jaxfeed.readers.examples.examples import Parser, Parses
from jaxfeed.readers.examples.riegeli import Directory
from jaxfeed.readers.examples.tfrecord import TFRecordDecoder
from jaxfeed.readers.files import FileSource
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.streamed import Run, Scanner, sample_files
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import groups, locate
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import stores
from jaxfeed.storage.chunks import Chunk, ChunkCache
from jaxfeed.storage.files import File
from jaxfeed.storage.ranges import download
from jaxfeed.storage.read_ahead import ScannedFile
from jaxfeed.storage.writing import anonymous_file

_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_MOST_OPEN = 128
_STREAMED_BYTES = 1 << 22  # of a file, that are read at a time


def _open(path: str, file: File) -> Any:
    """Opens the local `path`, which stands for `file`."""
    module = extras.load(
        "array_record.python.array_record_module", "array-record", "read_array_record"
    )
    try:
        reader = module.ArrayRecordReader(path, _RANDOM_ACCESS, file_reader_buffer_size=1 << 15)
        if reader.ok():
            return reader
        reader.close()  # raises the cause
        cause = "it cannot be opened"
    except RuntimeError as error:
        cause = str(error)
    raise riegeli.not_array_record(file, cause)


def _directory(file: File, context: Context) -> Directory:
    def load(key: Any) -> Chunk:
        found = riegeli.read_directory(ScannedFile.of(file, context, in_order=False))
        return Chunk(found, 2 * found.offsets.nbytes + sum(len(d) for _, d in found.tail), 1)

    ((_, directory),) = ChunkCache.of(context).each({(Directory, file.path, file.stamp): 0}, load)
    return cast(Directory, directory)


@contextlib.contextmanager
def _opened(file: File, rows: Array, context: Context) -> Iterator[Any]:
    """Yields a reader that can read these rows of a file."""
    if file.store is None:
        with context.resource(_Readers, _Readers).lent(file) as reader:
            yield reader
        return
    directory, checked = _directory(file, context), ScannedFile.of(file, context, in_order=False)
    chunks = np.unique(locate(directory.first_rows, rows)[0])
    fetched = download(checked, directory.offsets[chunks[:, None] + [0, 1]], context)
    with anonymous_file() as sparse:
        sparse.truncate(file.size)
        for start, data in (*fetched, *directory.tail):
            sparse.seek(start)
            sparse.write(data)
        sparse.flush()
        yield _open(f"/dev/fd/{sparse.fileno()}", file)


def count_records(file: File, context: Context) -> int:
    with _opened(file, np.empty(0, np.int64), context) as reader:
        return int(reader.num_records())


def read_records(file: File, rows: Array, context: Context) -> list[bytes]:
    """Raises `BadRecordError` for a row whose chunk is damaged."""
    try:
        with _opened(file, rows, context) as reader:
            return cast(list[bytes], reader.read(rows.tolist()))
    except RuntimeError as error:
        if len(rows) == 1:
            raise BadRecordError(0, f"its chunk is damaged ({error})") from None
    middle = len(rows) // 2
    found = read_records(file, rows[:middle], context)
    try:
        return found + read_records(file, rows[middle:], context)
    except BadRecordError as bad:
        raise BadRecordError(middle + bad.row, bad.why) from None


def _parsed(parser: Parses | None, found: Array, request: ReadRequest) -> list[Column]:
    return [found] if parser is None else parser.parse(*examples.joined(found), request)


def _first_records(file: File, count: int) -> Iterator[bytes]:
    """Yields one record before it reads more, since that one is nearly always enough."""
    rows = np.arange(min(count, framing.SAMPLE_ROWS))
    with contextlib.suppress(BadRecordError):  # damage is reported when its row is due
        for part in filter(len, (rows[:1], rows[1:])):
            yield from read_records(file, part, Context())


class _Readers:
    """Lends readers to one thread at a time. Each holds a descriptor, so few are kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: collections.deque[tuple[File, Any]] = collections.deque(maxlen=_MOST_OPEN)

    @contextlib.contextmanager
    def lent(self, file: File) -> Iterator[Any]:
        with self._lock:
            if pair := next((pair for pair in self._idle if pair[0] is file), None):
                self._idle.remove(pair)
        try:
            pair = pair or (file, _open(file.path, file))
            yield pair[1]  # one that has failed stays failed, and is let go
        finally:
            file.check_unchanged()
        with self._lock:
            self._idle.append(pair)


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayRecords(FileSource):
    """`counted` has each file with its number of records."""

    name = "read_array_record"

    counted: tuple[tuple[File, int], ...]
    parser: Parser | None

    @classmethod
    def of(cls, files: list[File], parser: Parser | None) -> ArrayRecords:
        counts = thread_map(lambda f: count_records(f, Context()), files, stores.CONNECTIONS)
        counted = tuple(zip(files, counts, strict=True))
        if parser is not None:
            chosen = framing.sampled([pair for pair in counted if pair[1]])
            parser.refuse_absent(itertools.starmap(_first_records, chosen))
        return cls(counted, parser)

    def contents(self) -> tuple[tuple[File, int], ...]:
        return self.counted

    @lazy
    def schema(self) -> Schema:
        return TFRecordDecoder(self.parser).schema

    def options(self) -> Any:
        return self.parser and self.parser.options()

    def parse(self, request: ReadRequest) -> list[Column]:
        file_of, rows = locate(self.starts, request.index)
        found = np.empty(len(rows), object)

        def read(group: tuple[int, Array]) -> None:
            number, where = group
            try:
                values = read_records(self.files[number], rows[where], request.context)
            except BadRecordError as bad:
                raise BadRecordError(where[bad.row], bad.why) from None
            found[where] = nested.objects(values, len(where))

        threads = stores.CONNECTIONS if self.files[file_of[0]].store else 1
        thread_map(read, list(groups(file_of)), threads)
        return _parsed(self.parser, found, request)


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayRecordScanner(TFRecordDecoder, Scanner):
    """A scan resumes by seeking to a record's number."""

    @classmethod
    def of(cls, files: list[File], parser: Parser | None) -> ArrayRecordScanner:
        def look(file: File) -> tuple[File, int]:
            return file, count_records(file, Context())

        counted = sample_files(ArrayRecords.name, files, look, lambda pair: pair[1])
        if parser is not None:
            parser.refuse_absent(itertools.starmap(_first_records, counted))
        return cls(parser)

    def runs(self, file: File, start: int | None, context: Context) -> Iterator[Run]:
        # The directory and the reader are let go with the scan, since no file is read twice.
        own = Context(cache_bytes=context.cache_bytes)
        count = count_records(file, own)
        step = max(_STREAMED_BYTES * count // file.size, 1)

        def decode(request: ReadRequest) -> list[Column]:
            found = nested.objects(read_records(file, request.index, own), len(request))
            return _parsed(self.parser, found, request)

        where = functools.partial("record {1} of {0!r}".format, file.path)
        for first_row in range(start or 0, count, step):
            rows = range(first_row, min(first_row + step, count))
            yield Run(rows, decode, where, rows.stop)
