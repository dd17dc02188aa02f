"""The quickest way through JSON Lines, for when only top-level scalars are read.

Import this module at first use.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jaxfeed.readers import nested
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.nested import Leaf, NestedColumn
from jaxfeed.readers.text import spans
from jaxfeed.readers.text import text_kernels as kernels
from jaxfeed.rows import ragged
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.spec import Array
from jaxfeed.storage.ranges import Fetched


class FlatParser:
    """Reads some leaves. A line may have other keys if it `allows_others`."""

    def __init__(self, leaves: Sequence[Leaf], allows_others: bool) -> None:
        names = [leaf.keys[0].encode() for leaf in leaves]
        edges = ragged.offsets_of(list(map(len, names)))
        self._leaves = leaves
        self._keys = np.array(list(b"".join(names)), np.uint8), edges, allows_others

    def parse(
        self, records: Fetched, filled: list[Array], scratch: Allocate
    ) -> list[Column] | None:
        """Returns the columns, or `None` if some line is irregular."""
        data, lines = records.in_one_array()
        found = np.zeros((len(self._leaves), len(lines), 3), np.int64)
        text = scratch((int(records.sizes.sum()),), np.dtype(np.uint8))
        offsets = np.empty(found.size // 3 + 1, np.int64)
        if (count := kernels.find_values(data, lines, self._keys, found, text, offsets)) < 0:
            return None
        try:
            strings = spans.strings(text, offsets[: count + 1])
            return [
                _column(data, own, strings, NestedColumn(leaf, [], filled))
                for leaf, own in zip(self._leaves, found, strict=True)
            ]
        except (UnicodeDecodeError, pa.ArrowException, BadRecordError):
            return None


def _column(data: Array, found: Array, strings: Array, lists: NestedColumn) -> Array:
    """Raises `BadRecordError` for a value that is not plainly of its type. Python has the words."""
    kinds, dtype = found[:, 2], lists.leaf.spec.storage
    if kinds.min() <= kernels.NULL:
        lists.note_nulls(nulls := kinds <= kernels.NULL)
        values = np.empty(len(found), dtype)
        values[nulls] = lists.leaf.fill
        if not nulls.all():
            values[~nulls] = _column(data, found[~nulls], strings, lists)
        return values
    if dtype.hasobject and (kinds == kernels.STRING).all():
        return strings.take(found[:, 0])
    if dtype.kind == "b" and kinds.max() <= kernels.FALSE:
        return np.equal(kinds, kernels.TRUE)
    if dtype.kind not in "Ob" and (kinds == kernels.NUMBER).all():
        values, others = spans.numbers(data, found, dtype, ".")
        if not len(others):
            return values if values.dtype == dtype else nested.narrowed(values, lists)
    raise BadRecordError(0, "it is irregular")
