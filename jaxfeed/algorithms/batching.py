"""Builds batches from columns of rows: checks their shapes, pads them and stacks them."""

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
from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array, Field, Schema, Shape, Spec
from jaxfeed.runtime import spans


class RowError(Exception):
    """Carries the error of one row to the caller, who knows where that row came from."""

    def __init__(self, row: int, error: Exception) -> None:
        self.row, self.error = row, error


@dataclasses.dataclass
class BatchLayout:
    """Which rows go into which batch.

    Attributes:
        sizes: The number of real rows in each batch.
        batch_sizes: The size of each batch, which exceeds `sizes` if filler rows complete it.
        order: The rows' indices in the order in which batches take them, or `None` for in order.
        widths: Each batch's width. If `None`, each takes the smallest width that fits.
        longest: By field number, each batch's greatest size on each axis. A host that holds only a
            share is given this, because the other hosts' rows count too.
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
    def has_filler_rows(self) -> bool:
        return self.sizes.tobytes() != self.batch_sizes.tobytes()

    def ordered(self, per_row: Array) -> Array:
        return per_row if self.order is None else per_row[self.order]

    def rows_of(self, batch: int) -> Array:
        return self.ordered(np.arange(self.edges[-1]))[self.edges[batch] : self.edges[batch + 1]]

    def shared(self, share: Share) -> tuple[BatchLayout, Array]:
        """Returns the layout of a host's share, and the indices of its rows in taken order."""
        rows_by_size = {
            batch_size: share.rows(batch_size) for batch_size in set(self.batch_sizes.tolist())
        }
        held = [rows_by_size[batch_size] for batch_size in self.batch_sizes.tolist()]
        real = [
            held_rows[: held_rows.searchsorted(size)]
            for held_rows, size in zip(held, self.sizes, strict=True)
        ]
        sizes, batch_sizes = (np.array(list(map(len, each))) for each in (real, held))
        places = np.concatenate(real) + np.repeat(self.edges[:-1], sizes)
        return BatchLayout(sizes, batch_sizes, None, self.widths, self.longest), places

    def places(self, starts: Array, strides: Array | int) -> Array:
        """Returns each row's output position, given each batch's start and its row stride."""
        strides = np.broadcast_to(strides, self.sizes.shape)
        first = np.repeat(starts - self.edges[:-1] * strides, self.sizes)
        places: Array = first + np.arange(self.edges[-1]) * np.repeat(strides, self.sizes)
        return places


class BuiltBatches(NamedTuple):
    """Columns with one entry for each batch, and the indices of the rows that were truncated."""

    columns: list[Column]
    truncated: Array


