"""Walks a WebDataset tar, whose members form samples by their names up to the first dot."""

import dataclasses
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from jaxfeed.errors import DataError
from jaxfeed.storage import limits, names
from jaxfeed.storage.plain_bytes import PlainBuffer, PlainFile

_BLOCK, _LONGEST_HEADER, _PIECE = tarfile.BLOCKSIZE, 1 << 20, 1 << 20
# A header with no prefix to its name: the name, the size, the checksum, and the type, which is a
# regular file or the extended header of the next member.
_PLAIN_HEADER = re.compile(
    rb"(?=([ -~]{0,99}[!-.0-~])\0).{100}[0-7 \0]{24}"
    rb"([0-7]{11})[ \0][0-7 \0]{12}([0-7]{6})\0 ([0x]).{188}\0",
    re.DOTALL,
)
# All that Python's tarfile and `tar --posix` usually put in an extended header.
_ONLY_TIMES = re.compile(rb"(?:\d\d [acm]time=[\d.]+\n)+")
# A name that is plainly `KEY.FIELD`. Any other may be hidden, or one of `names.is_junk`.
_PLAIN_NAME = re.compile(
    r"(?!.*(?:\.db|\.ini|\$)$)((?:[^_./][^/$]*/)*[^_./][^./]*)\.([^/]*)", re.IGNORECASE
)


class Member(NamedTuple):
    """One field of a sample.

    Attributes:
        offset: That of its header.
        span: Where its bytes lie, or `None` for a link.
        link: The name of the member that it links to, if it does.
        fault: Why its bytes cannot be read, if they cannot.
    """

    name: str
    key: str
    field: str
    offset: int
    span: tuple[int, int] | None
    link: str | None = None
    fault: str | None = None


@dataclasses.dataclass(slots=True)
class TarSample:
    """A sample's key, its offset, and by field each member's span or bytes."""

    key: str
    offset: int
    members: dict[str, Any] = dataclasses.field(default_factory=dict)
    damage: str | None = None


class _Header(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile would read a long name or an extended header of any size into memory."""
        if self.type in b"LKxgX" and self.size > _LONGEST_HEADER:
            raise tarfile.ReadError(f"a header of {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class Walk:
    """One pass over a tar's members, from the header at `start`.

    Attributes:
        end: The offset after the last member that has been passed.
        passed_over: The members that are hidden files or have no extension.
        damage: Why the tar ends early, once the walk is over.
    """

    def __init__(self, data: PlainBuffer, start: int = 0) -> None:
        self._data, self.end, self.passed_over = data, start, list[str]()
        self.damage: str | None = None
        self._pax_headers: Mapping[str, str] = {}

    def members(self) -> Iterator[Member]:
        """Yields files and links, whose bytes can be read until the next is asked for.

        One that belongs to no sample has an empty `key`.
        """
        data = self._data
        try:
            while True:
                data.release(self.end)
                if (found := self._plain_member() or self._any_member()) is None:
                    break
                if found[0] is not None:
                    yield found[0]
                self.end = found[1]
        except (tarfile.TarError, ValueError, RecursionError) as error:
            if isinstance(error, DataError):
                raise
            if not self.end and not data.cut:
                raise DataError(
                    f"read_webdataset: {data.path!r} is not a tar file ({error})."
                ) from None
        self.damage = self._damage_at_end()

    def _plain_member(self) -> tuple[Member, int] | None:
        """Parses the usual headers, several times as fast as tarfile does."""
        found = None if self._pax_headers else self._plain_header(self.end)
        if found and found[0] is None:
            start, stop = found[1]
            is_plain = stop - start <= _BLOCK and _ONLY_TIMES.fullmatch(
                self._data.read(start, stop)
            )
            found = self._plain_header(start + _BLOCK) if is_plain else None
        if not found or found[0] is None:
            return None
        return self._member(found[0], found[1]), found[1][1] + -found[1][1] % _BLOCK

    def _plain_header(self, at: int) -> tuple[str | None, tuple[int, int]] | None:
        """Returns a file's name, or `None` for an extended header, and where its bytes lie."""
        header = self._data.read(at, at + _BLOCK)
        if len(header) < _BLOCK or not (match := _PLAIN_HEADER.match(header)):
            return None
        name, size, checksum, kind = match.groups()
        # The checksum is the sum of the bytes, with spaces in its own place. Adler-32 holds a sum.
        total = zlib.adler32(header, 0) & 0xFFFF
        if total - sum(checksum) + 7 * ord(" ") != int(checksum, 8):
            return None
        return name.decode() if kind == b"0" else None, (at + _BLOCK, at + _BLOCK + int(size, 8))

    def _any_member(self) -> tuple[Member | None, int] | None:
        source = cast(Any, PlainFile(self._data, self.end))
        archive = tarfile.TarFile(fileobj=source, tarinfo=_Header, pax_headers=self._pax_headers)
        if (info := cast(Any, archive).firstmember) is None:
            return None
        self._pax_headers, member = archive.pax_headers, None
        if info.isreg():
            member = self._member(info.name, (info.offset_data, info.offset_data + info.size))
            if info.issparse():
                why = f"{info.name!r} is stored sparsely. Make the tar without --sparse"
                member = member._replace(fault=member.fault or why)
        elif info.issym() or info.islnk():
            link = posixpath.join(posixpath.dirname(info.name) * info.issym(), info.linkname)
            member = self._member(info.name, None)._replace(link=posixpath.normpath(link))
        return member, archive.offset

    def _member(self, name: str, span: tuple[int, int] | None) -> Member:
        if match := _PLAIN_NAME.fullmatch(name):
            key, field = match.groups()
        else:
            folder, base = posixpath.split(name)
            stem, dot, field = base.partition(".")
            key, is_metadata = posixpath.join(folder, stem), re.match(r"__[^/]*__(/|$)", name)
            if is_metadata or not dot or names.is_junk(base) or names.is_marked(name):
                self.passed_over += [name] * (not (is_metadata or names.is_well_known(name)))
                key = field = ""
        fault = None
        if span and (size := span[1] - span[0]) > limits.RECORD_BYTES:
            fault = f"{name!r} has {size} bytes, over the limit of {limits.RECORD_BYTES}"
        return Member(name, key, field.lower(), self.end, span, None, fault)

    def _damage_at_end(self) -> str | None:
        """At damage, tarfile stops as it does at the block of zeros that ends an archive."""
        data, at = self._data, self.end
        if data.read(at, at + _BLOCK) != bytes(_BLOCK):
            return data.cut or f"the file is cut short or damaged at offset {at}"
        while piece := data.read(at, at + _PIECE):
            if piece.strip(b"\0"):
                cause = "as when tars are joined by cat"
                return f"more data follows the archive's end at offset {self.end}, {cause}"
            data.release(at := at + len(piece))
        return data.cut
