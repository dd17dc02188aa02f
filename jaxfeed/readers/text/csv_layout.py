"""Works out a CSV file's separator and column names from its first lines."""

import collections
import csv
import dataclasses
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.readers.framing import Frames, Header, PlainBytes
from jaxfeed.readers.text import lines
from jaxfeed.storage import limits

_DELIMITERS = ",;\t|"
_HEAD_BYTES, _HEAD_ROWS = 1 << 22, 100
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_LINE = re.compile(rb"[^\r\n]*(\r\n|\r|\n|$)")


def cells(records: Iterable[str], delimiter: str, spaced: bool, quoted: bool) -> Any:
    if csv.field_size_limit() < limits.LINE_BYTES:  # the csv module has only this global setting
        csv.field_size_limit(limits.LINE_BYTES)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(
        records, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True
    )


@dataclasses.dataclass(frozen=True)
class Layout(lines.Text):
    """The framing of CSV: the arguments of `read_csv` that decide where records and cells are."""

    delimiter: str | None
    header: bool | None
    names: tuple[str, ...] | None
    skip_lines: int
    quoted: bool

    def key(self) -> Any:
        return ["csv", *dataclasses.astuple(self)]

    def frames(self, data: PlainBytes, header: Header, start: list[int]) -> Iterator[Frames]:
        quote = ord('"') if self.quoted else -1
        for frames in lines.find(data, start, (ord(header["delimiter"]), quote, header["spaced"])):
            yield frames._replace(doubt=_swallowed_rows(data, header, frames))

    def read_header(self, data: PlainBytes) -> tuple[Header, list[int]]:
        """Finds the `delimiter`, the `names`, and whether a space follows each delimiter."""
        start, line, _ = super().read_header(data)[1]
        head, delimiter = data.read(start, start + _HEAD_BYTES), self.delimiter
        skipped = 0
        while (found := _LINE.match(head, skipped)) and found[0]:
            hint = re.fullmatch(rb'"?sep=([^"\w])"?\s*', found[0])  # Excel's
            if line > self.skip_lines and not hint and found[0].strip(b' \t\r\n,;|"'):
                break
            delimiter = delimiter or (hint and hint[1].decode("latin-1")) or None
            skipped, line = found.end(), line + 1
        text = head[skipped:].decode(errors="surrogateescape")
        where = f"read_csv: line {line} of {data.path!r}"
        is_whole = len(head) < _HEAD_BYTES and not data.cut
        delimiter = delimiter or _choose(text, is_whole, self.quoted, where)
        rows = _first_rows(text, delimiter, is_whole, self.quoted)
        if text and not rows and not data.cut:
            raise DataError(f"{where} does not end within {_HEAD_BYTES} bytes, or misuses quotes.")
        names, used = self._names(rows, where) if rows else ([], 0)
        first_line = text.splitlines()[0] if text else ""
        spaced = 0 < first_line.count(delimiter) == first_line.count(delimiter + " ")
        header = {"delimiter": delimiter, "names": names, "spaced": spaced, "quoted": self.quoted}
        skipped += len(text[:used].encode(errors="surrogateescape"))
        line += len(re.findall("\r\n|\r|\n", text[:used]))
        return header, [start + skipped, line, 0]

    def _names(self, rows: list[tuple[list[str], int]], where: str) -> tuple[list[str], int]:
        """Returns the columns' names, and how many characters the header takes."""
        head, used = rows[0]
        usual = _usual_width(rows[1:] or rows)
        filled = sum(bool(cell.strip()) for cell in head)
        if self.names is not None or self.header is False:
            names = self.names or [f"column_{number}" for number in range(_usual_width(rows))]
            return list(names), used if self.header else 0
        overhangs = any(
            any(map(str.strip, row[len(head) :])) for row, _ in rows if len(row) == usual
        )
        is_alone = len(head) > 2 or (
            head[0].strip() and any("".join(r[1:]).strip() for r, _ in rows)
        )
        if overhangs or (self.header is None and filled == 1 and is_alone):
            raise DataError(
                f"{where}, {head[:8]}, names {filled} column(s), but most lines have {usual}. If "
                "it is a title or a comment, pass skip_lines=; otherwise pass names= or delimiter=."
            )
        if self.header is None and any(_NUMBER.fullmatch(cell.strip()) for cell in head):
            raise DataError(
                f"{where}, {head[:8]}, holds numbers, so it may be data. If it names the columns, "
                "pass header=True; if not, pass names= or header=False."
            )
        if re.search("[\udc80-\udcff]", "".join(head)):
            raise DataError(f'{where} is not UTF-8. Pass its encoding, such as encoding="cp1252".')
        names = [cell.strip().replace("\r\n", "\n") for cell in head]
        is_used = [
            any(n < len(row) and row[n].strip() for row, _ in rows) for n in range(len(head))
        ]
        names = [name or f"column_{n}" * is_used[n] for n, name in enumerate(names)]
        for name, count in collections.Counter(filter(None, names)).items():
            if count > 1:
                raise DataError(f"{where} names {name!r} twice. Pass names= and header=True.")
        return names, used


