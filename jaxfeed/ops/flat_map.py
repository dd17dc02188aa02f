"""`flat_map`: a user's function turns each row into any number of rows."""

import dataclasses
import itertools
import numbers
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from jaxfeed.errors import NoRowsError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops.calls import CallsEachRow
from jaxfeed.plan import sampling
from jaxfeed.plan.contracts.block_op import Block, Expand
from jaxfeed.rows import collate
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Schema


class FlatMap(CallsEachRow):
    """Replaces each row with those that the function returns or yields."""

    name = "flat_map"

    def _results(self, row: Any) -> Iterator[Any]:
        results = self.function.call(row)
        if isinstance(results, Mapping | str | bytes) or not isinstance(results, Iterable):
            raise SpecError(
                f"{self.function} returned {reprlib.repr(results)}. Return a list of rows, or "
                "yield them; for one row each time, use map."
            )
        if getattr(results, "cardinality", 0) == ENDLESS:
            raise SpecError(f"{self.function} returned an endless plan. Bound it with take(n).")
        if isinstance(results, set | frozenset) and not all(
            isinstance(r, numbers.Real) for r in results
        ):
            return iter(sorted(results))  # the hashes of text differ between processes
        return iter(results)

    @lazy
    def _schema(self) -> Schema:
        results = sampling.probe_rows(
            self.input, lambda row: list(self._results(row)), str(self.function)
        )
        rows = itertools.chain.from_iterable(results)
        for first_row in rows:
            return self.function.inferred(itertools.chain([first_row], rows), self.input.schema)
        raise NoRowsError(f"{self.function} gave nothing for the first rows. Pass spec=.")

    def with_objects(self, names: tuple[str, ...]) -> Self:
        return dataclasses.replace(self, function=self.function.with_objects(names))

    def schema(self) -> Schema:
        return self.function.declared or self._schema

    def apply(self, block: Block) -> Expand:
        collator, sources = collate.Collator(self.schema(), len(block)), []

        def visit(number: int, row: Any) -> None:
            for result in self._results(row):
                block.check_open()  # the function may never stop yielding
                collator.add(result)
                sources.append(number)

        block.each_row(visit)
        return Expand(collator.columns(), np.array(sources, np.int64))
