"""A file's plain bytes as they are unpacked, for a reader that moves from its front to its back."""

import io
from collections.abc import Iterable

import numpy as np

from jaxfeed.rows.spec import Array
from jaxfeed.storage import compression
from jaxfeed.storage.files import File

# Hundreds of shards may be open at once. One that is read alone can afford fewer, larger steps.
SMALL_BLOCK, LARGE_BLOCK = 1 << 19, 1 << 22


class PlainBuffer:
    """Holds the chunks from the last `release` up to the furthest `read`.

    Args:
        chunks: The plain bytes in pieces, or `None` if the file holds them as they are.
        least_read: How many bytes of such a file to read at a time.
        block_bytes: How many bytes a framing of lines looks at in one step.

    Attributes:
        cut: Why the bytes end before they should. It is known once a read has reached the end.
    """

    def __init__(
        self,
        file: File,
        chunks: Iterable[bytes] | None,
        least_read: int = compression.CHUNK,
        block_bytes: int = SMALL_BLOCK,
    ) -> None:
        self._least_read, self.block_bytes = least_read, block_bytes
        self._file, self._chunks = file, None if chunks is None else iter(chunks)
        self.path, self.is_converted = file.path, chunks is not None
        self.cut: str | None = None
        self._held: list[tuple[int, memoryview]] = []  # each chunk with its offset
        self._end = self._released = 0

    def read(self, start: int, stop: int) -> bytes:
        while self._end < stop and self._extend(stop):
            pass
        if self._held and start >= (last := self._held[-1])[0]:
            return last[1][start - last[0] : stop - last[0]].tobytes()
        held = (pair for pair in self._held if start - len(pair[1]) < pair[0] < stop)
        return b"".join([data[max(start - at, 0) : stop - at] for at, data in held])

    def view(self, start: int, stop: int) -> Array:
        """Like `read`, but joins the chunks once, without the GIL, and hands out views of that."""
        self.read(stop - 1, stop)
        if not (held := [pair for pair in self._held if pair[0] < stop]):
            return np.empty(0, np.uint8)
        first = max(min(start, self._released), held[0][0])
        parts = [np.frombuffer(data, np.uint8)[max(first - at, 0) :] for at, data in held]
        if len(parts) > 1:
            self._held[: len(held)] = [(first, np.concatenate(parts).data.toreadonly())]
        at, data = self._held[0]
        return np.frombuffer(data, np.uint8)[start - at : stop - at]

    def release(self, offset: int) -> None:
        """Lets go of the bytes before `offset`. A converted file is unpacked up to there."""
        while self._chunks and self._end < offset:
            self._held.clear()
            if not self._extend(offset):
                break
        while self._held and self._held[0][0] + len(self._held[0][1]) <= offset:
            del self._held[0]
        self._end, self._released = max(self._end, offset), offset

    def shrink(self, offset: int) -> None:
        """Like `release`, but copies the short rest of a chunk, so that the chunk is freed too."""
        self.release(offset)
        for at, data in self._held[:1]:
            if 2 * (offset - at) > len(data):
                self._held[0] = offset, memoryview(data[offset - at :].tobytes())

    def _extend(self, stop: int) -> bool:
        chunk: bytes | None = None
        if self._chunks is None:
            stop = max(stop, self._end + self._least_read)
            if self._end >= self._file.size:
                return False
            if self._file.store is None and self._end - self._released <= self._least_read:
                self._held, self._end = [], self._released  # reading them again spares a join
            chunk = self._file.read(self._end, stop) or None
        else:
            try:
                chunk = next(self._chunks, None)
            except Exception as error:
                self.cut, _ = compression.describe_damage(error)
        if chunk:
            self._held.append((self._end, memoryview(chunk)))
            self._end += len(chunk)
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


def unpacked(file: File, least_read: int = compression.CHUNK) -> PlainBuffer:
    """Returns the bytes of a file that may be compressed."""
    is_compressed = compression.is_compressed(file.read(0, 16))
    chunks = compression.chunks(file, lambda size: None) if is_compressed else None
    return PlainBuffer(file, chunks, least_read)
