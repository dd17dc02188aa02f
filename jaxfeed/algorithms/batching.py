"""Turns columns of rows into columns of batches."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms import options, rules
from jaxfeed.algorithms.options import Padding
from jaxfeed.algorithms.rules import FirstShapes, Rule
from jaxfeed.algorithms.share import Share
from jaxfeed.errors import SpecError
from jaxfeed.metering import spans
from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array, Field, Schema, Shape, Spec


class RowError(Exception):
    """Carries the error of one row to the caller, who knows where that row came from."""

    def __init__(self, row: int, error: Exception) -> None:
        self.row, self.error = row, error


@dataclasses.dataclass
class BatchLayout:
    """Which rows go into which batch.

    Attributes:
        sizes: The rows that each batch takes.
        batch_sizes: The rows that each batch has, which is more if it is filled with zero rows.
        order: The rows in the order taken, if that is not their own.
        widths: Each batch's width, if it is not simply the smallest that fits.
        longest: By field, each batch's greatest size on each axis, if other rows than these count.
    """

    sizes: Array
    batch_sizes: Array
    order: Array | None = None
    widths: Array | None = None
    longest: dict[int, Array] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def edges(self) -> Array:
        return ragged.offsets_of(self.sizes)

    @functools.cached_property
    def is_filled(self) -> bool:
        return self.sizes.tobytes() != self.batch_sizes.tobytes()

    def ordered(self, per_row: Array) -> Array:
        return per_row if self.order is None else per_row[self.order]

    def rows_of(self, batch: int) -> Array:
        return self.ordered(np.arange(self.edges[-1]))[self.edges[batch] : self.edges[batch + 1]]

    def shared(self, share: Share) -> tuple[BatchLayout, Array]:
        """Returns the cuts of a share of each batch, and its rows, counted through the batches."""
        rows = {height: share.rows(height) for height in set(self.batch_sizes.tolist())}
        mine = [rows[height] for height in self.batch_sizes.tolist()]
        real = [own[: own.searchsorted(size)] for own, size in zip(mine, self.sizes, strict=True)]
        sizes, batch_sizes = (np.array(list(map(len, each))) for each in (real, mine))
        places = np.concatenate(real) + np.repeat(self.edges[:-1], sizes)
        return BatchLayout(sizes, batch_sizes, None, self.widths, self.longest), places

    def places(self, starts: Array, strides: Array | int) -> Array:
        """Returns where each row goes, given where each batch starts and how far its rows lie."""
        strides = np.broadcast_to(strides, self.sizes.shape)
        first = np.repeat(starts - self.edges[:-1] * strides, self.sizes)
        places: Array = first + np.arange(self.edges[-1]) * np.repeat(strides, self.sizes)
        return places


class BuiltBatches(NamedTuple):
    columns: list[Column]
    truncated: Array  # the rows that were cut


class BatchBuilder:
    """Checks rows against the rules, pads them, and adds `<name>_length` and `valid`.

    Args:
        padding: `None` for plain batches.
        cure: What to do about a row whose shape differs where it may not.

    Attributes:
        inputs: For each field of a batch, the field of the rows that it comes from, or -1.
        limited: The padded fields that a row can be too long for.
        to_longest: The fields that are padded to the longest in the batch.
        sized_by_batch: Those, and the fields that take one of the widths.
    """

    def __init__(
        self,
        schema: Schema,
        padding: Padding | None,
        first_shapes: FirstShapes,
        valid: bool = False,
        cure: str = "Use padded_batch, bucket or pack, or crop the rows in a map.",
    ) -> None:
        self._rows, self._valid = schema, valid
        self.padding = padding or Padding()
        if padding is None:
            self.rules, self._cure = rules.unpadded(schema, first_shapes), cure
        else:
            self.rules = rules.padded(schema, padding, functools.cache(first_shapes))
            self._cure = "To pad it, give that field a shape of its own in pad_to, or a spec=."
        padded = {
            n: rule.target or () for n, rule in enumerate(self.rules) if rule.axis is not None
        }
        self.pads = bool(padded)
        self.limited = [n for n, target in padded.items() if set(target) - {None}]
        self.to_longest = [n for n, target in padded.items() if None in target]
        self.sized_by_batch = [n for n in padded if n in self.to_longest or self.rules[n].bucketed]
        self._tags = [field.tag for field in self.schema(None).fields]
        self.inputs: list[int] = [number for number, _ in self._tags]

    def for_shares(self, shares: Sequence[Share], axis: int) -> BatchBuilder:
        """Returns the builder of stacks whose batches hold only a share of their rows."""
        builder = copy.copy(self)
        builder.rules = [
            dataclasses.replace(rule, target=share.narrowed(rule.target or (), axis))
            for rule, share in zip(self.rules, shares, strict=True)
        ]
        return builder

    def trailing(self, number: int) -> Shape:
        """Returns the sizes that every row of a padded field has after its first axis."""
        rule = self.rules[number]
        target = rule.target or ()
        declared = rule.field.spec.shape or (None,) * (len(target) + 1)
        return tuple(target[n] if n in rule.exact else size for n, size in enumerate(declared))[1:]

    def no_rows(self, number: int) -> Column:
        rule = self.rules[number]
        return columns.empty(Spec(rule.target, rule.field.spec.dtype))

    def schema(self, rows: int | None, width: int | None = None) -> Schema:
        """Returns the schema of batches of `rows` rows; `None` leaves that, or the width, free."""
        widths = self.padding.widths or ()
        width = widths[0] if len(widths) == 1 else width
        schema = self._rows.with_shapes(_batch_shape(rule, rows, width) for rule in self.rules)
        measured = [
            n for n, r in enumerate(self.rules) if self.padding.lengths and r.axis is not None
        ]
        added = {number: {"_length": Spec((rows,), np.int32)} for number in measured}
        schema = schema.with_siblings(added, "lengths=True")
        if self._valid:
            valid = Field("", Spec((rows,), bool), tag=(-1, "valid"))
            schema = schema.extended({"valid": valid}, 'remainder="pad"')
        return schema

    def shapes_of(self, rows: int | None, width: int | None = None) -> tuple[Shape | None, ...]:
        return tuple(field.spec.shape for field in self.schema(rows, width).fields)

    def item_shapes(self, batch_sizes: Sequence[int | None]) -> list[tuple[Shape | None, ...]]:
        widths = self.padding.widths or (None,)
        return [self.shapes_of(rows, width) for rows in batch_sizes for width in widths]

    def measure(self, found: Sequence[Column | None]) -> list[Array | None]:
        """Returns the shape of each row of each padded field, having checked the other axes."""
        measured: list[Array | None] = []
        for rule, column in zip(self.rules, found, strict=True):
            assert rule.target is not None
            if column is None:
                measured.append(None)
                continue
            plain = rule.axis is None and isinstance(column, np.ndarray)
            if not (plain and columns.row_shape(column, 0) == rule.target):
                self._check_exact(rule, column)
            measured.append(None if rule.axis is None else columns.shapes(column, len(rule.target)))
        return measured

    def _check_exact(self, rule: Rule, column: Column) -> None:
        assert rule.target is not None
        wanted = [size if axis in rule.exact else None for axis, size in enumerate(rule.target)]
        if (row := columns.first_misfit(column, Spec(wanted, bool))) is not None:
            message = (
                f"row{rule.field.path} has shape {columns.row_shape(column, row)}, but the first "
                f"row has {tuple(wanted)}. {self._cure}"
            )
            raise RowError(row, SpecError(message))

    def overlong(self, measured: Sequence[Array | None], refuse: bool) -> Array:
        """Returns the rows that exceed a target. With `refuse`, the first one raises."""
        found: list[tuple[Array, SpecError]] = []
        for rule, shapes in zip(self.rules, measured, strict=True):
            for axis, limit in enumerate(() if shapes is None else rule.target or ()):
                if (
                    limit is not None
                    and shapes is not None
                    and shapes[:, axis].max(initial=0) > limit
                ):
                    option = "the last width" if rule.bucketed else "pad_to"
                    rows = np.flatnonzero(shapes[:, axis] > limit)
                    size = int(shapes[rows[0], axis])
                    found.append(
                        (rows, options.overlong_error(rule.field, size, limit, axis, option))
                    )
        if found and refuse:
            rows, error = min(found, key=lambda pair: int(pair[0][0]))
            raise RowError(int(rows[0]), error)
        return functools.reduce(np.union1d, (rows for rows, _ in found), np.empty(0, np.int64))

    def bucket_lengths(self, measured: Sequence[Array | None]) -> Array:
        """Returns the width that each row needs, up to the last."""
        assert self.padding.widths is not None
        pairs = zip(self.rules, measured, strict=True)
        lengths = [shapes[:, r.axis] for r, shapes in pairs if r.bucketed and shapes is not None]
        needed: Array = np.minimum(functools.reduce(np.maximum, lengths), self.padding.widths[-1])
        return needed

    def fitted(self, layout: BatchLayout, measured: Sequence[Array | None]) -> BatchLayout:
        """Returns the cuts with the widths and the longest sizes that these rows give them."""
        widths, longest = layout.widths, dict(layout.longest)
        if self.padding.widths and widths is None:
            choices = np.array(self.padding.widths)
            widths = choices[choices.searchsorted(_longest(self.bucket_lengths(measured), layout))]
        for number in self.to_longest:
            if number not in longest and (shapes := measured[number]) is not None:
                longest[number] = _longest(shapes, layout)
        return BatchLayout(layout.sizes, layout.batch_sizes, layout.order, widths, longest)

    def build(
        self,
        found: Sequence[Column | None],
        layout: BatchLayout,
        allocate: Allocate,
        measured: Sequence[Array | None] | None = None,
        wanted: Sequence[int] | None = None,
    ) -> BuiltBatches:
        """Returns the batches. Raises `RowError` for the first row that cannot be put in one.

        If only the numbered fields are `wanted`, the columns that they do not need may be `None`.
        """
        measured = self.measure(found) if measured is None else measured
        truncated = self.overlong(measured, refuse=self.padding.overlong != "truncate")
        layout = self.fitted(layout, measured) if self.sized_by_batch else layout
        made: dict[Any, Column] = {}
        for number, (rule, column) in enumerate(zip(self.rules, found, strict=True)):
            if column is None:
                continue
            if (shapes := measured[number]) is None:
                assert rule.target is not None
                dense = columns.as_dense(column, tuple(size or 0 for size in rule.target))
                made[number, ""] = _stacked(dense, layout, rule.fill, allocate)
                continue
            targets = self._targets(number, layout)
            made[number, ""] = _padded(column, shapes, targets, rule, layout, allocate)
            if self.padding.lengths:
                assert rule.axis is not None and rule.target is not None
                lengths, limit = shapes[:, rule.axis].astype(np.int32), rule.target[rule.axis]
                lengths = lengths if limit is None else np.minimum(lengths, limit)
                made[number, "_length"] = _stacked(lengths, layout, 0, allocate)
        if self._valid:
            made[-1, "valid"] = _stacked(np.ones(layout.edges[-1], bool), layout, False, allocate)
        tags = self._tags if wanted is None else [self._tags[number] for number in wanted]
        return BuiltBatches([made[tag] for tag in tags], truncated)

    def _targets(self, number: int, layout: BatchLayout) -> Array:
        """Returns the padded shape of a row of each batch."""
        rule = self.rules[number]
        targets = np.empty((len(layout.sizes), len(rule.target or ())), np.int64)
        multiple = self.padding.pad_multiple
        for axis, size in enumerate(rule.target or ()):
            if layout.widths is not None and rule.bucketed and axis == rule.axis:
                targets[:, axis] = layout.widths
            elif size is None:
                step = multiple if axis == rule.axis else 1
                targets[:, axis] = -(-layout.longest[number][:, axis] // step) * step
            else:
                targets[:, axis] = size
        return targets


def _batch_shape(rule: Rule, rows: int | None, width: int | None) -> Shape | None:
    if rule.target is None:
        return None
    sizes = enumerate(rule.target)
    return rows, *(width if rule.bucketed and axis == rule.axis else size for axis, size in sizes)


def _longest(sizes: Array, layout: BatchLayout) -> Array:
    return np.maximum.reduceat(layout.ordered(sizes), layout.edges[:-1])


def _stacked(rows: Array, layout: BatchLayout, fill: Any, allocate: Allocate) -> Column:
    """Returns rows of one shape as batches: a view, unless they must be moved or filled."""
    batch_sizes = layout.batch_sizes.tolist()
    if layout.is_filled:
        out = allocate((sum(batch_sizes), *rows.shape[1:]), rows.dtype)
        out[...] = fill
        out[layout.places(ragged.offsets_of(batch_sizes)[:-1], 1)] = layout.ordered(rows)
        rows = out
    elif layout.order is not None:
        shape = (len(layout.order), *rows.shape[1:])
        rows = columns.gather(rows, layout.order, allocate(shape, rows.dtype))
    if min(batch_sizes) == max(batch_sizes):
        return rows.reshape(len(batch_sizes), batch_sizes[0], *rows.shape[1:])
    return ragged.unchecked(rows, ragged.offsets_of(batch_sizes))


def _padded(
    column: Column,
    shapes: Array,
    targets: Array,
    rule: Rule,
    layout: BatchLayout,
    allocate: Allocate,
) -> Column:
    """Returns the padded batches, which lie end to end in one allocation."""
    wholes = [(h, *t) for h, t in zip(layout.batch_sizes.tolist(), targets.tolist(), strict=True)]
    edges = ragged.offsets_of(layout.batch_sizes * targets.prod(axis=1)).tolist()
    out = allocate((edges[-1],), rule.field.spec.storage)
    alike = len(set(wholes)) == 1
    batches: Any = (
        out.reshape(len(wholes), *wholes[0])
        if alike
        else [out[a:b].reshape(s) for a, b, s in zip(edges, edges[1:], wholes, strict=False)]
    )
    flat = None if isinstance(column, list) else columns.as_ragged(column)
    if spans.is_metered():
        limits = np.repeat(targets, layout.sizes, axis=0)
        real = np.minimum(layout.ordered(shapes), limits).prod(axis=1).sum()
        spans.note(slots=out.size, real_slots=int(real))
    rest = None if flat is None else columns.runs(flat)[0].shape[1:]
    if out.size and flat is not None and (targets[:, 1:] == rest).all():
        _fill_runs(flat, targets[:, 0], layout, out.reshape(-1, *(rest or ())), rule.fill)
    elif out.size:
        out.fill(rule.fill)
        rows = iter(layout.ordered(np.arange(len(column))).tolist())
        for batch, size in zip(batches, layout.sizes.tolist(), strict=True):
            for slot in batch[:size]:
                row = next(rows)
                corner = tuple(map(slice, np.minimum(shapes[row], slot.shape).tolist()))
                slot[corner] = column[row][corner]
    result: Column = batches
    return result


def _fill_runs(rows: Ragged, widths: Array, layout: BatchLayout, out: Array, fill: Any) -> None:
    places = layout.places(ragged.offsets_of(layout.batch_sizes * widths)[:-1], widths)
    sizes = np.minimum(layout.ordered(rows.lengths), np.repeat(widths, layout.sizes))
    source, starts = columns.runs(rows)
    columns.pad_runs(source, layout.ordered(starts), out, places, sizes, fill)
