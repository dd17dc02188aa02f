"""`filter`: the rows for which a user's function is true."""

import dataclasses
import reprlib
from typing import Any

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops import originals
from jaxfeed.plan.contracts.block_op import Block, BlockOp, Keep
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.functions import Function
from jaxfeed.rows.spec import Schema


@dataclasses.dataclass(frozen=True, eq=False)
class Filter(BlockOp):
    """Keeps the rows for which the function is true."""

    name = "filter"
    is_row_wise = True

    function: Function
    window: int | None

    @lazy
    def _originals(self) -> tuple[int, ...]:
        return originals.fields_to_restore(self.function, self.input, bool) or ()

    def _call(self, row: Any) -> Any:
        fields = self._originals
        return self.function.call(
            originals.restored(self.input.schema, row, fields) if fields else row
        )

    def window_size(self) -> int | None:
        return self.window

    def schema(self) -> Schema:
        _ = self._originals  # worker processes cannot try the first rows of a live input
        return self.input.schema

    def apply(self, block: Block) -> Keep:
        keep, call = (
            np.empty(len(block), bool),
            self._call if self._originals else self.function.call,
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
