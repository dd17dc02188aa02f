"""`read_megatron`: a `.bin` file of tokens, and an `.idx` file with each sequence's place."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import DataError, MissingFileError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers.files import FileSource
from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import first, groups, locate
from jaxfeed.rows.spec import Array, Schema, Spec
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import mapping, paths, records, stores, urls
from jaxfeed.storage.files import File
from jaxfeed.storage.paths import Finder, Paths

# A mark, the version, the code of the dtype, and the numbers of sequences and of documents.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CURE = "The two were not written together, or one was cut short. Copy or make them again."


@dataclasses.dataclass(frozen=True, eq=False)
class _Pair:
    """After its header, the index has each sequence's length and then each one's offset."""

    data: File
    index: File
    count: int
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, data: File, index: File) -> _Pair:
        where, head = f"read_megatron: {index.path!r}", index.read(0, _HEADER.size)
        mark, version, code, count, documents = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
        if (mark, version) != (b"MMIDIDX\0\0", 1) or code not in _DTYPES:
            raise DataError(
                f"{where} is not an index of integer tokens in Megatron-LM's mmap format: it "
                f"starts with {head[:18]!r}. For raw tokens, use read_tokens."
            )
        if index.size < (size := _HEADER.size + 12 * count + 8 * documents):
            raise DataError(f"{where} has {index.size} bytes, but needs {size}. Copy it again.")
        pair, end = cls(data, index, count, np.dtype(_DTYPES[code])), 0
        if count:
            last_length = index.read(at := _HEADER.size + 4 * count - 4, at + 4)
            last_offset = index.read(at := _HEADER.size + 12 * count - 8, at + 8)
            end = struct.unpack("<q", last_offset)[0]
            end += struct.unpack("<i", last_length)[0] * pair.dtype.itemsize
        if end != data.size:
            raise DataError(
                f"{where} says that its last row, {count - 1}, ends at byte {end}, but "
                f"{data.path!r} has {data.size} bytes. {_CURE}"
            )
        return pair

    def _table(self, context: Context) -> tuple[Array, Array]:
        stored: Any
        if self.index.store is None:
            stored = mapping.shared(self.index, context).bytes
        else:
            stop = _HEADER.size + 12 * self.count
            stored = context.resource(self, lambda: self.index.read(0, stop))
        lengths: Array = np.ndarray(self.count, "<i4", stored, _HEADER.size)
        return lengths, np.ndarray(self.count, "<i8", stored, _HEADER.size + lengths.nbytes)

    def spans(self, rows: Array, context: Context) -> Array:
        lengths, offsets = self._table(context)
        starts = offsets[rows]
        stops = starts + lengths[rows].astype(np.int64) * self.dtype.itemsize
        return np.stack([starts, stops], axis=1)[:, None].clip(0, self.data.size)

    def lengths(self, rows: Array, context: Context) -> Array:
        """Returns -1 for a row that does not end where the next one starts."""
        lengths, offsets = self._table(context)
        sizes, starts = lengths[rows].astype(np.int64), offsets[rows]
        stops = np.where(rows + 1 < self.count, offsets[(rows + 1) % self.count], self.data.size)
        is_sound = (starts + sizes * self.dtype.itemsize == stops) & (stops <= self.data.size)
        return np.where(is_sound & (starts >= 0) & (sizes >= 0), sizes, -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Megatron(FileSource):
    """The sequences of several pairs of files, end to end."""

    name, noun = "read_megatron", "sequence"

    pairs: tuple[_Pair, ...]
    schema: Schema

    @classmethod
    def of(cls, finder: Finder, prefixes: Paths, astype: Any) -> Megatron:
        pairs = []
        for entry in paths.entries(prefixes, finder.reader):
            prefix = entry.removesuffix(".bin").removesuffix(".idx")
            if entry == prefix and finder.is_folder(entry):
                found = [file for _, file in finder.list_folder(entry)]
            else:
                found = finder.files([f"{prefix}.idx"]) + finder.files([f"{prefix}.bin"])
            pairs += _paired(found, entry)
        opened = thread_map(lambda pair: _Pair.of(*pair), pairs, stores.CONNECTIONS)
        dtype = np.result_type(*(pair.dtype for pair in opened))
        if astype is not None and not np.can_cast(dtype, astype):
            raise SpecError(f"read_megatron: astype={astype!r} cannot hold every {dtype}.")
        spec = Spec((None,), dtype if astype is None else astype)
        return cls(tuple(opened), Schema.of({"tokens": spec}))

    def contents(self) -> Sequence[tuple[File, int]]:
        return [(pair.data, pair.count) for pair in self.pairs]

    @lazy
    def _records(self) -> records.Records:
        return records.Records(self.pairs)

    def knows_lengths(self, column: int) -> bool:
        return True

    def read(self, request: ReadRequest) -> list[Column]:
        pair_of, rows = locate(self.starts, request.index)
        lengths, by_pair = np.empty_like(rows), list(groups(pair_of))
        for number, places in by_pair:
            lengths[places] = self.pairs[number].lengths(rows[places], request.context)
        if (bad := first(lengths < 0)) is not None:
            where, index = self.describe(request.index[bad]), self.pairs[pair_of[bad]].index
            message = f"read_megatron: {where} does not lie where {index.path!r} says. {_CURE}"
            raise RowError(bad, DataError(message))
        if request.lengths:
            return [lengths]
        dtype, parts = self.schema.fields[0].spec.storage, list[Column]()
        if len(kinds := {self.pairs[number].dtype for number, _ in by_pair}) == 1:
            by_pair = [(by_pair[0][0], np.arange(len(rows)))]
        for number, places in by_pair:
            fetched = self._records.fetch(request.index[places], request.context, request.locality)
            stored = fetched.joined(request.allocate).values
            tokens = stored.view(self.pairs[number].dtype).astype(dtype, copy=False)
            parts.append(ragged.unchecked(tokens, ragged.offsets_of(lengths[places])))
        if len(kinds) == 1:
            return parts
        return [columns.scatter(parts, [places for _, places in by_pair], request.allocate)]


def _paired(found: list[File], entry: str) -> list[tuple[File, File]]:
    data, indexes = (
        {file.path.removesuffix(suffix): file for file in found if file.path.endswith(suffix)}
        for suffix in (".bin", ".idx")
    )
    if (single := data.keys() ^ indexes.keys()) or not data:
        raise MissingFileError(
            f"read_megatron: {min(single, default=urls.redacted(entry))!r} needs both a .bin and "
            "an .idx file. Copy what is missing; for a .bin alone, use read_tokens."
        )
    return [(file, indexes[prefix]) for prefix, file in data.items()]
