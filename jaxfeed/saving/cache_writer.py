"""Computes a plan once and stores its rows. `saving/cache.py` describes the format."""

import contextlib
import hashlib
import json
import os
import pathlib
import threading
import time
import uuid
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from jaxfeed import watchdog
from jaxfeed.errors import SpecError
from jaxfeed.plan.node import Node
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Tally, Traversal
from jaxfeed.plan.streams.windows import FALLBACK_WINDOW, open_cursor
from jaxfeed.rows import columns, flat
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array, Field, dtype_name
from jaxfeed.runtime import lifetime
from jaxfeed.runtime.executors import Threads
from jaxfeed.saving import cache, identity
from jaxfeed.storage import urls, writing
from jaxfeed.storage.paths import Path

_BOUND = "bound.json"  # hashes of the objects that the folder's name does not cover
_ROWS_AT_ONCE = 1 << 20


def cached(plan: Node, path: Path, version: str | None) -> cache.Cached:
    """Opens the plan's folder under `path`, building it first if it is not there."""
    if plan.length == ENDLESS:
        raise SpecError("cache needs a plan that ends, but this one does not. Cache, then repeat.")
    if "://" in (path := os.fspath(path).removeprefix("file://")):
        raise SpecError(
            f"cache was given the URL {urls.redacted(path)!r}, but it maps its files from a disk. "
            "Pass a local or mounted folder."
        )
    bound = identity.bound_hashes(plan, "cache", version)
    key = json.dumps([plan.digests(ENDLESS), identity.value_keys(plan, False)])
    root = pathlib.Path(os.path.abspath(os.path.expanduser(path)))
    folder = root / hashlib.blake2b(key.encode(), digest_size=8).hexdigest()
    if writing.is_whole(folder) and _is_stale(folder, bound):  # other plans may be reading it
        key += json.dumps(bound)
        folder = root / hashlib.blake2b(key.encode(), digest_size=8).hexdigest()
    if not writing.is_whole(folder):
        partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.partial")
        with (
            writing.explain_errors(
                f"building the cache {str(folder)!r}", "give cache another path"
            ),
            writing.atomically(partial, folder),
        ):
            (partial / _BOUND).write_text(json.dumps(bound))
            _write(plan, partial)
    return cache.Cached.open(folder)


def _is_stale(folder: pathlib.Path, bound: Mapping[str, str | None]) -> bool:
    """A folder from an earlier release is taken to be of this plan, and is marked so."""
    stored = {}
    with contextlib.suppress(OSError, ValueError):
        stored = json.loads((folder / _BOUND).read_bytes())
    if identity.changes(stored, bound):
        return True
    if identity.INPUTS not in stored:
        with contextlib.suppress(OSError):
            writing.replace_file(folder / _BOUND, json.dumps(bound).encode())
    return False


def _write(plan: Node, folder: pathlib.Path) -> None:
    identity.check_storable(plan.schema, "cache")
    schema, run, rows = plan.schema, Run(Threads(), plan), 0
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: run.close(lifetime.deadline()))
        writers = [_Writer(f, folder / str(n), stack) for n, f in enumerate(schema.fields)]
        cursor = open_cursor(plan, Traversal(run, Tally()), None)
        wait = stack.enter_context(watchdog.waiting_for("the next rows to cache"))
        wait.thread = threading.get_ident()
        while ready := cursor.ready(FALLBACK_WINDOW):
            wait.since = time.perf_counter()
            for writer, column in zip(writers, tables.values(cursor.take(ready)), strict=True):
                writer.add(column)
            rows += ready
    manifest = {
        "version": cache.FORMAT_VERSION,
        "rows": rows,
        "digests": plan.digests(ENDLESS),
        "structure": cache.describe_structure(schema.structure),
        "columns": [writer.finish(rows) for writer in writers],
        "labels": plan.traits.labels,
    }
    (folder / cache.MANIFEST).write_text(json.dumps(manifest, indent=1))


class _Writer:
    def __init__(self, field: Field, stem: pathlib.Path, stack: contextlib.ExitStack) -> None:
        self._field, self._stem, self._rank = field, stem, len(field.spec.shape or ())
        kinds = ["values", "shapes", *["text"] * field.spec.is_text]
        self._files: dict[str, BinaryIO] = {
            kind: stack.enter_context(self._path(kind).open("wb")) for kind in kinds
        }
        self._first: Array | None = None
        self._varies = np.zeros(self._rank, bool)

    def _path(self, kind: str) -> pathlib.Path:
        return self._stem.with_suffix(f".{kind}")

    def add(self, column: Column) -> None:
        shapes = columns.shapes(column, self._rank)
        self._first = shapes[0] if self._first is None else self._first
        self._varies |= (shapes != self._first).any(axis=0)
        self._files["shapes"].write(shapes.astype(flat.INT).tobytes())
        values = flat.flatten(column)
        if self._field.spec.is_text:
            text, values = flat.encode_text(values)
            values += self._files["text"].tell()
            self._files["text"].write(text)
        self._files["values"].write(values.tobytes())

    def finish(self, rows: int) -> dict[str, Any]:
        """Keeps only the files that the rows turned out to need, and describes the column."""
        if self._varies.any():
            self._write_offsets(rows, axes=self._rank if self._varies[1:].any() else 1)
        if not self._varies[1:].any():
            self._path("shapes").unlink()
        first = [0] * self._rank if self._first is None else self._first.tolist()
        paths = {kind: self._path(kind) for kind in ("values", "text", "offsets", "shapes")}
        return {
            "dtype": dtype_name(self._field.spec.dtype),
            "spec": self._field.spec.shape,
            "guessed": self._field.is_inferred,
            "shape": [None if varies else n for n, varies in zip(first, self._varies, strict=True)],
            "files": {kind: path.stat().st_size for kind, path in paths.items() if path.exists()},
        }

    def _write_offsets(self, rows: int, axes: int) -> None:
        with self._path("shapes").open("rb") as source, self._path("offsets").open("wb") as out:
            total = np.zeros(1, flat.INT)
            out.write(total.tobytes())
            for _ in range(0, rows, _ROWS_AT_ONCE):
                shapes = np.fromfile(source, flat.INT, _ROWS_AT_ONCE * self._rank)
                total = total[-1] + shapes.reshape(-1, self._rank)[:, :axes].prod(axis=1).cumsum()
                out.write(total.astype(flat.INT).tobytes())
