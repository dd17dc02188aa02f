"""Packs a window of variable-length examples into rows of one length."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms import options
from jaxfeed.algorithms.batching import RowError
from jaxfeed.algorithms.packed_rows import POSITIONS, SEGMENT_IDS, PackedField, PackedRows
from jaxfeed.algorithms.rules import FirstShapes
from jaxfeed.errors import DataError, SpecError
from jaxfeed.rows import columns, ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import up_to
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array, Field, Schema, Spec

_INT32 = np.dtype(np.int32)

# For windows that are sized by their examples' lengths.
_FEWEST_SPLIT_ROWS, _FEWEST_WHOLE_ROWS, _WASTE_RATIO, _STEP = 16, 128, 400, 8
# A window has a fixed cost, so short rows come in larger numbers.
_FEWEST_SLOTS, _USUAL_SLOTS = 1 << 12, 1 << 17


class Pieces(NamedTuple):
    """Where each piece goes. A piece is a whole example, or the part of one that fits a row."""

    example: Array
    row: Array
    segment: Array  # the piece's segment id in its row, from 1
    # The rest have shape (pieces, fields).
    skipped: Array  # where the piece starts in its example
    size: Array


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the examples of a window go.

    Attributes:
        rows: The number of packed rows.
        sizes: The length of each example in each field.
    """

    pieces: Pieces
    rows: int
    sizes: Array

    @functools.cached_property
    def by_row(self) -> Ragged:
        """The pieces of each row, in the order of their places in it."""
        row, segment = self.pieces.row, self.pieces.segment
        edges, order = ragged.offsets_of(np.bincount(row, minlength=self.rows)), np.empty_like(row)
        order[edges.take(row) + segment - 1] = up_to(len(row))
        return ragged.unchecked(order, edges)

    @property
    def first_examples(self) -> Array:
        """The example that each packed row starts with."""
        examples: Array = self.pieces.example[self.pieces.segment == 1]
        return examples

    def examples_of(self, row: int) -> Array:
        examples: Array = self.pieces.example[self.by_row[row]]
        return examples

    def of_rows(self, rows: Array) -> tuple[Layout, Array, Array]:
        """Returns the layout of some rows, the examples in them, and each example's first row."""
        chosen = columns.take(self.by_row, rows)
        assert isinstance(chosen, Ragged)
        pieces = Pieces(*(part[chosen.values] for part in self.pieces))
        needed, first, example = np.unique(pieces.example, return_index=True, return_inverse=True)
        row = np.repeat(np.arange(len(rows)), chosen.lengths)
        layout = Layout(pieces._replace(example=example, row=row), len(rows), self.sizes[needed])
        return layout, needed, row[first]


