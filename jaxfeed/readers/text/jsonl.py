"""Decodes JSON Lines: an object on each line.

A kernel reads top-level scalars from runs of regular lines, and pyarrow reads nested values.
Python's `json` takes what they refuse or might read differently, and says what is wrong with it.
"""

import collections
import contextlib
import dataclasses
import itertools
import json
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import DataError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import framing, nested, values
from jaxfeed.readers.framing import BadRecordError, Header, RecordFormat, Sample
from jaxfeed.readers.nested import Leaf, NestedColumn
from jaxfeed.readers.text import lines
from jaxfeed.readers.text.json_array import JsonArray
from jaxfeed.readers.text.lines import Lines
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema, Spec
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import limits
from jaxfeed.storage.files import File
from jaxfeed.storage.ranges import Fetched

_FEWEST_FOR_ARROW = 32  # lines; with fewer, the calls cost more than they save
_decode = json.JSONDecoder().decode
_TOO_DEEP = f"it nests deeper than the limit of {limits.NESTING}"


_OBJECT = values.Observed({str: 1})  # stands for a column in which anything may be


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
class JsonDecoder:
    """Gives each line as a dict of the leaves that the first lines have.

    Attributes:
        steps: The way to each leaf: a key for each object, and `None` for each list.
        known: The keys that rows may have, if all columns are read and none may go unnoticed.
    """

    encoding: str
    schema: Schema
    leaves: tuple[Leaf, ...]
    steps: dict[tuple[str, ...], tuple[Any, ...]]
    known: values.Observed | None

    def options(self) -> Any:
        return [self.encoding, self.known is None, [repr(leaf.fill) for leaf in self.leaves]]

    def with_objects(self, names: Sequence[str]) -> "JsonDecoder":
        """Returns a decoder that gives the named columns as Python lists and dicts."""
        schema, leaves = nested.as_written(self.leaves, names)
        steps = self.steps | {(name,): (name,) for name in names}
        known = self.known and dataclasses.replace(
            self.known, fields=self.known.fields | dict.fromkeys(names, _OBJECT)
        )
        return JsonDecoder(self.encoding, schema, leaves, steps, known)

    def decode(self, records: Fetched, headers: Any, request: ReadRequest) -> list[Column]:
        found, filled, is_long = None, list[Array](), len(request) >= _FEWEST_FOR_ARROW
        is_long &= not any(leaf.spec.dtype is object for leaf in self.leaves)
        if is_long and self._flat:
            found = self._flat.parse(records, filled, request.context.scratch)
        if not found:
            raw = records.strings()
            found = is_long and self._parse_regular(raw, filled := [], request)
            found = found or self._parse(raw, filled := [])
        nested.count_filled(request, filled)
        return request.answer(found)

    @lazy
    def _flat(self) -> Any:
        """The parser for leaves that are all top-level scalars, or else `None`."""
        if any(
            self.steps[f.keys] != f.keys[:1] or not f.keys[0].isprintable() for f in self.leaves
        ):
            return None
        from jaxfeed.readers.text.flat_json import FlatParser

        return FlatParser(self.leaves, self.known is None)

    def _parse_regular(self, raw: list[bytes], filled: list[Array], request: ReadRequest) -> Any:
        """Returns the columns, or `None` if some line is irregular."""
        import pyarrow as pa
        from pyarrow import json as arrow_json

        from jaxfeed.readers.arrow import arrow_values

        data = b"\n".join(raw)
        if data[:1] != b"{" or data.count(b"}\n{") != len(raw) - 1:  # an object might span lines
            return None
        schema = pa.schema(_arrow_type([(self.steps[f.keys], f.spec) for f in self.leaves]))
        unexpected = "error" if self.known else "ignore"
        try:
            pa.array([data], pa.binary()).cast(pa.string())  # refuses what is not UTF-8
            table = arrow_json.read_json(
                pa.py_buffer(data),
                arrow_json.ReadOptions(use_threads=False, block_size=len(data)),
                arrow_json.ParseOptions(schema, unexpected_field_behavior=unexpected),
            )
            table.validate(full=True)
            if len(table) != len(raw):
                return None
            with np.errstate(over="ignore"):
                found = [
                    arrow_values.column(
                        table[f.keys[0]].combine_chunks(), NestedColumn(f, [], filled)
                    )
                    for f in self.leaves
                ]
        except (pa.ArrowException, OverflowError, BadRecordError):
            return None
        if any(_has_special_floats(array, data) for array in columns.buffers(found)):
            return None
        return [columns.take(c, np.arange(len(raw)), request.allocate) for c in found]  # writable

    def _parse(self, raw: list[bytes], filled: list[Array]) -> list[Column]:
        rows = _objects(raw)
        found = [
            values.column(rows, self.steps[f.keys], NestedColumn(f, [], filled))
            for f in self.leaves
        ]
        for number, row in enumerate(rows if self.known else ()):
            if self.known and (key := _unknown_key(row, self.known)) is not None:
                why = (
                    f"it has the key {key!r}, which the first lines lack. Name it in types= and "
                    "nulls= to read it, or list the others in columns="
                )
                raise BadRecordError(number, why)
        return found


def _arrow_type(leaves: list[tuple[tuple[Any, ...], Spec]]) -> Any:
    """Returns the type that holds some leaves, given the steps to each and its spec."""
    import pyarrow as pa

    steps, spec = leaves[0]
    if not steps:
        is_exact = spec.storage.kind in "biu"
        return (
            pa.string() if spec.is_text else pa.from_numpy_dtype(spec.storage if is_exact else "f8")
        )
    children = collections.defaultdict(list)
    for steps, spec in leaves:
        children[steps[0]].append((steps[1:], spec))
    types = {key: _arrow_type(child) for key, child in children.items()}
    return pa.list_(types[None]) if None in types else pa.struct(types)


