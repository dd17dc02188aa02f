"""CSV files, with any separator. Each file has a header of its own."""

from __future__ import annotations

import collections
import contextlib
import csv
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import DataError, SpecError
from jaxfeed.formats import csv_cells, csv_layout, indexed, lines, nested, values
from jaxfeed.formats.base import BadRecordError
from jaxfeed.formats.csv_layout import Layout
from jaxfeed.formats.indexed import Part
from jaxfeed.formats.nested import Leaf, Lists
from jaxfeed.plan.request import Request
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import groups, locate
from jaxfeed.rows.spec import Array, Schema, Spec
from jaxfeed.storage.files import File


def _rows(part: Part, raw: list[bytes]) -> list[list[str]]:
    """Splits records of one file into as many cells as it has columns."""
    notes, names = part.entry.notes, part.entry.notes["names"]
    texts = [t.replace("\r\n", "\n") if "\r" in t else t for t in lines.decoded(raw)]
    rows: list[list[str]] = []
    try:
        reader = csv_layout.cells(texts, notes["delimiter"], notes["spaced"], notes["quoted"])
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
        raise BadRecordError(number, f"{why}. Quote each cell that holds the separator")
    return padded[: len(names)]


@dataclasses.dataclass(frozen=True, eq=False)
class Delimited(lines.Lines):
    name = "read_csv"
    layout: Layout
    decimal: str
    guessed: tuple[str, ...]  # the columns whose types were not given
    described: Schema
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(
        cls,
        files: list[File],
        layout: Layout,
        decimal: str | None,
        columns: Any,
        types: Any,
        nulls: Any,
    ) -> Delimited:
        parts = indexed.parts(files, cls.name, ["csv", *dataclasses.astuple(layout)], layout.scan)
        headed = [part for part in parts if part.entry.notes["names"]]
        if not headed:
            why = next(
                (why for p in parts for why in p.entry.notes["damage"].values()), "it is empty"
            )
            raise DataError(f"read_csv: {files[0].path!r} has no columns: {why}.")
        names = _columns(headed, columns)
        sample, where = _sample(parts, names), f"read_csv: {headed[0].file.path!r}"
        typed = {
            leaf.keys[0]: leaf
            for leaf in values.with_types((Leaf((n,), Spec((), str)) for n in names), types)
        }
        for name, leaf in typed.items():
            if leaf.spec.shape:
                raise SpecError(
                    f"types[{name!r}] is {leaf.spec}, but a cell is one value. Give a dtype."
                )
        guessed = [name for name in names if name not in (types or ())]
        numeric = [sample[n] for n in names if n in guessed or not typed[n].spec.is_text]
        delimiters = {part.entry.notes["delimiter"] for part in headed}
        decimal = decimal or csv_cells.decimal_mark(numeric, delimiters, where)
        for name in guessed:
            typed[name] = Leaf((name,), csv_cells.infer(name, sample[name], decimal, where))
        return cls(
            parts,
            layout,
            decimal,
            tuple(guessed),
            *nested.arranged(nested.with_fills(typed.values(), nulls)),
        )

    def find_schema(self) -> Schema:
        return self.described

    def options(self) -> Any:
        return [
            repr(self.layout),
            self.decimal,
            self.guessed,
            [repr(leaf.fill) for leaf in self.leaves],
        ]

    def parse(self, request: Request) -> list[Column]:
        raw = self.fetch(request).strings()
        table = np.empty((len(self.leaves), len(raw)), object)
        for number, where in groups(locate(self.starts, request.index)[0]):
            part = self.parts[number]
            try:
                rows = _rows(part, [raw[place] for place in where.tolist()])
            except BadRecordError as bad:
                raise BadRecordError(where[bad.row], bad.why) from None
            for cells, leaf in zip(table, self.leaves, strict=True):
                column = part.entry.notes["names"].index(leaf.keys[0])
                cells[where] = nested.objects((row[column] for row in rows), len(rows))
        filled: list[Array] = []
        found = [
            self._typed(cells, Lists(leaf, [], filled))
            for cells, leaf in zip(table, self.leaves, strict=True)
        ]
        nested.count_filled(request, filled)
        return request.answer(found)

    def _typed(self, cells: Array, lists: Lists) -> Column:
        spec = lists.leaf.spec
        if spec.is_text:
            return cells
        family, decimal = spec.storage.kind, self.decimal
        codes = lists.leaf.keys[0] in self.guessed
        return values.scalars([csv_cells.value(c, family, decimal, codes) for c in cells], lists)

    def left_out(self) -> collections.Counter[str]:
        return collections.Counter(empty_rows=sum(p.entry.notes["empty_rows"] for p in self.parts))


def _columns(headed: Sequence[Part], columns: Any) -> list[str]:
    """Returns the columns to read, which every file must have."""
    available = [[name for name in part.entry.notes["names"] if name] for part in headed]
    for part, names in zip(headed, available, strict=True):
        nested.chosen("read_csv", columns, names, repr(part.file.path))
        if columns is None and set(names) != set(available[0]):
            raise DataError(
                f"read_csv: {part.file.path!r} has the columns {names}, but "
                f"{headed[0].file.path!r} has {available[0]}. List shared ones in columns=."
            )
    return nested.chosen("read_csv", columns, available[0], "")


def _sample(parts: Sequence[Part], names: list[str]) -> dict[str, list[str]]:
    """Bad records are passed over, so that their errors arrive when they are due."""
    found: dict[str, list[str]] = {name: [] for name in names}
    for part, raw in lines.samples(parts):
        for record in filter(None, raw):
            with contextlib.suppress(BadRecordError):
                cells = dict(zip(part.entry.notes["names"], _rows(part, [record])[0], strict=True))
                for name in names:
                    found[name].append(cells[name])
    return found
