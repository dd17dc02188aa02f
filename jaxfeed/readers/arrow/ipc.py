"""Arrow IPC files and streams, which are mapped and never decoded.

Their index has a row for each record batch, whose second entry is its number of rows. One that is
compressed is written out plainly, as a stream, since a row cannot be taken from it in place.

A file on a store is read by range. Its index also has each batch's first byte and the byte after
its last, and its notes have the ranges of the schema and the dictionaries, as `preamble`.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import DataError, raise_if_out_of_memory
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import indexed
from jaxfeed.readers.arrow import row_groups
from jaxfeed.readers.arrow.arrow_messages import find_messages
from jaxfeed.readers.arrow.row_groups import Group, RowGroups, UnreadableError
from jaxfeed.readers.damage import is_damage
from jaxfeed.readers.indexed import Part, Scan
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import locate
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import compression, mapping, stores
from jaxfeed.storage.files import File

MAGIC = b"ARROW1"


def open_batches(
    source: Any, is_file: bool, goes_on: Callable[[], Any], first: int = 0
) -> tuple[Any, Iterator[Any]]:
    """Returns the schema and the record batches of an Arrow stream, or of a file from `first` on.

    Args:
        goes_on: At the end of a stream, tells whether another follows, as when `cat` joins files.
    """
    import pyarrow as pa

    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_file:
        reader = pa.ipc.open_file(source, options=options)
        return reader.schema, map(reader.get_batch, range(first, reader.num_record_batches))
    stream = pa.ipc.open_stream(source, options=options)

    def batches() -> Iterator[Any]:
        yield from stream
        while goes_on():
            later = pa.ipc.open_stream(source, options=options)
            if not later.schema.equals(stream.schema):
                raise pa.ArrowInvalid("a stream with other columns follows")
            yield from later

    return stream.schema, batches()


def not_arrow(file: File, error: Exception) -> DataError:
    return DataError(
        f"read_arrow: {file.path!r} is cut short or is not an Arrow file ({error}). Write or copy "
        "it again."
    )


def _open(data: Any) -> tuple[Any, Iterator[Any]]:
    """Returns the schema and the record batches in an array of bytes."""
    import pyarrow as pa

    source, content = pa.BufferReader(pa.py_buffer(data)), re.compile(b"[^\0]")
    return open_batches(
        source, bytes(data[:6]) == MAGIC, lambda: content.search(data.data, source.tell())
    )


def _scan(scan: Scan) -> None:
    import pyarrow as pa

    if scan.file.store is not None or compression.is_compressed(scan.file.read(0, 16)):
        scan.unpack(compression.chunks(scan.file, scan.advance))
    mapped = mapping.Mapped(scan.data)
    try:
        schema, batches = _open(mapped.bytes)
    except (pa.ArrowException, OSError) as error:
        raise_if_out_of_memory(error)
        raise not_arrow(scan.file, error) from None
    within, is_compressed = range(mapped.address, mapped.address + scan.data.size + 1), False
    unpacked, end = 0, mapped.address
    while True:
        try:
            if (batch := next(batches, None)) is None:
                break
            batch.validate(full=True)  # the copies that follow its offsets do not check bounds
        except (pa.ArrowException, OSError) as error:
            raise_if_out_of_memory(error)
            scan.cut = scan.cut or f"the file is cut short or damaged here ({error})"
            break
        buffers = [b for column in batch.columns for b in column.buffers() if b is not None]
        is_compressed |= any(b.size and b.address not in within for b in buffers)
        end = max([end, *(b.address + b.size for b in buffers if b.address in within)])
        scan.add([0, batch.num_rows])
        size = batch.get_total_buffer_size()
        scan.advance(size * (scan.data is scan.file and not is_compressed))
        if unpacked + size > compression.most_bytes(scan.file):
            raise compression.too_large(scan.file)
        unpacked += size * is_compressed
    is_file = bytes(mapped.bytes[:6]) == MAGIC
    if is_file and re.compile(b"ARROW1ARROW1").search(mapped.bytes.data, end - mapped.address):
        raise DataError(
            f"read_arrow: {scan.file.path!r} is several Arrow files end to end, of which only one "
            "could be read. Keep them as separate files."
        )
    if is_compressed:
        with pa.ipc.new_stream(str(scan.folder / "plain"), schema) as writer:
            for batch in itertools.islice(_open(mapped.bytes)[1], scan.count):
                writer.write_batch(batch)
        (scan.folder / "plain").replace(scan.folder / "data")
    if scan.cut:
        scan.notes["damage"][str(scan.count)] = scan.cut
        scan.add([0, 1])


def _scan_remote(scan: Scan) -> None:
    if (messages := find_messages(scan.file)) is None:
        return _scan(scan)
    scan.notes |= {"width": 3, "preamble": messages.preamble}
    scan.add(messages.batches)
    scan.advance(scan.file.size)


def _schema(part: Part) -> Any:
    if "preamble" not in part.entry.notes:
        return _open(mapping.Mapped(part.data).bytes)[0]
    return _open(np.frombuffer(part.file.read(*part.entry.notes["preamble"][0]), np.uint8))[0]


def _fetch(part: Part, number: int, context: Context) -> tuple[Any, int]:
    """Fetches one record batch, with the messages that decoding it needs."""
    import pyarrow as pa

    start, rows, stop = part.table(context)[number].tolist()
    part.file.check_once(context)
    earlier = [span for span in part.entry.notes["preamble"] if span[0] < start]
    pieces = [part.file.read(*span) for span in earlier]
    try:
        data = b"".join([*pieces, part.file.read(start, stop)])
        (batch,) = _open(np.frombuffer(data, np.uint8))[1]
        batch.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        if not is_damage(error):
            raise
        raise UnreadableError(f"its record batch is damaged ({error})") from None
    if batch.num_rows != rows:
        raise UnreadableError(f"its record batch holds {batch.num_rows} rows, not {rows}")
    return batch, max(len(data), batch.get_total_buffer_size())


def _batches(part: Part, context: Context) -> list[Any]:
    """Lists all of a file's record batches, since a stream has no directory. None is copied."""
    good = part.count - len(part.entry.notes["damage"])
    return list(itertools.islice(_open(mapping.shared(part.data, context).bytes)[1], good))


