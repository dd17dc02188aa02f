"""Reads Parquet and Arrow files in order, one row group or record batch at a time."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.plan.contracts.shard_source import ShardBlock
from jaxfeed.readers import nested, streamed
from jaxfeed.readers.arrow import row_groups
from jaxfeed.readers.arrow.parquet import Parquet, read_footer
from jaxfeed.readers.arrow.row_groups import Group, UnreadableError
from jaxfeed.readers.damage import is_damage
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.nested import Leaf, NestedColumn
from jaxfeed.readers.streamed import AT_END, StreamedFiles
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.runtime.context import Context
from jaxfeed.storage import paths, plain_bytes
from jaxfeed.storage.files import File, RangeReader
from jaxfeed.storage.plain_bytes import PlainFile
from jaxfeed.storage.read_ahead import CheckedFile, StreamedFile

_BLOCK_BYTES = 1 << 20
_ARROW_FILE = b"ARROW1"


class _Loaded(NamedTuple):
    """A group's Arrow table or, if it cannot be read, its number of rows and the reason."""

    table: Any
    rows: int
    nbytes: int = 0
    damage: str = ""


Groups: TypeAlias = Iterator[tuple[tuple[Leaf, ...], _Loaded]]


@dataclasses.dataclass(frozen=True, eq=False)
class _StreamedGroups(StreamedFiles):
    """A scan resumes at `[group, row]`. A subclass loads the groups of one file.

    Attributes:
        chosen: The `columns=` argument.
        sampled: Some of the files, with the Arrow schemas that `schema` was made from.
        as_written: The columns that are given as Python lists and dicts.
    """

    chosen: Any
    nulls: Any
    sampled: tuple[tuple[File, Any], ...]
    as_written: tuple[str, ...] = ()

    @classmethod
    def of(cls, files: Sequence[File], chosen: Any, nulls: Any) -> Self:
        def look(file: File) -> tuple[File, Any]:
            return file, cls.arrow_schema(file)

        sampled = streamed.sample_files(cls.name, files, look, bool)
        return cls(files, chosen, nulls, tuple(sampled))

    def __post_init__(self) -> None:
        vars(self).update(schema=self._described(self.sampled)[0])

    @lazy
    def leaves(self) -> tuple[Leaf, ...]:
        return self._described(self.sampled)[1]

    @classmethod
    def arrow_schema(cls, file: File) -> Any:
        raise NotImplementedError

    def groups(self, file: File, first: int, context: Context) -> Groups:
        """Yields a file's groups from number `first` on, each with the file's `leaves_of`."""
        raise NotImplementedError

    def options(self) -> Any:
        return [repr(leaf.fill) for leaf in self.leaves]

    def _described(self, schemas: Sequence[tuple[File, Any]]) -> tuple[Schema, tuple[Leaf, ...]]:
        files, types = zip(*schemas, strict=True)
        _, leaves = row_groups.describe(self.name, files, types, self.chosen, self.nulls)
        return nested.as_written(leaves, self.as_written)

    def leaves_of(self, file: File, arrow_schema: Any) -> tuple[Leaf, ...]:
        """Returns how to read a file's columns as `schema`, or raises if they do not fit it."""
        if any(arrow_schema.equals(known) for _, known in self.sampled):
            return self.leaves
        schema, leaves = self._described([*self.sampled, (file, arrow_schema)])
        if schema != self.schema:
            raise DataError(
                f"{self.name}: {file.path!r} needs the spec {schema.spec_tree()}, but the files "
                f"that were sampled have {self.schema.spec_tree()}. Leave that column out of "
                "columns=, or list this file first."
            )
        return leaves

    def scan(self, shard: int, start: Any, context: Context) -> Iterator[ShardBlock]:
        if start == AT_END:
            return
        file, (number, first_row) = self.files[shard], start or (0, 0)
        paths.refuse_pointer(self.name, file)
        try:
            for leaves, group in self.groups(file, number, context):
                step = max(_BLOCK_BYTES * group.rows // max(group.nbytes, 1), 1)
                decode = functools.partial(_decode, leaves, group)
                where = functools.partial("row {2} of group {0} of {1!r}".format, number, file.path)
                for row in range(first_row, group.rows, step):
                    rows = range(row, min(row + step, group.rows))
                    resume_at = [number, rows.stop] if rows.stop < group.rows else [number + 1, 0]
                    yield self.block(decode, rows, where, context, resume_at)
                number, first_row = number + 1, 0
        except UnreadableError as error:
            yield self.damaged(f"group {number} of {file.path!r}", str(error), context, AT_END)


def _decode(leaves: Sequence[Leaf], group: _Loaded, request: ReadRequest) -> list[Column]:
    from jaxfeed.readers.arrow import arrow_values

    if group.damage:
        raise BadRecordError(0, group.damage, range(group.rows))
    table, filled = group.table.slice(int(request.index[0]), len(request)), list[Array]()
    arrays = {name: arrow_values.whole(table[name]) for name in {f.keys[0] for f in leaves}}
    rows, found = np.arange(len(request)), []
    for leaf in leaves:
        taken = arrow_values.take(arrays[leaf.keys[0]], rows)
        found.append(columns.take(arrow_values.column(taken, NestedColumn(leaf, [], filled)), rows))
    nested.count_filled(request, filled)
    return found


class StreamedParquet(_StreamedGroups):
    """Fetches the footer, and then only the columns that are read. Resuming seeks to a group."""

    name = "read_parquet"

    @classmethod
    def arrow_schema(cls, file: File) -> Any:
        return read_footer(file)[1]

    def groups(self, file: File, first: int, context: Context) -> Groups:
        file = CheckedFile.of(file, context)
        footer, arrow_schema = read_footer(file)
        leaves = self.leaves_of(file, arrow_schema)
        source = Parquet((file,), (), self.schema, leaves, (footer,))
        for number in range(first, footer.num_row_groups):
            group = Group(0, number, footer.row_group(number).num_rows)
            try:
                table, nbytes = source.load(group, context) if group.rows else (None, 0)
                loaded = _Loaded(table, group.rows, nbytes)
            except UnreadableError as error:
                loaded = _Loaded(None, group.rows, damage=str(error))
            yield leaves, loaded


class StreamedArrow(_StreamedGroups):
    """Resuming seeks to a batch of an Arrow file, and reads an Arrow stream from its start."""

    name = "read_arrow"

    @classmethod
    def arrow_schema(cls, file: File) -> Any:
        return _open_arrow(StreamedFile.of(file, Context()), 0)[0]

    def groups(self, file: File, first: int, context: Context) -> Groups:
        import pyarrow as pa

        arrow_schema, batches = _open_arrow(StreamedFile.of(file, context), first)
        leaves = self.leaves_of(file, arrow_schema)
        try:
            for batch in batches:
                batch.validate(full=True)  # the copies that follow its offsets do not check bounds
                yield leaves, _Loaded(batch, batch.num_rows, batch.get_total_buffer_size())
        except (pa.ArrowException, OSError) as error:
            if not is_damage(error):
                raise
            raise UnreadableError(f"the file is cut short or damaged here ({error})") from None


def _open_arrow(file: File, first: int) -> tuple[Any, Iterator[Any]]:
    """Returns the schema, and the record batches from number `first` on."""
    import pyarrow as pa

    options = pa.ipc.IpcReadOptions(use_threads=False)
    try:
        if file.read(0, len(_ARROW_FILE)) == _ARROW_FILE:
            reader = pa.ipc.open_file(RangeReader(file), options=options)
            return reader.schema, map(reader.get_batch, range(first, reader.num_record_batches))
        data = plain_bytes.unpacked(file)
        is_file = data.read(0, len(_ARROW_FILE)) == _ARROW_FILE  # a stream, between two wrappers
        source = PlainFile(data, 8 * is_file)
        stream = pa.ipc.open_stream(source, options=options)
    except (pa.ArrowException, OSError) as error:
        if not is_damage(error):
            raise
        raise DataError(
            f"read_arrow: {file.path!r} is cut short or is not an Arrow file ({error}). Write or "
            "copy it again."
        ) from None

    def batches(schema: Any, stream: Any) -> Iterator[Any]:
        """Goes on into the streams that follow, as when files are joined by `cat`."""
        while True:
            for batch in stream:
                yield batch
                data.release(source.tell())
            rest = data.read(source.tell(), source.tell() + _BLOCK_BYTES)
            if data.cut:
                raise UnreadableError(data.cut)
            if is_file or not rest.strip(b"\0"):
                return
            if not (stream := pa.ipc.open_stream(source, options=options)).schema.equals(schema):
                raise UnreadableError("a stream with other columns follows")

    return stream.schema, itertools.islice(batches(stream.schema, stream), first, None)
