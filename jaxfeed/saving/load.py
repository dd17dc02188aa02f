"""`jf.load`: finds the shards of a saved plan, and reads their rows in any order."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import DataError, MissingFileError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ColumnSource, ReadRequest
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.rows import flat, ragged
from jaxfeed.rows.columns import Column, LazyRagged
from jaxfeed.rows.indices import locate
from jaxfeed.rows.spec import Array, Field, Schema, Spec, loosened
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.saving import cache, save_format
from jaxfeed.storage import stores
from jaxfeed.storage.folders import Folder
from jaxfeed.storage.pages import CheckedPages, Paged
from jaxfeed.storage.ranges import Fetched

_MOST_NAMED = 5


def read_plan(folder: Folder, sizes: Mapping[str, int]) -> dict[str, Any]:
    plan = save_format.unsealed(folder.file(save_format.PLAN, sizes[save_format.PLAN]))
    if plan["version"] != save_format.FORMAT_VERSION:
        raise DataError(
            f"{folder.path!r} was saved in format version {plan['version']!r}, but this jaxfeed "
            f"reads version {save_format.FORMAT_VERSION}. Upgrade jaxfeed."
        )
    return plan


def finished_shards(
    folder: Folder, sizes: Mapping[str, int], task: int, identity: str
) -> list[Any]:
    """Returns the descriptions of a task's shards, up to the first that is not whole."""
    found: list[Any] = []
    while (name := f"{save_format.stem(task, len(found))}.json") in sizes and not is_done(found):
        shard = save_format.unsealed(folder.file(name, sizes[name]))
        if shard["identity"] != identity or not _is_there(shard, sizes):
            break
        found.append(shard)
    return found


def is_done(shards: Sequence[Any]) -> bool:
    return bool(shards) and shards[-1]["is_last"]


def _is_there(shard: Any, sizes: Mapping[str, int]) -> bool:
    return not shard["rows"] or sizes.get(f"{shard['name']}.npz") == shard["bytes"]


def by_task(folder: Folder, sizes: Mapping[str, int], plan: Any) -> list[list[Any]]:
    def of_task(task: int) -> list[Any]:
        return finished_shards(folder, sizes, task, plan["identity"])

    most = len(sizes) + _MOST_NAMED  # with more tasks than files, some of these are missing
    return thread_map(of_task, range(min(plan["tasks"], most)), stores.CONNECTIONS)


def _all_shards(folder: Folder, sizes: Mapping[str, int], plan: Any) -> list[Any]:
    if save_format.ALL_SHARDS in sizes:
        listed = save_format.unsealed(
            folder.file(save_format.ALL_SHARDS, sizes[save_format.ALL_SHARDS])
        )
        is_whole = all(_is_there(shard, sizes) for shard in listed["shards"])
        if is_whole and listed["identity"] == plan["identity"]:
            return list(listed["shards"])
    tasks = by_task(folder, sizes, plan)
    if missing := [
        save_format.stem(n, len(each)) for n, each in enumerate(tasks) if not is_done(each)
    ]:
        others = len(missing) + plan["tasks"] - len(tasks) - _MOST_NAMED
        more = f" and {others:,} more" * (others > 0)
        raise DataError(
            f"The save in {folder.path!r} is unfinished: it lacks "
            f"{', '.join(missing[:_MOST_NAMED])}{more}. Wait for its other parts, or run it again: "
            "it keeps what is done."
        )
    return list(itertools.chain.from_iterable(tasks))