@dataclasses.dataclass(frozen=True, eq=False)
class Arrow(RowGroups):
    """Each record batch is a group, and its rows are copied straight from the mapping."""

    name = "read_arrow"
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, files: list[File], columns: Any, nulls: Any, objects: Sequence[str] = ()) -> Arrow:
        local = iter(indexed.parts([f for f in files if not f.store], cls.name, "arrow", _scan))
        on_stores = [file for file in files if file.store]
        remote = iter(indexed.parts(on_stores, cls.name, "arrow by range", _scan_remote))
        parts = tuple(next(remote if file.store else local) for file in files)
        schemas = thread_map(_schema, parts, stores.CONNECTIONS if on_stores else 1)
        groups = (
            Group(file, number, rows)
            for file, part in enumerate(parts)
            for number, rows in enumerate(part.table(Context())[:, 1].tolist())
            if rows
        )
        described = row_groups.describe(cls.name, files, schemas, columns, nulls, objects)
        return cls(tuple(files), tuple(groups), *described, parts)

    @lazy
    def is_remote(self) -> bool:
        return any("preamble" in part.entry.notes for part in self.parts)

    def load(self, group: Group, context: Context) -> tuple[Any, int]:
        part = self.parts[group.file]
        if why := part.entry.notes["damage"].get(str(group.number)):
            raise UnreadableError(why)
        if "preamble" in part.entry.notes:
            return _fetch(part, group.number, context)
        return context.resource(part, lambda: _batches(part, context))[group.number], 0

    def parse(self, request: ReadRequest) -> list[Column]:
        touched = np.unique(locate(self.starts, request.index)[0])
        for file in touched.tolist():  # the groups that are kept point into these mappings
            if self.parts[file].data.store is None:
                mapping.shared(self.parts[file].data, request.context)
        return super().parse(request)
