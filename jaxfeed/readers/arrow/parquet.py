"""Parquet files, through pyarrow."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.readers.arrow import row_groups
from jaxfeed.readers.arrow.partitions import NO_PARTITIONS, Partitions
from jaxfeed.readers.arrow.row_groups import Group, RowGroups, UnreadableError
from jaxfeed.readers.damage import is_damage
from jaxfeed.readers.nested import NestedColumn
from jaxfeed.rows import columns
from jaxfeed.rows.indices import locate
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import limits, stores
from jaxfeed.storage.files import File, RangeReader
from jaxfeed.storage.ranges import download

_FOOTER_BYTES = 1 << 16
_SIGNATURE_BYTES = 28  # they follow the footer of a file that has encrypted columns
_EXPANDED_BYTES = 1 << 28  # a dictionary that might expand to more is kept as a dictionary
_NANOSECOND_RANGE = 2**63 // 10**6  # in milliseconds: the years 1678 to 2261


def read_footer(file: File) -> tuple[Any, Any]:
    """Returns the file's metadata and its Arrow schema."""
    from pyarrow import parquet

    start = max(file.size - _FOOTER_BYTES, 0)
    source = RangeReader(file, [(start, tail := file.read(start, file.size))])
    encrypted = DataError(
        f"read_parquet: {file.path!r} is encrypted. Decrypt it with pyarrow, and write it plainly."
    )
    if tail.endswith(b"PARE"):
        raise encrypted
    try:
        with parquet.ParquetFile(source, pre_buffer=False) as opened:
            # Asking pyarrow about an encrypted column would abort the process.
            stored_size = int.from_bytes(tail[-8:-4], "little")
            if stored_size - opened.metadata.serialized_size == _SIGNATURE_BYTES:
                raise encrypted
            return opened.metadata, opened.schema_arrow
    except Exception as error:
        if not is_damage(error):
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
    partitions: Partitions = NO_PARTITIONS

    @classmethod
    def of(
        cls,
        files: list[File],
        columns: Any,
        nulls: Any,
        objects: Sequence[str] = (),
        partitions: Partitions = NO_PARTITIONS,
    ) -> Parquet:
        footers, schemas = zip(*thread_map(read_footer, files, stores.CONNECTIONS), strict=True)
        groups = (
            Group(file, number, footer.row_group(number).num_rows)
            for file, footer in enumerate(footers)
            for number in range(footer.num_row_groups)
        )
        described = row_groups.describe(
            cls.name, files, list(map(partitions.added_to, schemas)), columns, nulls, objects
        )
        return cls(
            tuple(files), tuple(g for g in groups if g.rows > 0), *described, footers, partitions
        )

    @lazy
    def _names(self) -> list[str]:
        return sorted({leaf.keys[0] for leaf in self.leaves})

    def _column_chunks(self, group: Group) -> list[Any]:
        described = self.footers[group.file].row_group(group.number)
        names, chunks = set(self._names), map(described.column, range(described.num_columns))
        starts = functools.partial(itertools.accumulate, func="{}.{}".format)
        return [c for c in chunks if names.intersection(starts(c.path_in_schema.split(".")))]

    def load(self, group: Group, context: Context) -> tuple[Any, int]:
        from pyarrow import OSFile, parquet

        file, chunks = self.sources[group.file], self._column_chunks(group)
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        if size > limits.ROW_GROUP_BYTES:
            raise DataError(
                f"read_parquet: row group {group.number} of {file.path!r} unpacks to {size} bytes, "
                f"over the limit of {limits.ROW_GROUP_BYTES}. Write it with smaller row groups."
            )
        source: Any
        if file.store is None:
            file.check_unchanged()
            source = OSFile(os.fsencode(file.path))  # any name
        else:
            spans = np.array([(_start(c), _start(c) + c.total_compressed_size) for c in chunks])
            source = RangeReader(file, download(file, spans, context) if chunks else ())
        options = {"metadata": self.footers[group.file], "page_checksum_verification": True}
        options["read_dictionary"] = [c.path_in_schema for c in chunks if _may_balloon(c)] or None
        try:
            with parquet.ParquetFile(source, pre_buffer=False, **options) as opened:
                table = opened.read_row_group(group.number, self._names, use_threads=False)
            table.validate(full=True)
            if int96 := [c.path_in_schema for c in chunks if c.physical_type == "INT96"]:
                coarse = parquet.ParquetFile(source, coerce_int96_timestamp_unit="ms", **options)
                _check_years(file, coarse.read_row_group(group.number, int96, use_threads=False))
        except MemoryError:
            raise DataError(
                f"read_parquet: row group {group.number} of {file.path!r} does not fit in memory. "
                "Read fewer columns, or write it with smaller row groups."
            ) from None
        except Exception as error:
            if not is_damage(error):
                raise
            raise UnreadableError(f"its row group is damaged ({str(error).strip()})") from None
        table = self.partitions.filled(table, file, self._names, group.rows)
        if len(table) != group.rows:
            raise UnreadableError(f"its row group holds {len(table)} rows, not {group.rows}")
        return table, table.get_total_buffer_size()

    def position(self, file: int, row: int) -> str:
        (number,), _ = locate(self._group_starts, self.starts[file : file + 1] + row)
        group = self.groups[number]
        offset = min(map(_start, self._column_chunks(group)), default=0)
        return f"row group {group.number}, offset {offset}"


def _start(chunk: Any) -> int:
    return int(min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset))


def _may_balloon(chunk: Any) -> bool:
    """Whether a column is only references to a dictionary of text, and may be huge in full."""
    if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
        return False
    references = chunk.total_compressed_size - (chunk.data_page_offset - _start(chunk))
    most = chunk.num_values * chunk.total_uncompressed_size
    return bool(references < 4 * chunk.num_values + 4096 and most > _EXPANDED_BYTES)


def _check_years(file: File, table: Any) -> None:
    """pyarrow reads INT96 timestamps as nanoseconds, which wrap around without an error."""
    from jaxfeed.readers.arrow import arrow_values

    for name, array in zip(table.column_names, table.columns, strict=True):
        for leaf in arrow_values.leaves(array.type, (name,)):
            lists = NestedColumn(dataclasses.replace(leaf, fill=leaf.spec.zero))
            for times in columns.buffers([arrow_values.column(arrow_values.whole(array), lists)]):
                if (wrapped := times[np.abs(times.view(np.int64)) > _NANOSECOND_RANGE]).size:
                    raise DataError(
                        f"read_parquet: {leaf} in {file.path!r} holds {wrapped[0]}, outside the "
                        "years 1678 to 2261 that an INT96 column is read within. Leave it out of "
                        "columns=, or write it as timestamp[us]."
                    )
