"""The on-disk form of a cached plan, and the source that reads it.

A cache is a folder with `manifest.json` and up to four files for each column `N`:

    N.values   the entries of all rows, end to end; for text, each string's span in N.text
    N.text     the strings, with `str` as UTF-8
    N.offsets  where each row starts in N.values, if the rows differ in shape
    N.shapes   each row's shape, if they differ beyond axis 0

Offsets count slices along axis 0 when there is no N.shapes, and single entries when there is.
"""

from __future__ import annotations

import collections
import dataclasses
import json
import os
import pathlib
from typing import Any

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.plan.contracts.column_source import ColumnSource, ReadRequest
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.readers import sample
from jaxfeed.rows import columns, flat, ragged, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.flat import INT
from jaxfeed.rows.spec import Array, Field, Schema, Spec
from jaxfeed.runtime.context import Context
from jaxfeed.storage import mapping
from jaxfeed.storage.files import File

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SPAN = np.dtype([("start", INT), ("stop", INT)])


def describe_structure(structure: tree.Structure) -> Any:
    name = structure.kind and structure.kind.__name__
    children = list(map(describe_structure, structure.children))
    return {"family": structure.family, "name": name, "keys": structure.keys, "children": children}


def structure_from(described: Any) -> tree.Structure:
    family, keys = described["family"], tuple(described["keys"])
    kinds: dict[str, Any] = {"leaf": None, "dict": dict, "tuple": tuple, "none": type(None)}
    kind = kinds[family] if family in kinds else collections.namedtuple(described["name"], keys)
    return tree.Structure(kind, family, keys, tuple(map(structure_from, described["children"])))


@dataclasses.dataclass(frozen=True, eq=False)
class StoredColumn:
    """`shape` has `None` on the axes on which the stored rows really differ."""

    spec: Spec
    shape: tuple[Any, ...]
    rows: int
    files: dict[str, File]

    def _mapped(self, kind: str, dtype: np.dtype[Any], context: Context) -> Array:
        file = self.files[kind]
        file.check_unchanged()  # users can reach these files
        return mapping.shared(file, context).bytes.view(dtype)

    def read(self, request: ReadRequest) -> Column:
        context, index = request.context, request.index
        values = self._mapped("values", SPAN if self.spec.is_text else self.spec.storage, context)
        found: Column
        if None not in self.shape:
            found = values.reshape(self.rows, *self.shape)
        else:
            offsets = self._mapped("offsets", INT, context)
            rest = () if "shapes" in self.files else self.shape[1:]
            found = ragged.unchecked(values.reshape(offsets[-1], *rest), offsets)
        if "shapes" in self.files:
            shapes = self._mapped("shapes", INT, context).reshape(self.rows, -1)[index]
            if request.lengths:
                return shapes[:, 0]
            found = list(map(np.reshape, columns.take(found, index), shapes))
        else:
            found = request.take_from(found)
        return (
            self._with_text(found, context) if self.spec.is_text and not request.lengths else found
        )

    def _with_text(self, spans: Column, context: Context) -> Column:
        text = self._mapped("text", np.dtype(np.uint8), context)

        def strings(array: Array) -> Array:
            raw = (text[start:stop].tobytes() for start, stop in array.ravel().tolist())
            return flat.decode_text(raw, self.spec).reshape(array.shape)

        if isinstance(spans, list):
            return list(map(strings, spans))
        if isinstance(spans, np.ndarray):
            return strings(spans)
        return ragged.unchecked(strings(spans.values), spans.offsets)


@dataclasses.dataclass(frozen=True, eq=False)
class Cached(ColumnSource):
    """The rows in a cache's folder, which are mapped."""

    name = "cache"
    folder: pathlib.Path
    length: int
    made_from: dict[str, Any]  # the digests of the plan, which are the same on every machine
    schema: Schema
    stored: tuple[StoredColumn, ...]
    labels: tuple[str, ...]

    @classmethod
    def open(cls, folder: pathlib.Path) -> Cached:
        cure = "Delete that folder, and it will be built again."
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["version"] != FORMAT_VERSION:
                raise DataError(
                    f"The cache {str(folder)!r} has format version {manifest['version']!r}, but "
                    f"this jaxfeed reads version {FORMAT_VERSION}. Upgrade jaxfeed, or: {cure}"
                )
            return cls._from_manifest(folder, manifest)
        except DataError:
            raise
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            raise DataError(f"The cache {str(folder)!r} is damaged ({error}). {cure}") from None

    @classmethod
    def _from_manifest(cls, folder: pathlib.Path, manifest: Any) -> Cached:
        fields, stored = [], []
        for number, entry in enumerate(manifest["columns"]):
            spec = Spec(entry["spec"], entry["dtype"])
            files = {k: File(str(folder / f"{number}.{k}"), n) for k, n in entry["files"].items()}
            for file in files.values():
                if (size := os.stat(file.path).st_size) != file.size:
                    raise ValueError(f"{file.path!r} has {size} bytes, not {file.size}")
            fields.append(Field("", spec, entry["guessed"]))
            stored.append(StoredColumn(spec, tuple(entry["shape"]), manifest["rows"], files))
        schema = Schema.of(structure_from(manifest["structure"]).build(fields))
        labels = tuple(manifest.get("labels", ()))
        return cls(folder, manifest["rows"], manifest["digests"], schema, tuple(stored), labels)

    def read(self, request: ReadRequest) -> list[Column]:
        return [self.stored[number].read(request) for number in request.wanted(len(self.stored))]

    def labels_given(self) -> tuple[str, ...]:
        return self.labels

    def knows_lengths(self, column: int) -> bool:
        return True

    def describe(self, row: int) -> str:
        return f"row {row} of the cache {str(self.folder)!r}"

    def fingerprint(self) -> Fingerprint:
        data = sample.fingerprint(self, rows=4)
        return Fingerprint(lengths=self.length, versions=self.made_from, data=data)

    def value_key(self, is_portable: bool) -> Any:
        return self.folder.name
