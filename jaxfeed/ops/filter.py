"""`filter`: the rows for which a user's function is true."""

import reprlib
from typing import Any

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.ops.calls import CallsEachRow
from jaxfeed.plan.contracts.block_op import Block, Keep


class Filter(CallsEachRow):
    """Keeps the rows for which the function is true."""

    name = "filter"

    def apply(self, block: Block) -> Keep:
        keep, call = np.empty(len(block), bool), self.function.call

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