def _first_rows(
    text: str, delimiter: str, is_whole: bool, quoted: bool
) -> list[tuple[list[str], int]]:
    """Returns the first records that are not blank, each with where it ends in `text`."""
    source = io.StringIO(text, newline="")
    rows: list[tuple[list[str], int]] = []
    try:
        for row in cells(iter(source.readline, ""), delimiter, True, quoted):
            if len(rows) == _HEAD_ROWS or (not is_whole and source.tell() == len(text)):
                break
            if any(map(str.strip, row)):
                rows.append((row, source.tell()))
    except csv.Error:
        pass  # raised again when that record is due
    return rows


def _usual_width(rows: list[tuple[list[str], int]]) -> int:
    return collections.Counter(len(row) for row, _ in rows).most_common(1)[0][0]


def _choose(text: str, is_whole: bool, quoted: bool, where: str) -> str:
    """Returns the separator that splits the first line, and most others into as many cells."""
    fits, below = {}, []
    for delimiter in _DELIMITERS:
        if rows := _first_rows(text, delimiter, is_whole, quoted):
            if (width := len(rows[0][0])) > 1:
                fits[delimiter] = sum(len(row) == width for row, _ in rows) / len(rows)
            elif _usual_width(rows[1:] or rows) > 1:
                below.append(delimiter)
    best = [delimiter for delimiter, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1:
        raise DataError(f"{where} and those after it split on each of {best}. Pass delimiter=.")
    return (best or below or ",")[0]


def _swallowed_rows(data: PlainBytes, header: Header, frames: Frames) -> str | None:
    """Looks for a record of several lines, each of which would be a whole record but for quotes."""
    table = frames.table[np.diff(frames.table[:, 2], append=frames.resume_at[1]) > 1].tolist()
    if not table or (separators := len(header["names"]) - 1) < 1:
        return None
    text, delimiter = data.read(base := table[0][0], table[-1][1]), header["delimiter"].encode()
    in_prose = delimiter + b" " if delimiter in b",;" and not header["spaced"] else b"\n"
    for start, stop, line in table:
        inner = list(filter(None, text[start - base : stop - base].splitlines()))
        counts = {each.count(delimiter) - each.count(in_prose) for each in inner}
        are_records = counts == {separators} and (len(inner) > 2 or _are_alike(inner, delimiter))
        if len(inner) > 1 and (min(counts) >= separators if delimiter == b"\t" else are_records):
            return (
                f"A quote on line {line} of {data.path!r} makes one record of {len(inner)} "
                "lines that each look like a record. If quotes are only text there, pass "
                "quoted=False; if they enclose cells, pass quoted=True."
            )
    return None


def _are_alike(lines: list[bytes], delimiter: bytes) -> bool:
    """Whether lines have no empty cell, and numbers in the same places."""
    rows = [[cell.strip(b'"') for cell in line.split(delimiter)] for line in lines]
    return all(map(all, rows)) and len({tuple(map(bytes.isdigit, row)) for row in rows}) == 1
