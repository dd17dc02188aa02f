"""A file's plain bytes as they are unpacked, for a reader that moves from its front to its back."""

import io
from collections.abc import Iterable

from jaxfeed.storage import compression
from jaxfeed.storage.files import File


class PlainBuffer:
    """Holds the bytes from the last `release` up to the furthest `read`.

    Args:
        chunks: The plain bytes in pieces, or `None` if the file holds them as they are.

    Attributes:
        cut: Why the bytes end before they should. It is known once a read has reached the end.
    """

    def __init__(self, file: File, chunks: Iterable[bytes] | None) -> None:
        self._file, self._chunks = file, None if chunks is None else iter(chunks)
        self.path, self.is_converted = file.path, chunks is not None
        self.cut: str | None = None
        self._held, self._start = bytearray(), 0

    def read(self, start: int, stop: int) -> bytes:
        while (end := self._start + len(self._held)) < stop and self._extend(end, stop):
            pass
        return bytes(memoryview(self._held)[start - self._start : stop - self._start])

    def release(self, offset: int) -> None:
        """Lets go of the bytes before `offset`. A converted file is unpacked up to there."""
        while self._chunks and (end := self._start + len(self._held)) < offset:
            self._held, self._start = bytearray(), end
            if not self._extend(end, offset):
                break
        del self._held[: offset - self._start]
        self._start = offset

    def _extend(self, end: int, stop: int) -> bool:
        chunk: bytes | None = None
        if self._chunks is None:
            chunk = self._file.read(end, stop) or None
        else:
            try:
                chunk = next(self._chunks, None)
            except Exception as error:
                self.cut, _ = compression.describe_damage(error)
        self._held += chunk or b""
        return chunk is not None


class PlainFile(io.RawIOBase):
    """A file object over a `PlainBuffer`, for libraries that want one."""

    def __init__(self, data: PlainBuffer, position: int = 0) -> None:
        self._data, self._position = data, position

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._data.read(self._position, self._position + size)
        self._position += len(data)
        return data


def unpacked(file: File) -> PlainBuffer:
    """Returns the bytes of a file that may be compressed."""
    is_compressed = compression.is_compressed(file.read(0, 16))
    return PlainBuffer(file, compression.chunks(file, lambda size: None) if is_compressed else None)
