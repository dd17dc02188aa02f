"""Any object with `__len__` and `__getitem__`, as a source."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ColumnSource, ReadRequest
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.readers import sample
from jaxfeed.rows import as_given, collate, probing
from jaxfeed.rows.columns import Column
from jaxfeed.rows.probing import MOST_PROBES
from jaxfeed.rows.spec import Schema, Spec

_READS_TO_SEE_VARIATION = 64


@dataclasses.dataclass(frozen=True, eq=False)
class UserSource(ColumnSource):
    """The base of the sources that call a user's object. `version` stands in for a sample."""

    name, runs_users_code = "from_source", True

    source: Any = dataclasses.field(repr=False)
    length: int
    declared: Schema | None
    version: str | None

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(lengths=self.length, versions=self.version, data=self._sample)

    @lazy
    def _sample(self) -> object:
        """Samples one row only, since a read may be costly, and none if there is a version."""
        return sample.fingerprint(self, rows=1) if self.version is None else None

    def varies(self) -> bool:
        repeats = (sample.fingerprint(self, rows=1) for _ in range(_READS_TO_SEE_VARIATION))
        return self.version is None and any(again != self._sample for again in repeats)

    def failed(self, request: ReadRequest, row: int, error: Exception) -> RowError:
        """Returns what to raise for an error on one of the requested rows."""
        error.add_note(f"jaxfeed: in {self.name}, on {self.describe(request.index[row])}.")
        return RowError(row, error)


@dataclasses.dataclass(frozen=True, eq=False)
class Indexable(UserSource):
    """Gathers the rows one at a time. The fields in `objects` stay Python objects."""

    objects: tuple[str, ...] = ()

    def with_objects(self, names: tuple[str, ...]) -> Self:
        kinds = self.schema.field_tree()
        # Text needs no change, and saved state has a sample of the fields as they were.
        names = tuple(n for n in names if not getattr(kinds[n], "spec", Spec((), int)).is_text)
        return dataclasses.replace(self, objects=(*self.objects, *names)) if names else self

    @lazy
    def has_python_rows(self) -> bool:
        return self.declared is None

    @lazy
    def _reads_batches(self) -> bool:
        """Whether it has PyTorch's `__getitems__`, from no class above that of `__getitem__`."""
        classes = map(vars, type(self.source).__mro__)
        found = (names for names in classes if "__getitem__" in names or "__getitems__" in names)
        return "__getitems__" in next(found, ())

    def _first_row(self, row: int) -> Any:
        try:
            return self.source[row]
        except Exception as error:
            error.add_note(f"jaxfeed: in {self.name}, on {self.describe(row)}.")
            raise

    @lazy
    def schema(self) -> Schema:
        rows = iter(range(min(self.length, MOST_PROBES)))
        found = self.declared or collate.infer(probing.probe(rows, self._first_row, self.name))
        return found.with_objects(self.objects)

    def read(self, request: ReadRequest) -> list[Column]:
        collator, objects = collate.Collator(self.schema, len(request), request.allocate), []
        add: Callable[[Any], None] = (
            (lambda row: objects.append(as_given.copied(row)))
            if request.python_rows
            else collator.add
        )
        source, index = self.source, request.index.tolist()
        if self._reads_batches:
            with contextlib.suppress(Exception):  # met again below, where the row can be named
                if len(rows := source.__getitems__(index)) == len(index) and isinstance(rows, list):
                    source, index = rows, list(range(len(index)))
        for row, number in enumerate(index):
            request.context.check_open()
            try:
                add(source[number])
            except Exception as error:
                raise self.failed(request, row, error) from None
        if request.python_rows:
            return [np.fromiter(objects, object, len(objects))]
        return request.answer(collator.columns())
