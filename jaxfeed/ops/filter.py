"""`filter`: the rows for which a user's function is true."""

import dataclasses
import reprlib
from typing import Any

import numpy as np

from jaxfeed.contracts.block_op import Block, BlockOp, Keep
from jaxfeed.contracts.operation import Fingerprint
from jaxfeed.errors import SpecError
from jaxfeed.plan.functions import Function


@dataclasses.dataclass(frozen=True, eq=False)
class Filter(BlockOp):
    """Keeps the rows for which the function is true."""

    name = "filter"
    is_row_wise = True

    function: Function
    window: int | None

    def window_size(self) -> int | None:
        return self.window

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

    def fingerprint(self) -> Fingerprint:
        return self.function.fingerprint()._replace(lengths=self.window)
