"""Reads a file that holds one JSON array of objects, by turning it into JSON Lines."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxfeed.readers.text.lines import Lines
from jaxfeed.runtime.context import Context
from jaxfeed.storage import compression, limits
from jaxfeed.storage.files import File
from jaxfeed.storage.progress import Advance
from jaxfeed.storage.read_ahead import ScannedFile

_OPENING = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*(\{|\]\s*$)")
_BETWEEN = re.compile(r"\s*([,\]]?)\s*")
_ON_ONE_LINE = str.maketrans("\r\n", "  ")  # within a string, JSON escapes them


class JsonArray(Lines):
    """Each object of an array is a record. A file that is not an array is read as lines."""

    def key(self) -> Any:
        return ["json array", self.encoding]

    def _plain(self, file: File, advance: Advance) -> Iterator[bytes]:
        return iter(super().converted(file, advance) or compression.chunks(file, advance))

    def is_array(self, file: File) -> bool:
        """Whether the file starts with an array that is more than one bad line among others."""
        head = (file := ScannedFile.of(file, Context())).read(0, 4096)
        if head.lstrip().startswith(b"[") and ".json." not in file.path + ".":
            head = file.read(0, 1 << 20)  # far enough to see the end of a first line
        if compression.is_compressed(head):
            head = compression.head(file)
        text = head.decode(json.detect_encoding(head), "ignore").encode()
        return bool(_OPENING.match(text)) and not re.match(rb".*\]\s*\n\s*[\[{]", text)

    def converted(self, file: File, advance: Advance) -> Iterable[bytes] | None:
        if not self.is_array(file):
            return super().converted(file, advance)
        return _as_lines(codecs.iterdecode(self._plain(file, advance), "utf-8", "surrogateescape"))


def _as_lines(pieces: Iterator[str]) -> Iterator[bytes]:
    """Yields each entry on a line. Where the array is broken, it raises `EOFError`."""
    parse, text, lines = json.JSONDecoder().raw_decode, "", list[str]()
    while "[" not in text:
        text += next(pieces, "[")
    at, is_whole = text.index("[") + 1, False
    while True:
        between = _BETWEEN.match(text, at)
        assert between is not None
        if between[1] == "]":
            break
        try:
            _, end = parse(text, between.end())
            if end == len(text) and not is_whole:
                raise ValueError("a number may go on")
        except (ValueError, RecursionError) as error:
            yield "".join(lines).encode(errors="surrogateescape")
            if is_whole or len(text) - at > limits.LINE_BYTES:
                cause = getattr(error, "msg", error)
                raise EOFError(
                    f"its JSON array is broken, so all the rest is lost: {cause}"
                ) from None
            text, at, lines = text[at:], 0, []
            wanted = 2 * len(text)  # doubling keeps a long entry from being parsed many times
            while not is_whole and len(text) <= wanted:
                piece = next(pieces, None)
                text, is_whole = text + (piece or ""), piece is None
        else:
            lines.append(text[between.end() : end].translate(_ON_ONE_LINE) + "\n")
            at = end
    yield "".join(lines).encode(errors="surrogateescape")
    if text[between.end() :] or any(piece.strip() for piece in pieces):
        raise EOFError("more text follows its JSON array")
