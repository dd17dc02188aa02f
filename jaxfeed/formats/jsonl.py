"""JSON Lines: an object on each line."""

from __future__ import annotations

import dataclasses
import json
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxfeed.errors import DataError, SpecError
from jaxfeed.formats import indexed, lines, nested, values
from jaxfeed.formats.base import BadRecordError
from jaxfeed.formats.nested import Leaf, Lists
from jaxfeed.plan.request import Request
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema
from jaxfeed.storage import limits
from jaxfeed.storage.files import File

_decode = json.JSONDecoder().decode
_TOO_DEEP = f"it nests deeper than the limit of {limits.NESTING}"


def _objects(raw: list[bytes]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for line in lines.decoded(raw):
        try:
            value = _decode(line.removeprefix("\ufeff"))  # `cat` leaves each file's mark
        except RecursionError:
            raise BadRecordError(len(found), _TOO_DEEP) from None
        except ValueError as error:
            cause = str(error).replace("line 1 ", "")
            why = (
                f"{reprlib.repr(line)} is not JSON ({cause}). Each line must hold one whole object"
            )
            raise BadRecordError(len(found), why) from None
        if type(value) is not dict:
            why = f"it holds {reprlib.repr(value)}. Each line must hold one object, in braces"
            raise BadRecordError(len(found), why)
        found.append(value)
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class JsonLines(lines.Lines):
    """Rows are dicts of the leaves that the first lines have.

    Attributes:
        steps: The way to each leaf: a key for each object, and `None` for each list.
        known: The keys that rows may have, if all columns are read and none may go unnoticed.
    """

    name = "read_jsonl"
    encoding: str
    described: Schema
    leaves: tuple[Leaf, ...]
    steps: dict[tuple[str, ...], tuple[Any, ...]]
    known: values.Shape | None

    @classmethod
    def of(
        cls, files: list[File], encoding: str, columns: Any, types: Any, nulls: Any
    ) -> JsonLines:
        parts = lines.plain_parts(files, cls.name, encoding, blank=False)
        seen = _sample(parts)
        for name in types if isinstance(types, Mapping) else ():
            seen.expect(name)
        available = list(seen.fields)
        names = nested.chosen(cls.name, columns, available, f"the first lines of {files[0].path!r}")
        seen.fields = {name: seen.fields.get(name, values.Shape()) for name in names}
        found = [pair for name in names for pair in seen.fields[name].leaves((name,), (name,))]
        steps = {leaf.keys: way for leaf, way in found}
        leaves = values.with_types((leaf for leaf, _ in found), types)
        for leaf in leaves:
            if (extra := len(leaf.spec.shape or ()) - steps[leaf.keys].count(None)) < 0:
                raise SpecError(f"types gives {leaf} {leaf.spec}, but it has more levels of lists.")
            steps[leaf.keys] += (None,) * extra
        schema, ordered = nested.arranged(nested.with_fills(leaves, nulls))
        return cls(parts, encoding, schema, ordered, steps, seen if columns is None else None)

    def find_schema(self) -> Schema:
        return self.described

    def options(self) -> Any:
        return [self.encoding, self.known is None, [repr(leaf.fill) for leaf in self.leaves]]

    def parse(self, request: Request) -> list[Column]:
        rows = _objects(self.fetch(request).strings())
        filled: list[Array] = []
        found = [values.column(rows, self.steps[f.keys], Lists(f, [], filled)) for f in self.leaves]
        for number, row in enumerate(rows if self.known else ()):
            if self.known and (key := _stranger(row, self.known)) is not None:
                why = (
                    f"it has the key {key!r}, which the first lines lack. Name it in types= to "
                    "read it, or list the others in columns="
                )
                raise BadRecordError(number, why)
        nested.count_filled(request, filled)
        return request.answer(found)


def _stranger(value: Any, known: values.Shape) -> str | None:
    """Returns the path of a key that `known` has not seen."""
    if type(value) is dict:
        for key, entry in value.items():
            if (shape := known.fields.get(key)) is None:
                return str(key)
            if shape.kind is dict and not shape.fields and type(entry) not in (dict, type(None)):
                return str(key)
            if type(entry) in (dict, list) and (inner := _stranger(entry, shape)) is not None:
                return f"{key}.{inner}"
    elif type(value) is list and known.entries and known.entries.kind in (dict, list):
        found = (_stranger(entry, known.entries) for entry in value)
        return next((key for key in found if key is not None), None)
    return None


def _sample(parts: tuple[indexed.Part, ...]) -> values.Shape:
    """Bad lines are passed over, so that their errors arrive when they are due."""
    seen, complaint = values.Shape(), None
    for part, raw in lines.samples(parts):
        for row, line in enumerate(raw):
            try:
                values.Shape().add(value := _objects([line])[0])
                seen.add(value)
            except (BadRecordError, RecursionError) as error:
                why = part.entry.notes["damage"].get(str(row), getattr(error, "why", _TOO_DEEP))
                complaint = complaint or f"Record {row} of {part.file.path!r}: {why}."
    if not any(seen.leaves()) or not seen.fields:
        complaint = complaint or f"{parts[0].file.path!r} is empty, or holds only empty objects."
        raise DataError(f"read_jsonl found no columns, so this may not be JSON Lines. {complaint}")
    return seen
