"""Groups a WebDataset tar's members into samples, by their names up to the first dot."""

import dataclasses
import posixpath
import re
import tarfile
from collections.abc import Iterator
from typing import Any, Protocol

from jaxfeed.errors import DataError
from jaxfeed.readers import framing
from jaxfeed.storage import limits, names
from jaxfeed.storage.files import File
from jaxfeed.storage.progress import Advance


class Archive(Protocol):
    """A tar that is being read. `data` is its plain bytes, and `cut` says why they end early."""

    file: File
    data: File
    cut: str | None
    advance: Advance


_LONGEST_HEADER = 1 << 20


@dataclasses.dataclass(slots=True)
class TarSample:
    """A sample's key, the offset of its first member, and the span of each field's bytes."""

    key: str
    offset: int
    spans: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    damage: str | None = None


class Header(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile would read a long name or an extended header of any size into memory."""
        if self.type in b"LKxgX" and self.size > _LONGEST_HEADER:
            raise tarfile.ReadError(f"a header of {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _members(tar: Archive) -> Iterator[tarfile.TarInfo]:
    """Yields the members up to any damage, which it notes in `tar.cut`."""
    done = end = 0
    with tar.data.open() as raw:
        try:
            archive = tarfile.TarFile(fileobj=raw, tarinfo=Header)
            while member := archive.next():
                yield member
                end = archive.offset
                tar.advance((end - done) * (tar.data is tar.file))
                done = end
        except (tarfile.TarError, ValueError, RecursionError) as error:
            if not end and tar.cut:
                raise DataError(f"read_webdataset: {tar.file.path!r}: {tar.cut}.") from None
            if not end:
                raise DataError(
                    f"read_webdataset: {tar.file.path!r} is not a tar file ({error})."
                ) from None
    # At damage, tarfile stops as it does at the block of zeros that ends an archive.
    if tar.data.read(end, end + tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        tar.cut = tar.cut or f"the file is cut short or damaged at offset {min(end, tar.data.size)}"
    elif any(
        tar.data.read(at, at + framing.SCAN_BYTES).strip(b"\0")
        for at in range(end, tar.data.size, framing.SCAN_BYTES)
    ):
        tar.cut = (
            f"more data follows the archive's end at offset {end}, as when tars are joined by cat"
        )


def place_of(member: tarfile.TarInfo, passed_over: list[str]) -> tuple[str, str] | None:
    """Returns a member's key and field, or `None` if it is no part of a sample.

    Members that are hidden or have no extension are added to `passed_over`.
    """
    folder, name = posixpath.split(member.name)
    stem, dot, field = name.partition(".")
    is_metadata = re.match(r"__[^/]*__(/|$)", member.name)
    if not (member.isreg() or member.issym() or member.islnk()) or is_metadata:
        return None
    if not dot or names.is_junk(member.name):
        passed_over += [member.name] * (not names.is_well_known(member.name))
        return None
    return posixpath.join(folder, stem), field.lower()


def fault_of(member: tarfile.TarInfo) -> str | None:
    """Says why a member's bytes cannot be read, if they cannot."""
    if member.size > limits.RECORD_BYTES:
        return f"{member.name!r} has {member.size} bytes, over the limit of {limits.RECORD_BYTES}"
    if member.issparse():
        return f"{member.name!r} is stored sparsely. Make the tar without --sparse"
    return None


def samples(tar: Archive) -> tuple[list[TarSample], list[str]]:
    """Also returns the members that are hidden or have no extension, and so are passed over."""
    passed_over: list[str] = []
    found: list[TarSample] = []
    latest: dict[str, TarSample] = {}
    contents: dict[str, tuple[int, int]] = {}
    for member in _members(tar):
        # tar stores identical files once, and links the others to the first.
        span = contents.get(posixpath.normpath(member.linkname)) if member.islnk() else None
        if member.issym():
            target = posixpath.join(posixpath.dirname(member.name), member.linkname)
            span = contents.get(posixpath.normpath(target))
        elif member.isreg():
            span = member.offset_data, member.offset_data + member.size
            contents[posixpath.normpath(member.name)] = span
        if (place := place_of(member, passed_over)) is None:
            continue
        key, field = place
        if (sample := latest.get(key)) is None or field in sample.spans:
            found.append(sample := TarSample(key, member.offset))
            latest[key] = sample
        sample.spans[field] = span or (0, 0)
        if span is None:
            sample.damage = f"{member.name!r} links to no earlier member. Make the tar with -h"
        else:
            sample.damage = fault_of(member) or sample.damage
    return found, passed_over