class Packer:
    """Packs in two steps: `plan` needs only the examples' lengths, and `writer` their values.

    A scalar field counts as a sequence of length 1. The options are those of `Rows.pack`.
    """

    def __init__(
        self,
        schema: Schema,
        length: Any,
        split: bool,
        fill: Any,
        overlong: str,
        first_shapes: FirstShapes,
        fit: str = "first",
        max_segments: int | None = None,
        segments: Any = None,
        labels: Sequence[str] = (),
    ) -> None:
        self._fit, self._max_segments = fit, max_segments
        self._fields, self._split, self._overlong = schema.fields, split, overlong
        schema.require_arrays()
        lengths = options.per_field("length", length, schema.structure)
        self.capacity = [
            self._capacity(f, n) for f, (n, _) in zip(self._fields, lengths, strict=True)
        ]
        self._cutter = "split=True" if split else 'overlong="split"' if overlong == "split" else ""
        if split and len(set(self.capacity)) > 1:
            raise SpecError(
                f"length is {length!r}, but split=True cuts all fields alike. Give one."
            )
        fills = options.per_field("fill", fill, schema.structure)
        self._fills = [
            options.filler(f, *pair) for f, pair in zip(self._fields, fills, strict=True)
        ]

        self._trailing: list[Any] = [(field.spec.shape or ())[1:] for field in self._fields]
        if any(None in shape for shape in self._trailing) and (first := first_shapes(1)):
            self._trailing = [shape[1:] for shape in first]
        shapes = [(n, *rest) for n, rest in zip(self.capacity, self._trailing, strict=True)]
        unmarked = [schema.find(name, "label") for name in labels]
        added = {
            number: dict.fromkeys((SEGMENT_IDS, POSITIONS), Spec((size,), _INT32))
            for number, size in enumerate(self.capacity)
            if (
                number not in unmarked
                if segments is None
                else number == schema.find(segments, "segments")
            )
        }
        self.schema = schema.with_shapes(shapes).with_siblings(added, "pack")

    def _capacity(self, field: Field, length: Any) -> int:
        name = f"row{field.path}"
        if length is None:
            raise SpecError(f"pack: length has no entry for {name}. Add one, or drop the field.")
        if field.spec.shape is None or (self._split and not field.spec.shape):
            raise SpecError(
                f"pack: {name} has shape {field.spec.shape}, so it has no length to cut along. "
                "Drop the field in a map, or make it as long as the others."
            )
        return arguments.integer("pack's length", length, 1)

    def examples_wanted(self, totals: Array) -> int:
        """Returns how many examples a window needs, so that its last row wastes little.

        `totals[n]` has each field's length in the first `n` examples. An answer past those is
        only how many must be seen next. Windows are kept small, since a host may hold one for each
        of many lanes. This decides the order of users' data: never change it.
        """
        rows, count = _FEWEST_SPLIT_ROWS if self._split else _FEWEST_WHOLE_ROWS, 0
        while count < len(totals):
            field = int((totals[count] / self.capacity).argmax()) if totals.shape[1] > 1 else 0
            total, length = totals.item(count, field), self.capacity[field]
            least = max(
                length * rows, min(length * _FEWEST_WHOLE_ROWS, _USUAL_SLOTS), _FEWEST_SLOTS
            )
            if total < least:  # go half of the way, as the mean length so far suggests
                count += max(min(count * (least - total) // (2 * total + 1), 4 * count), _STEP)
            elif self._split and -total % length * _WASTE_RATIO > total:
                count += _STEP
            else:
                break
        return count

    def plan(self, sizes: Array) -> tuple[Layout, dict[str, Array]]:
        """Returns the layout, and the empty, dropped or truncated examples by counter name.

        Raises `RowError` for the first example that cannot be packed.
        """
        left_out = {"empty_rows": np.flatnonzero(~sizes.any(axis=1))}
        pieces = self._plan_split(sizes) if self._split else self._plan_whole(sizes, left_out)
        return Layout(pieces, int(pieces.row.max(initial=-1)) + 1, sizes), left_out

    def avoidable_waste(self, layout: Layout) -> float:
        """Returns the share of a window's slots that is empty because its last row is not full."""
        in_last_row = layout.pieces.size[layout.pieces.row == layout.rows - 1].sum(axis=0)
        return float(1 - (in_last_row / self.capacity).max()) / layout.rows if layout.rows else 0.0

    def plan_rest(self, earlier: Layout, rows_taken: int) -> tuple[Layout, dict[str, Array]]:
        """Like `plan`, for what another packer's layout holds after its first rows."""
        old = earlier.pieces
        left = np.flatnonzero(old.row >= rows_taken)
        left = left[np.lexsort((old.skipped[left, 0], old.example[left]))]
        example, skipped, size = old.example[left], old.skipped[left], old.size[left]
        continues = np.zeros(len(left), bool)  # such a piece is joined to the one before it
        continues[1:] = (example[1:] == example[:-1]) & (skipped[1:] == (skipped + size)[:-1]).all(
            1
        )
        firsts = np.flatnonzero(~continues)
        example, skipped = example[firsts], skipped[firsts]
        try:
            layout, left_out = self.plan(np.add.reduceat(size, firsts) if len(left) else size)
        except RowError as wrapper:
            raise RowError(int(example[wrapper.row]), wrapper.error) from None
        new = layout.pieces
        new = new._replace(example=example[new.example], skipped=skipped[new.example] + new.skipped)
        left_out = {name: example[rows] for name, rows in left_out.items()}
        return Layout(new, layout.rows, earlier.sizes), left_out

    def writer(self, example_columns: Sequence[Column], layout: Layout) -> PackedRows:
        """Returns the packed rows, unwritten. Raises `RowError` for an example of a wrong shape."""
        fields = []
        for number, column in enumerate(example_columns):
            examples, planned = self._as_ragged(number, column), layout.sizes[:, number]
            for row in (examples.lengths != planned).nonzero()[0][:1].tolist():
                message = (
                    f"row{self._fields[number].path} has length {examples.lengths[row]}, but had "
                    f"{planned[row]} a moment ago. Leave the data unchanged while it is read."
                )
                raise RowError(row, DataError(message))  # the copy does not check bounds
            source, starts = columns.runs(examples)
            example, _, segment, skipped, size = layout.pieces
            pieces = np.column_stack(
                [starts[example] + skipped[:, number], size[:, number], segment]
            )
            own = pieces.take(layout.by_row.values, 0), self._fills[number], self.capacity[number]
            fields.append(PackedField(np.ascontiguousarray(source), *own))
        return PackedRows(fields, layout.by_row.offsets, [f.tag for f in self.schema.fields])

    def _as_ragged(self, number: int, column: Column) -> Ragged:
        field = self._fields[number]
        if field.spec.shape == ():
            column = columns.as_dense(column, ())[:, None]
        if isinstance(column, Ragged) and columns.runs(column)[0].shape[1:] == tuple(
            self._trailing[number]
        ):
            return column
        wanted = Spec((None, *self._trailing[number]), bool)
        if (row := columns.first_misfit(column, wanted)) is not None:
            message = (
                f"row{field.path} has shape {columns.row_shape(column, row)}, but pack needs "
                f"{wanted.shape}, as in the first row. Only axis 0 may vary: pad the rest first."
            )
            raise RowError(row, SpecError(message))
        flat = columns.from_rows(column) if isinstance(column, list) else column
        assert not isinstance(flat, list)
        return columns.as_ragged(flat)

    def _plan_whole(self, sizes: Array, left_out: dict[str, Array]) -> Pieces:
        from jaxfeed.rows import kernels

        capacity = np.array(self.capacity)
        over = np.asarray((sizes > capacity).any(axis=1))
        if over.any() and self._overlong == "error":
            row, number = np.argwhere(sizes > capacity)[0].tolist()
            limits = int(sizes[row, number]), self.capacity[number]
            raise RowError(row, options.overlong_error(self._fields[number], *limits, 0, "length"))
        dropping = self._overlong == "drop"
        example = np.flatnonzero(sizes.any(axis=1) & ~(over & dropping))
        skipped = np.zeros((len(example), len(capacity)), np.int64)
        if self._overlong == "split" and over.any():
            example, skipped = self._cut(sizes, over, example)
        else:
            left_out["dropped_rows" if dropping else "truncated_rows"] = np.flatnonzero(over)
        sizes, most = np.minimum(sizes[example] - skipped, capacity), self._max_segments
        if self._fit == "first":
            row, segment = kernels.first_fit(sizes, capacity, most or len(sizes) + 1)
            return Pieces(example, row, segment, skipped, sizes)
        order = np.argsort(-(sizes / capacity).max(axis=1), kind="stable")
        row, segment = kernels.best_fit(sizes[order], capacity, most or len(sizes) + 1)
        # Rows come in the order of their first examples, so a batch is not all long or all short.
        firsts = np.sort(order[segment == 1])
        row = firsts.searchsorted(order[segment == 1])[row]
        back = np.argsort(order)
        return Pieces(example, row[back], segment[back], skipped, sizes)

    def _cut(self, sizes: Array, over: Array, example: Array) -> tuple[Array, Array]:
        """Returns each piece's example and its start in it, with overlong examples cut up."""
        self._check_even(np.where(over[:, None], sizes, 0))
        length = min(self.capacity)
        if length != max(self.capacity):
            message = 'overlong="split" cuts all fields alike, so it needs one length for all.'
            raise RowError(int(over.argmax()), SpecError(message))
        counts = np.where(over[example], -(-sizes[example, 0] // length), 1)
        turn = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return example.repeat(counts), np.repeat(turn[:, None] * length, sizes.shape[1], axis=1)

    def _check_even(self, sizes: Array) -> None:
        if (uneven := np.argwhere(sizes != sizes[:, :1])).size:
            row, number = uneven[0].tolist()
            message = (
                f"row{self._fields[number].path} has length {sizes[row, number]}, but "
                f"row{self._fields[0].path} has {sizes[row, 0]}. {self._cutter} cuts all fields at "
                "the same places: align them, or use split=False."
            )
            raise RowError(row, SpecError(message))

    def _plan_split(self, sizes: Array) -> Pieces:
        from jaxfeed.rows import kernels

        if sizes.shape[1] > 1:
            self._check_even(sizes)
        found = kernels.split_fit(sizes[:, 0].copy(), self.capacity[0], self._max_segments or 0)
        return Pieces(*found[:3], *found[3:, :, None].repeat(sizes.shape[1], 2))
