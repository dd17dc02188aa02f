"""Fetches ranges of files that have a checksum for each page, and checks each page that it uses."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.rows import ragged
from jaxfeed.rows.indices import first, groups, locate
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import stores
from jaxfeed.storage.files import File
from jaxfeed.storage.mapping import MappedFiles
from jaxfeed.storage.ranges import Fetched, coalesced
from jaxfeed.storage.results import ResultCache

PAGE_BITS = 15
PAGE_BYTES = 1 << PAGE_BITS
_KEPT_BYTES = 1 << 26  # of checksums and downloaded pages


def checksums(data: memoryview) -> Array:
    pages = (data[at : at + PAGE_BYTES] for at in range(0, len(data), PAGE_BYTES))
    return np.fromiter(map(zlib.crc32, pages), "<u4")


class Paged(NamedTuple):
    """A file whose first `covered` bytes have `checksums`, which lie at `checksums_at`.

    Attributes:
        seal: The CRC of those checksums, which tells the file from any other sound one.
    """

    file: File
    covered: int
    checksums_at: int
    seal: int | None


class CheckedPages:
    """One run's view of some files. A local page is checked once, and a remote one as it comes."""

    def __init__(self, files: Sequence[Paged]) -> None:
        self._files, self._mapped = files, MappedFiles([each.file for each in files])
        self._covered = np.array([each.covered for each in files], np.int64)
        self._first_page = ragged.offsets_of(-(-self._covered // PAGE_BYTES))
        self._is_checked = np.zeros(self._first_page[-1], bool)
        self._kept = ResultCache(_KEPT_BYTES)

    def fetch(self, file_of: Array, starts: Array, sizes: Array, context: Context) -> Fetched:
        """None of the ranges may end at byte 0."""
        is_outside = (starts < 0) | (sizes < 0) | (starts + sizes > self._covered.take(file_of))
        if (row := first(is_outside)) is not None:
            raise DataError(
                f"{self._files[file_of[row]].file.path!r} does not hold what its description says. "
                "Copy the save again, or delete it and save again."
            )
        if self._files[0].file.store is not None:
            return self._download(file_of, starts, sizes, context)
        stops = starts + sizes
        places, owners = self._mapped.find(file_of, starts[:, None], stops[:, None], context)
        if len(due := self._unchecked(self._first_page.take(file_of), starts, stops)):
            self._check_local(due, context)
        return Fetched(places, sizes[:, None], owners)

    def _unchecked(self, first_pages: Array, starts: Array, stops: Array) -> Array:
        last = first_pages + ((stops - 1) >> PAGE_BITS)
        lowest = np.minimum(first_pages + (starts >> PAGE_BITS), last)
        if (last - lowest).max() <= 1:
            pages = np.concatenate([lowest, last])
        else:
            offsets = ragged.offsets_of(counts := last - lowest + 1)
            pages = np.repeat(lowest - offsets[:-1], counts) + np.arange(offsets[-1])
        is_checked = self._is_checked.take(pages)
        return pages[:0] if is_checked.all() else np.unique(pages[~is_checked])

    def _check_local(self, pages: Array, context: Context) -> None:
        file_of, numbers = locate(self._first_page, pages)
        starts = (numbers << PAGE_BITS)[:, None]
        stops = np.minimum(starts + PAGE_BYTES, self._covered[file_of, None])
        places, owners = self._mapped.find(file_of, starts, stops, context)
        found = np.array(list(map(zlib.crc32, Fetched(places, stops - starts, owners).views())))
        for file, rows in groups(file_of):
            self._compare(file, numbers[rows], found[rows])
        self._is_checked[pages] = True

    def _compare(self, file: int, pages: Array, found: Array) -> None:
        paged = self._files[file]

        def load(_: Any) -> list[tuple[Array, int]]:
            size = 4 * -(-paged.covered // PAGE_BYTES)
            data = paged.file.read(paged.checksums_at, paged.checksums_at + size)
            if paged.seal not in (None, zlib.crc32(data)):
                raise DataError(
                    f"{paged.file.path!r} is damaged, or has been replaced by another shard. If "
                    "it was saved anew, load it again; otherwise delete it and run the save again."
                )
            return [(np.frombuffer(data, "<u4"), size)]

        if len(wrong := pages[self._kept.get([file], load)[0][pages] != found]):
            raise DataError(
                f"{paged.file.path!r} is damaged: the bytes from {wrong[0] * PAGE_BYTES} on fail "
                "their checksum. Copy it again, or delete it and run the save again."
            )

    def _download(self, file_of: Array, starts: Array, sizes: Array, context: Context) -> Fetched:
        def download(key: tuple[int, int, int]) -> tuple[bytes, int]:
            context.check_open()
            found = checksums(memoryview(data := self._files[key[0]].file.read(*key[1:])))
            self._compare(key[0], np.arange(len(found)) + (key[1] >> PAGE_BITS), found)
            return data, len(data)

        def read_all(wanted: list[Any]) -> list[Any]:
            return self._kept.get(
                wanted, lambda keys: thread_map(download, keys, stores.CONNECTIONS)
            )

        ends = np.minimum(-(-(starts + sizes) // PAGE_BYTES) * PAGE_BYTES, self._covered[file_of])
        bases, held = coalesced(file_of, starts >> PAGE_BITS << PAGE_BITS, ends, read_all)
        return Fetched((bases + starts)[:, None], sizes[:, None], held)
