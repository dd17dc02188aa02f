"""The base of `filter` and `flat_map`."""

import dataclasses

from jaxfeed.plan.contracts.block_op import BlockOp, Windowing
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.functions import Function


@dataclasses.dataclass(frozen=True, eq=False)
class CallsEachRow(BlockOp):
    """Calls a user's function on each row of a window."""

    name = "calls"
    function: Function
    window: int | None

    def windowing(self) -> Windowing:
        return Windowing(self.window, is_row_wise=True, merges=True)

    def fingerprint(self) -> Fingerprint:
        return self.function.fingerprint()._replace(lengths=self.window)