class BatchBuilder:
    """Checks rows against the rules, pads them, and adds the fields `<name>_length` and `valid`.

    Args:
        padding: The padding options, or `None` for plain batches.
        valid: Whether to add `valid`, which tells real rows from filler rows.
        cure: The advice in the error for a row of the wrong shape in a plain batch.

    Attributes:
        inputs: For each field of a batch, the number of the row field that it comes from, or -1.
        limited: The padded fields that have a maximum size.
        to_longest: The fields that are padded to the longest row in the batch.
        sized_by_batch: The fields whose shape depends on the batch: `to_longest` and the bucketed.
    """

    def __init__(
        self,
        schema: Schema,
        padding: Padding | None,
        first_shapes: FirstShapes,
        valid: bool = False,
        cure: str = "Use padded_batch, bucket or pack, or crop the rows in a map.",
    ) -> None:
        self._row_schema, self._adds_valid = schema, valid
        schema.require_arrays()
        self.padding = padding or Padding()
        if padding is None:
            self.rules, self._remedy = rules.unpadded(schema, first_shapes), cure
        else:
            self.rules = rules.padded(schema, padding, functools.cache(first_shapes))
            self._remedy = "To pad it, give that field a shape of its own in pad_to, or a spec=."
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
        """Returns a builder that stacks batches which hold only a share of their rows."""
        builder = copy.copy(self)
        builder.rules = [
            dataclasses.replace(rule, target=share.local_shape(rule.target or (), axis))
            for rule, share in zip(self.rules, shares, strict=True)
        ]
        return builder

    def trailing(self, number: int) -> Shape:
        """Returns the sizes that every row of a padded field has after its first axis."""
        rule = self.rules[number]
        target = rule.target or ()
        declared = rule.field.spec.shape or (None,) * (len(target) + 1)
        return tuple(target[n] if n in rule.exact else size for n, size in enumerate(declared))[1:]

    def empty_column(self, number: int) -> Column:
        rule = self.rules[number]
        return columns.empty(Spec(rule.target, rule.field.spec.dtype))

    def schema(self, rows: int | None, width: int | None = None) -> Schema:
        """Returns the schema of a batch. `None` leaves the batch size or the width free."""
        widths = self.padding.widths or ()
        width = widths[0] if len(widths) == 1 else width
        schema = self._row_schema.with_shapes(
            _batch_shape(rule, rows, width) for rule in self.rules
        )
        measured = [
            n for n, r in enumerate(self.rules) if self.padding.lengths and r.axis is not None
        ]
        added = {number: {"_length": Spec((rows,), np.int32)} for number in measured}
        schema = schema.with_siblings(added, "lengths=True")
        if self._adds_valid:
            valid = Field("", Spec((rows,), bool), tag=(-1, "valid"))
            schema = schema.extended({"valid": valid}, 'remainder="pad"')
        return schema

    def shapes_of(self, rows: int | None, width: int | None = None) -> tuple[Shape | None, ...]:
        return tuple(field.spec.shape for field in self.schema(rows, width).fields)

    def item_shapes(self, batch_sizes: Sequence[int | None]) -> list[tuple[Shape | None, ...]]:
        widths = self.padding.widths or (None,)
        return [self.shapes_of(rows, width) for rows in batch_sizes for width in widths]

    def measure(self, row_columns: Sequence[Column | None]) -> list[Array | None]:
        """Checks the unpadded axes, and returns the row shapes of each padded field."""
        measured: list[Array | None] = []
        for rule, column in zip(self.rules, row_columns, strict=True):
            assert rule.target is not None
            if column is None:
                measured.append(None)
                continue
            is_dense = rule.axis is None and isinstance(column, np.ndarray)
            if not (is_dense and columns.row_shape(column, 0) == rule.target):
                self._check_exact(rule, column)
            measured.append(None if rule.axis is None else columns.shapes(column, len(rule.target)))
        return measured

    def _check_exact(self, rule: Rule, column: Column) -> None:
        assert rule.target is not None
        wanted = [size if axis in rule.exact else None for axis, size in enumerate(rule.target)]
        if (row := columns.first_misfit(column, Spec(wanted, bool))) is not None:
            message = (
                f"row{rule.field.path} has shape {columns.row_shape(column, row)}, but the first "
                f"row has {tuple(wanted)}. {self._remedy}"
            )
            raise RowError(row, SpecError(message))

    def overlong(self, measured: Sequence[Array | None], refuse: bool) -> Array:
        """Returns the rows that are too long to pad or, with `refuse`, raises for the first.

        A field that is to be truncated is never refused.
        """
        too_long, refused = list[Array](), list[tuple[int, SpecError]]()
        for rule, shapes in zip(self.rules, measured, strict=True):
            if shapes is None:
                continue
            for axis, limit in enumerate(rule.target or ()):
                if limit is not None and shapes[:, axis].max(initial=0) > limit:
                    option = "the last width" if rule.bucketed else "pad_to"
                    rows = np.flatnonzero(shapes[:, axis] > limit)
                    size = int(shapes[rows[0], axis])
                    error = options.overlong_error(rule.field, size, limit, axis, option)
                    too_long.append(rows)
                    refused += [] if rule.truncates else [(int(rows[0]), error)]
        if refused and refuse:
            raise RowError(*min(refused, key=lambda pair: pair[0]))
        return functools.reduce(np.union1d, too_long, np.empty(0, np.int64))

    def bucket_lengths(self, measured: Sequence[Array | None]) -> Array:
        """Returns the width that each row needs, capped at the largest width."""
        assert self.padding.widths is not None
        pairs = zip(self.rules, measured, strict=True)
        lengths = [shapes[:, r.axis] for r, shapes in pairs if r.bucketed and shapes is not None]
        needed: Array = np.minimum(functools.reduce(np.maximum, lengths), self.padding.widths[-1])
        return needed

    def complete_layout(self, layout: BatchLayout, measured: Sequence[Array | None]) -> BatchLayout:
        """Returns `layout` with any missing `widths` and `longest` computed from these rows."""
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
        row_columns: Sequence[Column | None],
        layout: BatchLayout,
        allocate: Allocate,
        measured: Sequence[Array | None] | None = None,
        wanted: Sequence[int] | None = None,
    ) -> BuiltBatches:
        """Returns the batches, or raises `RowError` for the first row that does not fit.

        `wanted` selects fields of the batch by number. Columns that they do not need may be `None`.
        """
        measured = self.measure(row_columns) if measured is None else measured
        truncated = self.overlong(measured, refuse=True)
        layout = self.complete_layout(layout, measured) if self.sized_by_batch else layout
        by_tag: dict[Any, Column] = {}
        for number, (rule, column) in enumerate(zip(self.rules, row_columns, strict=True)):
            if column is None:
                continue
            if (shapes := measured[number]) is None:
                assert rule.target is not None
                dense = columns.as_dense(column, tuple(size or 0 for size in rule.target))
                by_tag[number, ""] = _stack(dense, layout, rule.fill, allocate)
                continue
            targets = self._targets(number, layout)
            by_tag[number, ""] = _pad(column, shapes, targets, rule, layout, allocate)
            if self.padding.lengths:
                assert rule.axis is not None and rule.target is not None
                lengths, limit = shapes[:, rule.axis].astype(np.int32), rule.target[rule.axis]
                lengths = lengths if limit is None else np.minimum(lengths, limit)
                by_tag[number, "_length"] = _stack(lengths, layout, 0, allocate)
        if self._adds_valid:
            by_tag[-1, "valid"] = _stack(np.ones(layout.edges[-1], bool), layout, False, allocate)
        tags = self._tags if wanted is None else [self._tags[number] for number in wanted]
        return BuiltBatches([by_tag[tag] for tag in tags], truncated)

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


