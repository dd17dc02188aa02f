"""Writes out compressed or oddly encoded files plainly, so that they can be read by offset."""

import bz2
import codecs
import contextlib
import gzip
import lzma
import pathlib
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from jaxfeed.errors import DataError, raise_if_out_of_memory
from jaxfeed.storage import limits
from jaxfeed.storage.files import File
from jaxfeed.storage.progress import Advance

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

CHUNK, _READ_BYTES = 1 << 18, 1 << 16  # hundreds of shards may be open
_FIRST_READ_BYTES, _ZSTD_READ_BYTES = 1 << 13, 1 << 17  # reads grow, so that a peek is cheap
_XZ = b"\xfd7zXZ\0"
_BZIP2 = tuple(
    b"BZh%d%s" % (n, kind) for n in range(1, 10) for kind in (b"1AY&SY", b"\x17rE8P\x90")
)
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a frame to be skipped
_GZIP = b"\x1f\x8b\x08"
_LONG_WINDOWS: Any = {zstd.DecompressionParameter.window_log_max: 31}  # as zstd --long=31 writes
_SUSPECT_BYTES = 1 << 25  # beyond the allowed ratio; the rest is then measured before it is stored
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zstd.ZstdError, UnicodeError)
_AFTER_THE_END = ("Not a gzipped file", "more bytes follow")


codecs.register_error("jaxfeed", lambda error: ("\udcff", getattr(error, "end", 0)))


def is_compressed(head: bytes) -> bool:
    return head.startswith((_GZIP, *_ZSTD)) or has_streams(head)


def has_streams(head: bytes) -> bool:
    """Whether a file is xz or bzip2, which may hold several streams end to end."""
    return head.startswith((_XZ, *_BZIP2))


def is_zlib(head: bytes) -> bool:
    """Two bytes are all that marks zlib, so ask only about a file that is nothing else."""
    return len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0


def chunks(file: File, advance: Advance, may_be_zlib: bool = False) -> Iterator[bytes]:
    """Yields the file's bytes, decompressed if they are compressed. It holds on to no chunk."""
    produced, consumed, is_measured = 0, 0, False

    def counted(chunk: bytes) -> bytes:
        nonlocal produced, consumed, is_measured
        advance(raw.tell() - consumed)
        produced, consumed = produced + len(chunk), raw.tell()
        if not is_measured and produced > _SUSPECT_BYTES + limits.UNPACKED_RATIO * consumed:
            _refuse_bomb(file, may_be_zlib)
            is_measured = True
        return chunk

    with file.open() as raw:
        yield from map(counted, filter(None, _decompressed(raw, file.read(0, 16), may_be_zlib)))


def _refuse_bomb(file: File, may_be_zlib: bool) -> None:
    """Decompresses the file without storing it, which is many times quicker."""
    left = most_bytes(file)
    with file.open() as raw, contextlib.suppress(OSError, *_DAMAGE):  # met again by the caller
        for chunk in _decompressed(raw, file.read(0, 16), may_be_zlib):
            if (left := left - len(chunk)) < 0:
                break
    if left < 0:
        raise too_large(file)


def _decompressed(raw: BinaryIO, head: bytes, may_be_zlib: bool) -> Iterator[bytes]:
    if has_streams(head):
        return _streams(raw, lzma.LZMADecompressor if head.startswith(_XZ) else bz2.BZ2Decompressor)
    if may_be_zlib and is_zlib(head) and not is_compressed(head):
        return _inflated(raw)
    if head.startswith(_ZSTD):
        return _zstd_frames(raw)
    stream: Any = gzip.open(raw) if head.startswith(_GZIP) else raw  # noqa: SIM115
    return iter(lambda: stream.read1(CHUNK), b"")  # `read` loses what precedes damage


def _zstd_frames(raw: BinaryIO) -> Iterator[bytes]:
    """Python's own reader takes 8 KiB at a time, and must win the GIL back after each."""
    data, size = b"", _FIRST_READ_BYTES
    while data := data or raw.read(size):
        decompressor = zstd.ZstdDecompressor(options=_LONG_WINDOWS)
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or raw.read(size)):
                raise EOFError("Compressed file ended before the end-of-stream marker was reached")
            yield decompressor.decompress(data, CHUNK)
            data, size = b"", min(2 * size, _ZSTD_READ_BYTES)
        data = decompressor.unused_data


def _streams(raw: BinaryIO, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Python's own readers stop, in silence, at padding or at damage in a later stream."""
    data = b""
    while data := data + raw.read(max(_READ_BYTES - len(data), 0)):
        if data[0] == 0:  # padding
            data = data.lstrip(b"\0")
            continue
        if not has_streams(data):
            raise EOFError("more bytes follow the compressed data")
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or raw.read(_READ_BYTES)):
                raise EOFError("the compressed data ends early")
            yield decompressor.decompress(data, CHUNK)
            data = b""
        data = decompressor.unused_data


def head(file: File) -> bytes:
    """Returns the first bytes of a compressed file, as far as it can be decompressed."""
    found = b""
    with contextlib.suppress(OSError, *_DAMAGE):
        for chunk in chunks(file, lambda size: None):
            if len(found := found + chunk) >= 512:
                break
    return found


def _inflated(raw: BinaryIO) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        data = inflater.unconsumed_tail or raw.read(CHUNK)
        if not (chunk := inflater.decompress(data, CHUNK)) and not data:
            raise EOFError("the compressed data ends early")
        yield chunk
    if inflater.unused_data or raw.read(1):
        raise zlib.error("more bytes follow the compressed data")


def as_utf8(data: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """What cannot be decoded becomes bytes that are not UTF-8, so that only its line is bad."""
    decoder = codecs.getincrementaldecoder(encoding)("jaxfeed")
    for chunk in data:
        yield decoder.decode(chunk).encode(errors="surrogateescape")
    yield decoder.decode(b"", final=True).encode(errors="surrogateescape")


def most_bytes(file: File) -> int:
    return limits.UNPACKED_BYTES + limits.UNPACKED_RATIO * file.size


def too_large(file: File) -> DataError:
    return DataError(
        f"{file.path!r} has {file.size} bytes, but unpacks to more than the limit of "
        f"{most_bytes(file)}. If it is genuine, unpack it yourself and read the result."
    )


def write(file: File, data: Iterable[bytes], path: pathlib.Path) -> tuple[File, str | None]:
    """Writes `data`, which comes from `file`, up to any damage. Returns what that damage is."""
    size, damage = 0, None
    with path.open("wb") as out:
        try:
            for chunk in data:
                if (size := size + len(chunk)) > most_bytes(file):
                    raise too_large(file)
                out.write(chunk)
        except Exception as error:
            damage, is_sound_so_far = describe_damage(error)
            size = size if is_sound_so_far else out.truncate(0)
    return File(str(path), size), damage


def describe_damage(error: Exception) -> tuple[str, bool]:
    """Says what is wrong with a file, and whether the bytes before that are sound. Or re-raises."""
    if not isinstance(error, _DAMAGE) and str(error) != "Invalid data stream":  # bz2's
        raise error
    raise_if_out_of_memory(error)
    if isinstance(error, EOFError) or str(error).startswith(_AFTER_THE_END):
        return f"the file is cut short here, or goes on with other data ({error})", True
    return f"the compressed data is damaged, so none of it can be trusted ({error})", False
