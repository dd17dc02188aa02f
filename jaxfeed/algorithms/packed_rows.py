"""Copies the examples of a window into the rows that `packing` has planned for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.indices import up_to
from jaxfeed.rows.spec import Array
from jaxfeed.runtime import spans

SEGMENT_IDS, POSITIONS = "_segment_ids", "_positions"


class PackedField(NamedTuple):
    """One field of a window's examples.

    Attributes:
        pieces: For each piece, in the order of the rows: its start in `source`, its size, and its
            segment id.
        length: The entries in a packed row.
    """

    source: Array
    pieces: Array
    fill: Any
    length: int

    def write(self, rows: Array, edges: Array, out: Array, places: Array) -> int:
        """Writes the values of some rows, and returns how many entries are no padding."""
        from jaxfeed.rows import kernels

        fill = np.full((1, *self.source.shape[1:]), self.fill, self.source.dtype)
        if self.source.dtype.hasobject:  # their numbers are packed in their place
            numbers = np.empty((len(rows), self.length), np.int64)
            numbered = self._replace(source=np.arange(len(self.source)), fill=-1)
            real = numbered.write(rows, edges, numbers, up_to(len(rows)))
            out[places] = np.concatenate([self.source, fill])[numbers]
            return real
        raw, fill = out.reshape(len(out), out[:1].size).view(np.uint8), fill.ravel().view(np.uint8)
        return kernels.pack_rows(
            rows, edges, self.pieces, self.source.ctypes.data, fill, raw, places
        )


class PackedRows:
    """The packed rows of a window, any of which can be written to any place.

    Args:
        edges: Where each row's pieces begin.
        tags: For each column, the number of its field, and "" or the suffix of its name.

    Attributes:
        forms: The dtype and the row shape of each column.
    """

    def __init__(self, fields: Sequence[PackedField], edges: Array, tags: Sequence[Any]) -> None:
        self._fields, self._edges, self._tags = fields, edges, tags
        self.forms = [
            (np.dtype(np.int32), (fields[n].length,))
            if suffix
            else (fields[n].source.dtype, (fields[n].length, *fields[n].source.shape[1:]))
            for n, suffix in tags
        ]

    def read(self, rows: Array, allocate: Allocate) -> list[Column]:
        out = [allocate((len(rows), *shape), dtype) for dtype, shape in self.forms]
        self.write(rows, out, up_to(len(rows)))
        return list(out)

    def write(self, rows: Array, out: Sequence[Array], places: Array) -> None:
        """Writes `rows` at `places` of `out`, which has a contiguous array for each of `forms`."""
        from jaxfeed.rows import kernels

        by_tag = dict(zip(self._tags, out, strict=True))
        for number, field in enumerate(self._fields):
            real = field.write(rows, self._edges, by_tag[number, ""], places)
            spans.note(slots=len(rows) * field.length, real_slots=real)
            if (number, POSITIONS) in by_tag:
                numbers = by_tag[number, SEGMENT_IDS], by_tag[number, POSITIONS]
                kernels.number_rows(rows, self._edges, field.pieces, *numbers, places)