def _stack(rows: Array, layout: BatchLayout, fill: Any, allocate: Allocate) -> Column:
    """Groups rows of one shape into batches. It copies only to reorder or to add filler rows."""
    batch_sizes = layout.batch_sizes.tolist()
    if layout.has_filler_rows:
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


def _pad(
    column: Column,
    shapes: Array,
    targets: Array,
    rule: Rule,
    layout: BatchLayout,
    allocate: Allocate,
) -> Column:
    """Returns the padded batches, which are stored end to end in one allocation."""
    out_shapes = [
        (n, *t) for n, t in zip(layout.batch_sizes.tolist(), targets.tolist(), strict=True)
    ]
    edges = ragged.offsets_of(layout.batch_sizes * targets.prod(axis=1)).tolist()
    out = allocate((edges[-1],), rule.field.spec.storage)
    batches: Any
    if len(set(out_shapes)) == 1:
        batches = out.reshape(len(out_shapes), *out_shapes[0])
    else:
        batches = [
            out[a:b].reshape(s) for a, b, s in zip(edges, edges[1:], out_shapes, strict=False)
        ]
    flat = None if isinstance(column, list) else columns.as_ragged(column)
    if spans.is_metered():
        limits = np.repeat(targets, layout.sizes, axis=0)
        real = np.minimum(layout.ordered(shapes), limits).prod(axis=1).sum()
        spans.note(slots=out.size, real_slots=int(real))
    trailing = None if flat is None else columns.runs(flat)[0].shape[1:]
    if out.size and flat is not None and (targets[:, 1:] == trailing).all():
        _pad_first_axis(flat, targets[:, 0], layout, out.reshape(-1, *(trailing or ())), rule)
    elif out.size:
        out.fill(rule.fill)
        rows = iter(layout.ordered(np.arange(len(column))).tolist())
        for batch, size in zip(batches, layout.sizes.tolist(), strict=True):
            for slot in batch[:size]:
                row = next(rows)
                kept = list(map(slice, np.minimum(shapes[row], slot.shape).tolist()))
                place, axis = list(kept), rule.axis or 0
                if rule.pads_left:
                    place[axis] = slice(slot.shape[axis] - kept[axis].stop, None)
                if rule.overlong == "truncate_left":
                    kept[axis] = slice(shapes[row, axis] - kept[axis].stop, None)
                slot[tuple(place)] = column[row][tuple(kept)]
    result: Column = batches
    return result


def _pad_first_axis(
    rows: Ragged, widths: Array, layout: BatchLayout, out: Array, rule: Rule
) -> None:
    places = layout.places(ragged.offsets_of(layout.batch_sizes * widths)[:-1], widths)
    sizes = np.minimum(layout.ordered(rows.lengths), np.repeat(widths, layout.sizes))
    if rule.pads_left and rule.axis == 0:
        places += np.repeat(widths, layout.sizes) - sizes
    source, starts = columns.runs(rows)
    starts = layout.ordered(starts)
    if rule.overlong == "truncate_left" and rule.axis == 0:
        starts = starts + layout.ordered(rows.lengths) - sizes
    columns.pad_runs(source, starts, out, places, sizes, rule.fill)
