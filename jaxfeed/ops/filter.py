"""`filter`: the rows for which a user's function is true."""

import dataclasses
import reprlib
from typing import Any

import numpy as np

from jaxfeed.contracts.block_op import Block, BlockOp, Keep
from jaxfeed.contracts.operation import Fingerprint
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan import list_arguments
from jaxfeed.plan.functions import Function
from jaxfeed.plan.list_arguments import with_lists
from jaxfeed.rows.spec import Schema


@dataclasses.dataclass(frozen=True, eq=False)
class Filter(BlockOp):
    """Keeps the rows for which the function is true."""

    name = "filter"
    is_row_wise = True

    function: Function
    window: int | None

    @lazy
    def _wants_lists(self) -> bool:
        return list_arguments.wants_lists(self.function, self.input, bool)

    def _call(self, row: Any) -> Any:
        return self.function.call(with_lists(self.input.schema, row) if self._wants_lists else row)

    def window_size(self) -> int | None:
        return self.window

    def schema(self) -> Schema:
        _ = self._wants_lists  # worker processes cannot try the first rows of a live input
        return self.input.schema

    def apply(self, block: Block) -> Keep:
        keep, call = (
            np.empty(len(block), bool),
            self._call if self._wants_lists else self.function.call,
        )

        def visit(number: int, row: Any) -> None:
            verdict = call(row)
            if verdict is None or getattr(verdict, "size", 1) != 1:
                raise SpecError(
                    f"{self.function} returned {reprlib.repr(verdict)}. Return one True or False; "
                    "for an array, use any() or all()."
                )
            keep[number] = bool(verdict)

        block.each_row(visit)
        block.count("filtered_rows", np.flatnonzero(~keep))
        return Keep(np.flatnonzero(keep))

    def fingerprint(self) -> Fingerprint:
        return self.function.fingerprint()._replace(lengths=self.window)