@dataclasses.dataclass(frozen=True, eq=False)
class Saved(ColumnSource):
    """The rows of a finished save.

    Attributes:
        shapes: For each field, the rows' shape, with `None` on the axes on which they differ.
        places: For each array, such as "0.values", where its data starts in each shard.
        counts: What was left out or changed while the rows were computed, for `stats()`.
    """

    name = "load"

    identity: str
    schema: Schema
    starts: Array
    shards: tuple[Paged, ...]
    shapes: tuple[Any, ...]
    places: dict[str, Array]
    counts: Mapping[str, int]
    labels: tuple[str, ...]

    @classmethod
    def open(cls, folder: Folder) -> Saved:
        if save_format.PLAN not in (sizes := folder.sizes()):
            raise MissingFileError(
                f"{folder.path!r} has no {save_format.PLAN}, so nothing has been saved there. "
                "Pass the path that was given to save."
            )
        plan = read_plan(folder, sizes)
        shards, counts = [], collections.Counter(plan["counts"])
        for shard in _all_shards(folder, sizes, plan):
            counts.update(shard["counts"])
            shards += [shard] * (shard["rows"] > 0)
        fields = [Field("", Spec(c["shape"], c["dtype"]), c["guessed"]) for c in plan["columns"]]
        shapes = zip(*(map(tuple, shard["shapes"]) for shard in shards), strict=True)
        arrays = shards[0]["arrays"] if shards else ()
        return cls(
            plan["identity"],
            Schema.of(cache.structure_from(plan["structure"]).build(fields)),
            ragged.offsets_of([shard["rows"] for shard in shards]),
            tuple(
                Paged(
                    folder.file(f"{s['name']}.npz", s["bytes"]),
                    s["covered"],
                    s["checksums_at"],
                    s.get("seal"),
                )
                for s in shards
            ),
            tuple(functools.reduce(loosened, each) for each in shapes),
            {name: np.array([shard["arrays"][name] for shard in shards]) for name in arrays},
            counts,
            tuple(plan.get("labels", ())),
        )

    @lazy
    def length(self) -> int:
        return int(self.starts[-1])

    def left_out(self) -> dict[str, int]:
        return dict(self.counts)

    def labels_given(self) -> tuple[str, ...]:
        return self.labels

    def knows_lengths(self, column: int) -> bool:
        return True

    def describe(self, row: int) -> str:
        path, number = self.place_of(row)
        return f"row {number} of {path!r}"

    def place_of(self, row: int) -> tuple[str, int]:
        (shard,), (number,) = locate(self.starts, np.array([row]))
        return self.shards[shard].file.path, int(number)

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(lengths=self.length, versions=self.identity)

    def read(self, request: ReadRequest) -> list[Column]:
        shard_of, rows = locate(self.starts, request.index)
        wanted = request.wanted(len(self.shapes))
        return [self._column(number, shard_of, rows, request) for number in wanted]

    def _column(self, number: int, shard_of: Array, rows: Array, request: ReadRequest) -> Column:
        spec, shape = self.schema.fields[number].spec, self.shapes[number]
        checked = request.context.resource(self, lambda: CheckedPages(self.shards), lasting=True)

        def fetch(kind: str, shards: Array, starts: Array, sizes: Array) -> Fetched:
            starts = self.places[f"{number}.{kind}"].take(shards) + starts
            return checked.fetch(shards, starts, sizes, request.context)

        def integers(kind: str, stride: int, count: int) -> Array:
            found = fetch(kind, shard_of, rows * (8 * stride), np.full_like(rows, 8 * count))
            return found.joined(np.empty).values.view(flat.INT).reshape(len(rows), count)

        if None not in shape:
            first, counts = rows * math.prod(shape), np.full_like(rows, math.prod(shape))
            shapes = np.broadcast_to(np.array(shape, np.int64), (len(rows), len(shape)))
        else:
            edges = integers("offsets", 1, 2)
            first, counts = edges[:, 0], edges[:, 1] - edges[:, 0]
            shapes = integers("shapes", *[len(shape)] * 2) if len(shape) > 1 else counts[:, None]
        if request.lengths:
            return shapes[:, 0].copy()
        width = 16 if spec.is_text else spec.storage.itemsize
        values = fetch("values", shard_of, first * width, counts * width)
        if (
            request.borrows
            and shape == (None,)
            and not spec.is_text
            and (rows_in_place := _borrowed(values, spec.storage))
        ):
            return rows_in_place
        entries = values.joined(np.empty if spec.is_text else request.allocate).values
        if not spec.is_text:
            return flat.rebuild(entries.view(spec.storage), shape, shapes)
        starts, stops = entries.view(flat.INT).reshape(-1, 2).T
        raw: list[Any] = []
        if len(starts):
            raw = fetch("text", shard_of.repeat(counts), starts, stops - starts).strings()
        return flat.rebuild(flat.decode_text(raw, spec), shape, shapes)


def _borrowed(values: Fetched, dtype: np.dtype[Any]) -> LazyRagged | None:
    """Returns vectors where they lie, if all are aligned for their dtype."""
    if (values.addresses % dtype.itemsize).any():
        return None
    data, edges = values.in_one_array()
    edges //= dtype.itemsize
    rows = object.__new__(LazyRagged)
    rows.source, rows.starts = data.view(dtype), edges[:, 0].copy()
    rows.offsets = ragged.offsets_of(edges[:, 1] - edges[:, 0])
    return rows
