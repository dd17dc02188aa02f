"""Decodes CSV records. Each file has a header of its own.

Kernels split and convert regular records. Python's `csv` takes the few others, such as those with a
spare separator, and says what is wrong with a bad one.
"""

import contextlib
import csv
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.errors import DataError, SpecError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import framing, nested, values
from jaxfeed.readers.framing import BadRecordError, Header, RecordFormat, Sample
from jaxfeed.readers.nested import Leaf, NestedColumn
from jaxfeed.readers.text import csv_cells, csv_layout, lines
from jaxfeed.readers.text.csv_layout import Layout
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.spec import Array, Schema, Spec
from jaxfeed.storage.ranges import Fetched

_FEWEST_FOR_ARROW = 32  # records; with fewer, the calls cost more than they save


class _Cells(NamedTuple):
    """Where the cells of one column lie in `data`."""

    data: Array
    spans: Array

    def texts(self, rows: Array | slice = slice(None)) -> Array:
        from jaxfeed.readers.text import spans

        return spans.cells(self.data, self.spans[rows])


def _split_regular(
    header: Header, records: Fetched, wanted: list[str], scratch: Allocate
) -> list[_Cells] | None:
    """Finds the cells of the wanted columns, unless some record is irregular."""
    from jaxfeed.readers.text import text_kernels

    names = header["names"]
    if header["spaced"] or "" in names or '"' in names[-1]:
        return None
    rules = header["delimiter"] + ('"' if header["quoted"] else "\0") + names[-1]
    places = {name: slot for slot, name in enumerate(wanted)}
    slots = np.array([places.pop(name, -1) for name in reversed(names)][::-1])
    data, edges = records.in_one_array()
    spans = scratch((len(wanted), len(edges), 3), np.dtype(np.int64))
    encoded = np.frombuffer(rules.encode(errors="surrogatepass"), np.uint8)
    if not text_kernels.find_cells(data, edges, encoded, slots, spans):
        return None
    return [_Cells(data, column) for column in spans]


def _split(header: Header, raw: list[bytes]) -> list[list[str]]:
    """Splits records of one file into as many cells as it has columns."""
    names = header["names"]
    texts = [t.replace("\r\n", "\n") if "\r" in t else t for t in lines.decoded(raw)]
    rows: list[list[str]] = []
    try:
        reader = csv_layout.cells(texts, header["delimiter"], header["spaced"], header["quoted"])
        for row in reader:
            if reader.line_num > len(rows) + 1:  # it must not run on into another record
                raise csv.Error("unexpected end of data")
            if len(row) != len(names) or "" in names:
                row = _fitted(row, names, len(rows))
            if (
                len(row) > 1
                and row[-1].strip() == names[-1]
                and [c.strip("\ufeff ") for c in row] == names
            ):
                raise BadRecordError(len(rows), "it repeats the header. Remove that line")
            rows.append(row)
    except csv.Error as error:
        why = f'its quotes are wrong ({error}). Within a quoted cell, write a quote as ""'
        why += "; if quotes are only text in this file, pass quoted=False"
        raise BadRecordError(len(rows), why) from None
    return rows


def _fitted(row: list[str], names: list[str], number: int) -> list[str]:
    """Lets a line end with separators that the header lacks, and the reverse."""
    padded = row + [""] * (len(names) - len(row))
    unnamed = [cell for place, cell in enumerate(padded) if place >= len(names) or not names[place]]
    if any(names[len(row) :]) or any(map(str.strip, unnamed)):
        why = f"it has {len(row)} cell(s), for the {sum(map(bool, names))} columns of the header"
        cure = "Give each column a cell, and quote any that holds the separator"
        raise BadRecordError(number, f"{why}. {cure}")
    return padded[: len(names)]


