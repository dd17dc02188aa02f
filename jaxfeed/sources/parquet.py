"""Parquet files, through pyarrow."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import numpy as np

from jaxfeed.context import Context
from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.rows.indices import locate
from jaxfeed.sources import row_groups
from jaxfeed.sources.row_groups import Group, RowGroups, UnreadableError
from jaxfeed.storage import limits, parallel, records, stores
from jaxfeed.storage.files import File, RangeReader

_FOOTER_BYTES = 1 << 16


def _is_damage(error: Exception) -> bool:
    """pyarrow reports bad bytes as `OSError` too, but with no error number."""
    import pyarrow as pa

    is_own = isinstance(error, pa.ArrowException | UnicodeError) and not isinstance(
        error, MemoryError
    )
    return is_own or (type(error) is OSError and error.errno is None)


def _footer(file: File) -> tuple[Any, Any]:
    """Returns the file's metadata and its Arrow schema."""
    from pyarrow import parquet

    start = max(file.size - _FOOTER_BYTES, 0)
    source = RangeReader(file, [(start, file.read(start, file.size))])
    try:
        with parquet.ParquetFile(source, pre_buffer=False) as opened:
            return opened.metadata, opened.schema_arrow
    except Exception as error:
        if not _is_damage(error):
            raise
        raise DataError(
            f"read_parquet: {file.path!r} is cut short or is not a Parquet file ({error}). Write "
            "or copy it again."
        ) from None


@dataclasses.dataclass(frozen=True, eq=False)
class Parquet(RowGroups):
    """Loads only the columns that are read. From a store, it fetches only their ranges."""

    name = "read_parquet"
    footers: tuple[Any, ...]

    @classmethod
    def of(cls, files: list[File], columns: Any, nulls: Any) -> Parquet:
        footers, schemas = zip(
            *parallel.thread_map(_footer, files, stores.CONNECTIONS), strict=True
        )
        groups = (
            Group(file, number, footer.row_group(number).num_rows)
            for file, footer in enumerate(footers)
            for number in range(footer.num_row_groups)
        )
        described = row_groups.describe(cls.name, files, schemas, columns, nulls)
        return cls(tuple(files), tuple(g for g in groups if g.rows > 0), *described, footers)

    @lazy
    def is_remote(self) -> bool:
        return any(file.store for file in self.sources)

    @lazy
    def _names(self) -> list[str]:
        return sorted({leaf.keys[0] for leaf in self.leaves})

    def _column_chunks(self, group: Group) -> list[Any]:
        described = self.footers[group.file].row_group(group.number)
        prefixes = tuple(f"{name}." for name in self._names)
        chunks = map(described.column, range(described.num_columns))
        return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]

    def load(self, group: Group, context: Context) -> tuple[Any, int]:
        from pyarrow import OSFile, parquet

        file, chunks = self.sources[group.file], self._column_chunks(group)
        if (
            size := sum(chunk.total_uncompressed_size for chunk in chunks)
        ) > limits.ROW_GROUP_BYTES:
            raise DataError(
                f"read_parquet: row group {group.number} of {file.path!r} unpacks to {size} bytes, "
                f"over the limit of {limits.ROW_GROUP_BYTES}. Write it with smaller row groups."
            )
        source: Any
        if file.store is None:
            file.check_unchanged()
            source = OSFile(os.fsencode(file.path))  # any name
        else:
            file.check_once(context)
            spans = np.array([(_start(c), _start(c) + c.total_compressed_size) for c in chunks])
            ranges, _ = records.coalesce(spans)
            held = parallel.thread_map(
                lambda span: (span[0], file.read(*span)), ranges, stores.CONNECTIONS
            )
            source = RangeReader(file, held)
        options = {"metadata": self.footers[group.file], "page_checksum_verification": True}
        try:
            with parquet.ParquetFile(source, pre_buffer=False, **options) as opened:
                table = opened.read_row_group(group.number, self._names, use_threads=False)
            table.validate(full=True)
        except Exception as error:
            if not _is_damage(error):
                raise
            raise UnreadableError(f"its row group is damaged ({str(error).strip()})") from None
        if len(table) != group.rows:
            raise UnreadableError(f"its row group holds {len(table)} rows, not {group.rows}")
        return table, table.get_total_buffer_size()

    def position(self, file: int, row: int) -> str:
        (number,), _ = locate(self._group_starts, self.starts[file : file + 1] + row)
        group = self.groups[number]
        return f"row group {group.number}, offset {min(map(_start, self._column_chunks(group)))}"


def _start(chunk: Any) -> int:
    return int(min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset))