def _has_special_floats(array: Array, data: bytes) -> bool:
    """The parsers differ on large numbers, on how infinity is spelled, and on the integer -0."""
    if array.dtype.kind in "Obiu":
        return False
    return not (np.abs(array.astype(np.float64)) < 2**53).all() or bool(
        np.signbit(array[array == 0]).any() and re.search(rb"-0(?![.\deE])", data)
    )


def _unknown_key(value: Any, known: values.Observed) -> str | None:
    """Returns the path of a key that `known` has not seen."""
    if type(value) is dict:
        for key, entry in value.items():
            if (shape := known.fields.get(key)) is None:
                return str(key)
            if shape.counts == _OBJECT.counts:  # an object, or a string, which decoding checks
                continue
            if shape.kind is dict and not shape.fields and type(entry) not in (dict, type(None)):
                return str(key)
            if type(entry) in (dict, list) and (inner := _unknown_key(entry, shape)) is not None:
                return f"{key}.{inner}"
    elif type(value) is list and known.entries and known.entries.kind in (dict, list):
        found = (_unknown_key(entry, known.entries) for entry in value)
        return next((key for key in found if key is not None), None)
    return None


def jsonl_format(
    files: Sequence[File],
    encoding: str,
    wanted: Any,
    types: Any,
    nulls: Any,
    objects: Sequence[str] = (),
) -> RecordFormat:
    def decoder(samples: Iterable[Sample], headers: Mapping[str, Header]) -> JsonDecoder:
        seen = _observe(samples := list(samples), path := next(iter(headers)), objects)
        seen.fields |= {name: _OBJECT for name in objects if name in seen.fields}
        if _untyped(seen, wanted, types):
            _observe_untyped(seen, samples)
            framing.warn_of_empty(f"read_jsonl: {path!r}", _untyped(seen, wanted, types), "float64")
        for name in types if isinstance(types, Mapping) else ():
            seen.expect(name)
        available = list(seen.fields)
        names = nested.chosen("read_jsonl", wanted, available, f"the first lines of {path!r}")
        seen.fields = {name: seen.fields.get(name, values.Observed()) for name in names}
        found = [pair for name in names for pair in seen.fields[name].leaves((name,), (name,))]
        steps = {leaf.keys: way for leaf, way in found}
        leaves = values.with_types((leaf for leaf, _ in found), types)
        for leaf in leaves:
            if (extra := len(leaf.spec.shape or ()) - steps[leaf.keys].count(None)) < 0:
                raise SpecError(f"types gives {leaf} {leaf.spec}, but it has more levels of lists.")
            steps[leaf.keys] += (None,) * extra
        schema, ordered = nested.arranged(nested.with_fills(leaves, nulls))
        nested.chosen_objects("read_jsonl", objects, names)
        made = JsonDecoder(encoding, schema, ordered, steps, seen if wanted is None else None)
        return made.with_objects(objects) if objects else made

    encoding = lines.checked_encoding(encoding)
    likely = [file for file in files if file.store is None and file.path.endswith(".json")]
    is_array, sampled = JsonArray(encoding, False).is_array, framing.sampled(files)
    has_arrays = any(thread_map(is_array, sampled + likely, len(sampled)))
    return RecordFormat(
        "read_jsonl", (JsonArray if has_arrays else Lines)(encoding, False), decoder
    )


def _observe(samples: Iterable[Sample], first_path: str, objects: Sequence[str]) -> values.Observed:
    """Bad lines are passed over, so that their errors arrive when they are due."""
    seen, complaint = values.Observed(), None
    for sample in samples:
        for row, line in enumerate(sample.first_records()):
            try:
                values.Observed().add(value := _objects([line])[0])
                seen.add(value)
            except (BadRecordError, RecursionError) as error:
                why = sample.damage.get(str(row), getattr(error, "why", _TOO_DEEP))
                complaint = complaint or f"Record {row} of {sample.path!r}: {why}."
    if not seen.fields or not (objects or any(seen.leaves())):
        complaint = complaint or f"{first_path!r} is empty, or holds only empty objects."
        raise DataError(f"read_jsonl found no columns, so this may not be JSON Lines. {complaint}")
    return seen


def _untyped(seen: values.Observed, wanted: Any, types: Any) -> list[str]:
    """Returns the paths that are read, whose type is neither declared nor seen."""
    names = list(types) if isinstance(types, Mapping) else []
    declared = tuple(f"{own}." for name in names for own in (name, name.replace("/", ".")))
    read = tuple(f"{name}." for name in wanted or seen.fields)
    return [
        p for p in seen.untyped() if f"{p}.".startswith(read) and not f"{p}.".startswith(declared)
    ]


def _observe_untyped(seen: values.Observed, samples: Iterable[Sample]) -> None:
    """Takes from later lines the types that the first lines leave open, and changes no others."""
    later = values.Observed()
    for line in itertools.chain.from_iterable(sample.later_records() for sample in samples):
        with contextlib.suppress(BadRecordError, RecursionError):
            later.add(_objects([line])[0])

    def complete(ours: values.Observed, theirs: values.Observed) -> None:
        if ours.kind is None:
            for field in dataclasses.fields(theirs):
                setattr(ours, field.name, getattr(theirs, field.name))
        for key in ours.fields.keys() & theirs.fields.keys():
            complete(ours.fields[key], theirs.fields[key])
        if ours.entries and theirs.entries:
            complete(ours.entries, theirs.entries)

    complete(seen, later)
