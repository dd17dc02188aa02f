"""`from_table`: an Arrow table or a DataFrame in memory, by the rules of `read_arrow`.

Importing pyarrow is slow, so import this at first use.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import sys
import types
from typing import Any

import pyarrow as pa

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import DataError, SpecError
from jaxfeed.plan.contracts.column_source import ColumnSource, ReadRequest
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.readers import nested, sample
from jaxfeed.readers.arrow import arrow_values
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.nested import Leaf
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema


@dataclasses.dataclass(frozen=True, eq=False)
class ArrowTable(ColumnSource):
    """Each leaf is stored as a column if that costs nothing, and otherwise as its Arrow array."""

    name = "from_table"
    stored: tuple[Any, ...] = dataclasses.field(repr=False)
    schema: Schema
    leaves: tuple[Leaf, ...]
    length: int

    @classmethod
    def of(cls, given: Any, names: Any, nulls: Any) -> ArrowTable:
        arrays = {name: arrow_values.whole(a) for name, a in _arrays(given, names).items()}
        found = (f for name, a in arrays.items() for f in arrow_values.leaves(a.type, (name,)))
        schema, leaves = nested.arranged(nested.with_fills(found, nulls))
        stored = arrow_values.held(arrays, leaves)
        return cls(tuple(stored), schema, leaves, len(stored[0]))

    def read(self, request: ReadRequest) -> list[Column]:
        try:
            return arrow_values.read(self.stored, self.leaves, request)
        except BadRecordError as bad:
            message = f"{self.name}: row {request.index[bad.row]}: {bad.why}."
            raise RowError(bad.row, DataError(message)) from None

    def knows_lengths(self, column: int) -> bool:
        return arrow_values.is_column(self.stored[column])

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(lengths=self.length, data=sample.fingerprint(self, rows=16))

    def value_key(self, is_portable: bool) -> Any:
        sums = [
            sample.checksum(s) if arrow_values.is_column(s) else _digest(s) for s in self.stored
        ]
        return [repr(self.schema.spec_tree()), [repr(leaf.fill) for leaf in self.leaves], sums]


def _digest(array: Any) -> str:
    digest, batch = hashlib.blake2b(digest_size=16), pa.record_batch({"values": array})
    sink = pa.PythonFile(types.SimpleNamespace(write=digest.update, closed=False), "w")
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return digest.hexdigest()


def _arrays(given: Any, names: Any) -> dict[str, Any]:
    """Returns the chosen columns as Arrow arrays. The others are not converted."""
    is_pandas = isinstance(given, getattr(sys.modules.get("pandas"), "DataFrame", ()))
    if is_pandas:
        levels = [name for name in given.index.names if name is not None]
        pairs = [(n, given.index.get_level_values(n)) for n in levels if n not in given.columns]
        pairs = [(str(name), values) for name, values in (*pairs, *given.items())]
    elif hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns"):
        table = given if isinstance(given, pa.Table) else pa.table(given)
        pairs = list(zip(table.column_names, table.columns, strict=True))
    else:
        raise TypeError(
            "from_table needs a pandas or Polars DataFrame or an Arrow table, not "
            f"{type(given).__name__}. For a dict of columns, use from_arrays; for a LazyFrame, "
            "call collect()."
        )
    counts, by_name, arrays = collections.Counter(name for name, _ in pairs), dict(pairs), {}
    for name in nested.chosen("from_table", names, list(by_name), "the table"):
        if counts[name] > 1:
            raise SpecError(f"from_table: the table has two columns named {name!r}. Rename one.")
        values = by_name[name]
        try:
            is_arrow = isinstance(values, pa.ChunkedArray)
            arrays[name] = values if is_arrow else pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise SpecError(
                f"from_table: Arrow cannot hold the column {name!r} ({error}). Give its values one "
                "type, or leave it out of columns=."
            ) from None
    return arrays
