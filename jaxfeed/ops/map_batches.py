"""`map` and `random_map` after `batch`: a user's function on each whole batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed.ops.map import Map
from jaxfeed.plan import functions, sampling
from jaxfeed.plan.functions import static_shapes
from jaxfeed.plan.node import ItemShapes, each_row
from jaxfeed.plan.request import Request
from jaxfeed.rows import collate, columns, leaves, user_columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.marked_arrays import WHOLE_BATCH
from jaxfeed.rows.spec import Shape


class MapBatches(Map):
    """Calls a function on each batch. Batches are large, so only shared results are copied."""

    def produce(self, request: Request) -> list[Column]:
        # Fields that the function passes through are then already where they are wanted.
        inputs = self.input.read(request.as_input().replace(allocate=request.allocate))
        result_of, schema = self.results(request, inputs), self._schema
        given = functions.owners(inputs)
        found: list[Column] = [[] for _ in schema.fields]

        def visit(row: int) -> None:
            values = collate.flatten_row(schema, result_of(row), "batch")
            values = [
                leaves.conform(value, field.spec, "batch" + field.path, collate.hint(field))
                for field, value in zip(schema.fields, values, strict=True)
            ]
            functions.copy_shared(values, given, request.allocate)
            for value, column in zip(values, found, strict=True):
                assert isinstance(column, list)
                column.append(value)

        each_row(self.input, request, str(self.function), visit)
        return request.answer(found)

    def results(self, request: Request, inputs: list[Column] | None) -> Callable[[int], Any]:
        schema = self.input.schema
        batches = user_columns.rows_of(schema, inputs or self.input.read(request.as_input()))
        stage, identities = request.seeds or (0, request.index)
        result_of = self.function.on(batches, stage, request.random_epoch, identities)

        def marked(number: int) -> Any:
            token = WHOLE_BATCH.set(schema.structure.flatten(batches[number]))
            try:
                return result_of(number)
            finally:
                WHOLE_BATCH.reset(token)

        return result_of if self.function.seed is None else marked

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        """Learns the shapes by calling the function on the first batch, cut or tiled to fit."""
        inputs = self.input.item_shapes(start, stop)
        declared = super().item_shapes(start, stop)
        if not inputs:
            return []
        fixed = static_shapes(inputs)
        if not fixed or (self.function.declared and any(_row_is_free(s) for s in declared[0])):
            return declared

        def all_shapes_from(request: Request) -> list[ItemShapes]:
            found = [self._shapes_from(request, shapes) for shapes in fixed]
            return found + declared * (len(fixed) < len(inputs))

        return list(
            dict.fromkeys(next(sampling.probes(self.input, all_shapes_from, str(self.function))))
        )

    def _shapes_from(self, request: Request, shapes: ItemShapes) -> ItemShapes:
        sample = (columns.arrays(column)[0] for column in self.input.read(request))
        fitted: list[Column] = [[np.resize(a, s)] for a, s in zip(sample, shapes, strict=True)]
        try:
            values = collate.flatten_row(self._schema, self.results(request, fitted)(0), "batch")
        except Exception as error:
            error.add_note(f"jaxfeed: in {self.function}, on a trial batch of shapes {shapes}.")
            raise
        return tuple(np.shape(value) for value in values)


def _row_is_free(shape: Shape | None) -> bool:
    return shape is None or None in shape[1:]
