"""`with_index`: each row's position and epoch, as fields."""

import numpy as np

from jaxfeed.lazy import lazy
from jaxfeed.plan.node import Unary
from jaxfeed.plan.request import Request
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema, Spec


class WithIndex(Unary):
    """Adds each row's position and epoch."""

    name = "with_index"

    @lazy
    def schema(self) -> Schema:
        added = dict.fromkeys(("index", "epoch"), Spec((), np.int64))
        return self.parent.schema.extended(added, "with_index")

    def knows_lengths(self, column: int) -> bool:
        number = self.schema.columns_of(self.parent.schema)[column]
        return number is not None and self.parent.knows_lengths(number)

    def produce(self, request: Request) -> list[Column]:
        numbers = self.schema.columns_of(self.parent.schema)
        wanted = request.wanted(len(numbers))
        inherited = tuple(n for column in wanted if (n := numbers[column]) is not None)
        from_parent = iter(
            self.parent.read(request.replace(columns=inherited)) if inherited else ()
        )
        added = {'["index"]': request.index, '["epoch"]': request.random_epoch}
        return [
            added[self.schema.fields[column].path].copy()
            if numbers[column] is None
            else next(from_parent)
            for column in wanted
        ]
