"""The one way to fetch ranges of files: from their mappings, or from a store in few requests."""

import ctypes
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxfeed.rows import ragged
from jaxfeed.rows.columns import FEWEST_RUNS_TO_COMPILE, Allocate
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import stores
from jaxfeed.storage.files import File
from jaxfeed.storage.mapping import MappedFiles

_GAP = 1 << 16  # reading this much more costs less than another request
_LONGEST_READ = 1 << 24
Span: TypeAlias = tuple[int, int, int]  # a file's number, a start and a stop


@dataclasses.dataclass(frozen=True)
class Fetched:
    """Pieces of records, in memory that `owners` keeps alive. One that is absent is -1 long."""

    addresses: Array
    sizes: Array
    owners: list[Any]

    def in_one_array(self) -> tuple[Array, Array]:
        """Returns bytes that span the records' first pieces, and each one's start and stop in them.

        Nothing is copied. The array keeps the records alive, and may be read only within them.
        """
        edges = np.empty((len(self.sizes), 2), np.int64)
        np.subtract(self.addresses[:, 0], low := int(self.addresses[:, 0].min()), out=edges[:, 0])
        np.add(edges[:, 0], self.sizes[:, 0], out=edges[:, 1])
        described = {"data": (low, True), "shape": (int(edges.max()),), "typestr": "|u1"}
        return np.asarray(types.SimpleNamespace(__array_interface__=described, owner=self)), edges

    def select(self, rows: Array) -> "Fetched":
        return Fetched(self.addresses[rows], self.sizes[rows], self.owners)

    def strings(self, piece: int = 0) -> list[bytes]:
        sizes = np.maximum(self.sizes[:, piece], 0)
        return list(map(ctypes.string_at, self.addresses[:, piece].tolist(), sizes.tolist()))

    def views(self) -> Iterator[Any]:
        """Yields each record's first piece as a buffer, which is valid while this object lives."""
        for address, size in zip(
            self.addresses[:, 0].tolist(), self.sizes[:, 0].tolist(), strict=True
        ):
            yield (ctypes.c_char * size).from_address(address)

    def joined(self, allocate: Allocate) -> Ragged:
        """Returns a copy of each record's first piece, end to end."""
        addresses, sizes = self.addresses[:, 0].copy(), self.sizes[:, 0].copy()
        offsets = ragged.offsets_of(sizes)
        out = allocate((int(offsets[-1]),), np.dtype(np.uint8))
        if len(sizes) >= FEWEST_RUNS_TO_COMPILE:
            from jaxfeed.rows import kernels

            kernels.copy_runs(0, addresses, out.ctypes.data, offsets[:-1], sizes, 1)
        else:
            places = (offsets[:-1] + out.ctypes.data).tolist()
            for place, address, size in zip(
                places, addresses.tolist(), sizes.tolist(), strict=True
            ):
                ctypes.memmove(place, address, size)
        return ragged.unchecked(out, offsets)


class Ranges:
    """Fetches ranges of some files, local or remote. It belongs to one run."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files, self._mapped = files, MappedFiles(files)
        self._is_remote = np.array([file.store is not None for file in files])
        self.has_remote = bool(self._is_remote.any())

    @classmethod
    def of(cls, files: Sequence[File], context: Context) -> "Ranges":
        """Returns the run's own. It goes by the identity of `files`, which it keeps alive."""
        return context.resource(("ranges", id(files)), lambda: cls(files))

    def fetch(self, file_of: Array, starts: Array, stops: Array, context: Context) -> Fetched:
        """`starts` and `stops` have a row for each entry of `file_of`. An absent piece is -1."""
        if not self.has_remote:
            addresses, owners = self._mapped.find(file_of, starts, stops, context)
        else:
            remote, addresses = self._is_remote[file_of], starts.copy()
            local = file_of[~remote], starts[~remote], stops[~remote]
            addresses[~remote], owners = self._mapped.find(*local, context)
            if remote.any():
                read_all = functools.partial(_read, self._files, context)
                bases, held = coalesced(file_of[remote], starts[remote], stops[remote], read_all)
                addresses[remote] += bases
                owners.append(held)
        return Fetched(addresses, np.where(stops < 0, -1, stops - starts), owners)

    def copy(self, file_of: Array, offsets: Array, size: Any, context: Context) -> Array:
        """Returns a copy of `size` bytes from each offset, end to end."""
        starts = offsets[:, None]
        found = self.fetch(file_of, starts, (offsets + size)[:, None], context)
        return found.joined(np.empty).values


def coalesced(
    file_of: Array,
    starts: Array,
    stops: Array,
    read_all: Callable[[list[Span]], list[bytes]],
) -> tuple[Array, list[tuple[int, bytes]]]:
    """Has `read_all` read few `(file, start, stop)` that cover the ranges.

    Returns, for each range, the address at which its file would start in memory; and the
    `(start, bytes)` that were read, which keep those addresses valid.
    """
    wanted, range_of = list[Span](), np.zeros(starts.size, np.int64)
    files, firsts, lasts = file_of.repeat(starts[:1].size), starts.ravel(), stops.ravel()
    order = np.lexsort((firsts, files))
    order = order[lasts[order] >= 0]
    for place, *span in np.column_stack(
        [order, files[order], firsts[order], lasts[order]]
    ).tolist():
        (file, start, stop), (last_file, begun, end) = span, wanted[-1] if wanted else (-1, 0, 0)
        if file == last_file and start - end <= _GAP and stop - begun <= _LONGEST_READ:
            wanted[-1] = file, begun, max(end, stop)
        else:
            wanted.append((file, start, stop))
        range_of[place] = len(wanted) - 1
    held = [(start, data) for (_, start, _), data in zip(wanted, read_all(wanted), strict=True)]
    bases = [np.frombuffer(data, np.uint8).ctypes.data - start for start, data in held]
    return np.array(bases or [0])[range_of].reshape(starts.shape), held


def download(file: File, spans: Array, context: Context) -> list[tuple[int, bytes]]:
    """Returns few `(start, bytes)` of one file that cover the `(start, stop)` in `spans`."""
    read_all = functools.partial(_read, [file], context)
    _, held = coalesced(np.zeros(len(spans), np.int64), spans[:, 0], spans[:, 1], read_all)
    return held


def _read(files: Sequence[File], context: Context, spans: list[Span]) -> list[bytes]:
    def read(span: Span) -> bytes:
        number, start, stop = span
        context.check_open()
        files[number].check_once(context)
        return files[number].read(start, stop)

    return thread_map(read, spans, stores.CONNECTIONS)