@dataclasses.dataclass(frozen=True, eq=False)
class CsvDecoder:
    """Gives each record as a dict.

    Attributes:
        guessed: The columns whose types were inferred.
        reads_all: No columns were named, so a file that has further ones is refused.
    """

    layout: Layout
    decimal: str
    guessed: tuple[str, ...]
    schema: Schema
    leaves: tuple[Leaf, ...]
    reads_all: bool

    def options(self) -> Any:
        fills = [repr(leaf.fill) for leaf in self.leaves]
        return [repr(self.layout), self.decimal, self.guessed, fills]

    def decode(
        self, records: Fetched, headers: Iterable[tuple[Header, Array]], request: ReadRequest
    ) -> list[Column]:
        parts, places, filled = [], [], list[Array]()
        for header, where in headers:
            filled_here: list[Array] = []
            try:
                cells = self._cells(header, records.select(where), request.context.scratch)
                lists = (NestedColumn(leaf, [], filled_here) for leaf in self.leaves)
                parts.append(list(map(self._typed, cells, lists)))
            except BadRecordError as bad:
                raise BadRecordError(where[bad.row], bad.why) from None
            places.append(where)
            filled += [where[rows] for rows in filled_here]
        nested.count_filled(request, filled)
        if len(parts) > 1:
            parts = [
                [columns.scatter(c, places, request.allocate) for c in zip(*parts, strict=True)]
            ]
        return request.answer(parts[0])

    def _cells(self, header: Header, records: Fetched, scratch: Allocate) -> list[Any]:
        """Returns the text of each column that is read, as `_Cells` or as a list."""
        wanted = [leaf.keys[0] for leaf in self.leaves]
        if missing := set(wanted).difference(header["names"]):
            raise BadRecordError(0, f"its file has no column {min(missing)!r}. Pass columns=")
        if self.reads_all and (others := set(header["names"]) - {"", *wanted}):
            why = f"its file has the column {min(others)!r}, which the first files lack"
            raise BadRecordError(0, f"{why}. List the shared ones in columns=")
        is_long = len(records.sizes) >= _FEWEST_FOR_ARROW
        if is_long and (cells := _split_regular(header, records, wanted, scratch)):
            return cells
        rows = _split(header, records.strings())
        by_name = dict(zip(header["names"], zip(*rows, strict=True), strict=True))
        return [list(by_name[name]) for name in wanted]

    def _typed(self, cells: _Cells | list[str], lists: NestedColumn) -> Column:
        spec = lists.leaf.spec
        if isinstance(cells, _Cells):
            if spec.is_text:
                return cells.texts()
            if spec.storage.kind != "b":
                with contextlib.suppress(BadRecordError):  # raised again below, for the right row
                    return self._numbers(cells, lists)
            cells = list(cells.texts())
        if spec.is_text:
            return nested.objects(cells, len(cells))
        family, codes = spec.storage.kind, not lists.leaf.is_declared
        meanings = {c: csv_cells.value(c, family, self.decimal, codes) for c in set(cells)}
        return values.scalars(list(map(meanings.__getitem__, cells)), lists)

    def _numbers(self, cells: _Cells, lists: NestedColumn) -> Array:
        """Converts the plainly written numbers at once, and the other cells one by one."""
        from jaxfeed.readers.text import spans

        dtype = lists.leaf.spec.storage
        numbers, others = spans.numbers(*cells, dtype, self.decimal)
        numbers = numbers if numbers.dtype == dtype else nested.narrowed(numbers, lists)
        if len(others):
            inner = NestedColumn(lists.leaf)
            numbers[others] = self._typed(list(cells.texts(others)), inner)
            lists.filled += [others[rows] for rows in inner.filled]
        return numbers


def csv_format(
    layout: Layout, decimal: str | None, names: Any, types: Any, nulls: Any
) -> RecordFormat:
    def decoder(samples: Iterable[Sample], headers: Mapping[str, Header]) -> CsvDecoder:
        samples, headed = list(samples), {path: h for path, h in headers.items() if h["names"]}
        if not headed:
            why = next((why for sample in samples for why in sample.damage.values()), "it is empty")
            raise DataError(f"read_csv: {next(iter(headers))!r} has no columns: {why}.")
        chosen = _columns(headed, names)
        cells = _sampled_cells(samples, chosen, Sample.first_records)
        where = f"read_csv: {next(iter(headed))!r}"
        as_text = (Leaf((name,), Spec((), str)) for name in chosen)
        typed = {leaf.keys[0]: leaf for leaf in values.with_types(as_text, types)}
        for name, leaf in typed.items():
            if leaf.spec.shape:
                raise SpecError(
                    f"types[{name!r}] is {leaf.spec}, but a cell is one value. Give a dtype."
                )
        guessed = dict.fromkeys(name for name in chosen if name not in (types or ()))
        if empty := [name for name in guessed if not csv_cells.has_value(cells[name])]:
            cells |= _sampled_cells(samples, empty, Sample.later_records)
            framing.warn_of_empty(
                where, [n for n in empty if not csv_cells.has_value(cells[n])], "text"
            )
        numeric = [cells[n] for n in chosen if n in guessed or not typed[n].spec.is_text]
        delimiters = {header["delimiter"] for header in headed.values()}
        mark = decimal or csv_cells.decimal_mark(numeric, delimiters, where)
        for name in guessed:
            typed[name] = Leaf((name,), csv_cells.infer(name, cells[name], mark, where))
        described = nested.arranged(nested.with_fills(typed.values(), nulls))
        return CsvDecoder(layout, mark, tuple(guessed), *described, names is None)

    return RecordFormat("read_csv", layout, decoder)


def _columns(headers: Mapping[str, Header], wanted: Any) -> list[str]:
    """Returns the columns to read, which every file must have."""
    available = {path: list(filter(None, header["names"])) for path, header in headers.items()}
    first_path, first_names = next(iter(available.items()))
    for path, names in available.items():
        nested.chosen("read_csv", wanted, names, repr(path))
        if wanted is None and set(names) != set(first_names):
            raise DataError(
                f"read_csv: {path!r} has the columns {names}, but {first_path!r} has "
                f"{first_names}. List shared ones in columns=."
            )
    return nested.chosen("read_csv", wanted, first_names, "")


def _sampled_cells(
    samples: Iterable[Sample], names: list[str], records_of: Callable[[Sample], list[bytes]]
) -> dict[str, list[str]]:
    """Bad records are passed over, so that their errors arrive when they are due."""
    cells: dict[str, list[str]] = {name: [] for name in names}
    for sample in samples:
        for record in filter(None, records_of(sample)):
            with contextlib.suppress(BadRecordError):
                (row,) = _split(sample.header, [record])
                for name, cell in zip(sample.header["names"], row, strict=True):
                    cells.get(name, []).append(cell)
    return cells
